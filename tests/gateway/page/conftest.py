"""The page, in headless Chromium."""

import shutil
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from harness.waiting import DEADLINE
from tests.gateway.rig import Rig

OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    playwright = pytest.importorskip("playwright.async_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed: run .ci/install-gateway-peers")
    async with (
        playwright.async_playwright() as driver,
        await driver.chromium.launch(executable_path=program, args=OFFLINE) as browser,
    ):
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def rig(redis):
    redis.call("FLUSHALL")
    async with Rig(redis) as rig:
        yield rig


@pytest_asyncio.fixture(loop_scope="module")
async def visit(browser, rig):
    """Opens the page. No script may fail, and nothing may be fetched from elsewhere."""
    problems = []
    async with AsyncExitStack() as stack:

        async def visit(url=None, **options):
            url = url or rig.url
            context = await browser.new_context(reduced_motion="reduce", **options)
            context.set_default_timeout(DEADLINE * 1000)
            page = await (await stack.enter_async_context(context)).new_page()
            page.on("pageerror", problems.append)
            page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
            page.on("request", lambda sent: sent.url.startswith(url) or problems.append(sent.url))
            await page.goto(url)
            return page

        yield visit
    assert not problems
