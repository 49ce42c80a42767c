"""The page, in headless Chromium."""

import json
import re
import shutil
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from harness.waiting import DEADLINE, soon, until
from tests.gateway.rig import MODEL, Rig, key
from worker.coordinators.base import Interruption
from worker.errors import BackendError
from worker.protocol import (
    ReasoningResponse,
    ResetResponse,
    TokenResponse,
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
)

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=DEADLINE * 1000)
pytestmark = pytest.mark.asyncio(loop_scope="module")

OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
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

        async def visit(**options):
            page = await (await stack.enter_async_context(await browser.new_context(**options))).new_page()
            page.on("pageerror", problems.append)
            page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
            page.on("request", lambda sent: sent.url.startswith(rig.url) or problems.append(sent.url))
            await page.goto(rig.url)
            return page

        yield visit
    assert not problems


async def ask(page, rig, text="Hi"):
    await expect(page.get_by_label("Model")).to_have_value(MODEL)
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Enter")
    return await rig.claim()


def background(locator):
    return locator.evaluate("node => getComputedStyle(node).backgroundColor")


async def test_a_reply_goes_on_after_a_reload_and_shows_its_takeover(rig, visit):
    page = await visit()
    first = await ask(page, rig)
    await first.say("One", " two")
    await expect(page.locator(".text")).to_have_text("One two")
    await page.reload()
    await expect(page.locator(".text")).to_have_text("One two")

    await first.job.release()
    rig.worker.drain()
    heir = await rig.new_worker()
    second = await rig.claim(heir)
    await second.say(" three")
    await second.end()
    await expect(page.get_by_role("button", name="Send")).to_be_visible()
    await page.reload()

    runs = page.locator(".text span")
    await expect(runs).to_have_text(["One two", "three"])
    await expect(page.locator(".author")).to_have_text([rig.worker.worker_id, heir.worker_id])
    await expect(page.locator(".takeover")).to_have_text("three")
    assert await background(runs.first) != await background(runs.last)
    await page.get_by_label("Colour by worker").uncheck()
    assert await background(runs.first) == await background(runs.last)
    assert await rig.open_jobs() == 0


async def test_stop_cancels_the_reply_and_the_chat_goes_on_from_there(rig, visit):
    page = await visit()
    script = await ask(page, rig, "Count")
    await script.say("One")
    await page.get_by_role("button", name="Stop").click()
    assert await soon(script.job.interrupted()) is Interruption.CANCELLED
    await expect(page.locator(".state")).to_contain_text("Stopped")

    script = await ask(page, rig, "More")
    assert [message.content for message in script.request.input] == ["Count", "One", "More"]
    await page.get_by_role("button", name="New chat").click()
    assert await soon(script.job.interrupted()) is Interruption.CANCELLED
    assert [message.content for message in (await ask(page, rig, "Anew")).request.input] == ["Anew"]


async def test_a_reply_is_made_once_when_the_answer_to_its_creation_is_lost(rig, visit):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    page = await visit()
    await page.route("**/v1/replies", lose_the_answer, times=1)
    await page.route("**/events", lambda route: route.fulfill(status=502), times=1)
    script = await ask(page, rig)
    await script.say("Once")
    await expect(page.locator(".text")).to_have_text("Once")
    assert await rig.open_jobs() == 1


async def test_tools_can_be_enabled_and_everything_is_shown_as_text(rig, visit):
    page = await visit()
    await page.get_by_role("button", name="calculator").click()
    script = await ask(page, rig, MARKUP)
    assert script.request.parameters.plugins == ["calculator"]

    await script.say("Wrong")
    await script.send(ResetResponse)
    await script.send(ReasoningResponse, text=MARKUP)
    await script.send(ToolCallResponse, call=ToolCall(id="c1", name="calculator", arguments={"x": "<i>"}))
    await expect(page.locator(".tool pre")).to_have_text(['calculator {"x":"<i>"}', "Running…"])
    await script.send(ToolResultResponse, call_id="c1", content=MARKUP, failed=True)
    await script.say(MARKUP)
    await script.fail(BackendError(MARKUP))

    await expect(page.locator(".user, .reasoning p, .failed .result, .text, .failure p")).to_have_text(
        [MARKUP] * 5
    )
    assert await page.locator("#turns img").count() == 0


async def test_tool_steps_keep_their_place_through_a_failover_a_reset_and_a_stop(rig, visit):
    first, second = (ToolCall(id=name, name=name) for name in ("first", "second"))
    lost = json.dumps({"type": "tool_call", "call": first.model_dump(), "worker": "gone"})
    page = await visit()
    # Redis no longer has this event, so the gateway sends a reset, and then the whole log.
    await page.route(
        "**/events",
        lambda route: route.fulfill(content_type="text/event-stream", body=f"id: 1-a\ndata: {lost}\n\n"),
        times=1,
    )
    script = await ask(page, rig)
    await script.say("Let me", " see.")
    await script.send(ToolCallResponse, call=first)
    await script.send(ToolResultResponse, call_id="first", content="42")
    await script.say(" Wrong")
    await script.send(ResetResponse)
    await script.send(TokenResponse, text="Let me see.", generated=False)
    for thought in "abc":
        await script.say("", raw_text=thought, reasoning=True)
        await script.send(ReasoningResponse, text=thought)
    await script.say(" Right")
    await script.send(ToolCallResponse, call=second)

    parts = page.locator(".parts > *")
    earlier = ["Let me see.", "first {}42", "Reasoningabc", "Right"]
    await expect(parts).to_have_text([*earlier, "second {}Running…"])
    await page.get_by_role("button", name="Stop").click()
    await expect(parts.last).not_to_contain_text("Running…")
    await page.reload()
    await expect(parts).to_have_text([*earlier, "second {}The reply ended before the result came."])
    assert await page.evaluate("JSON.parse(sessionStorage.chat)[0].log.events.length") == 6


async def test_the_fleet_shows_queues_workers_and_their_speed(rig, visit):
    busy = await rig.new_worker("busy")
    await rig.client.submit("Once", model="busy")
    await rig.client.submit("Twice", model="busy")
    script = await rig.claim(busy)
    page = await visit()

    card = page.locator("#queues .card", has_text="busy")
    await expect(card.locator(".figures p")).to_have_text(["1waiting", "1running", "1worker"])
    await expect(card.locator(".worker")).to_contain_text([re.compile(f"{busy.worker_id}.*1 of 64 slots")])
    for _ in range(50):
        await script.job.send(TokenResponse(request_id=script.id, text="a"))
    await expect(page.locator("#plot .area")).to_have_count(1)
    await expect(page.locator("#peak")).to_have_text(re.compile("peak [1-9]"))


async def test_a_key_is_asked_for_and_a_tenant_sees_no_fleet(rig, visit):
    await rig.new_gateway(keys=[acme := key("acme")])
    page = await visit()
    for secret, advice in [("wrong", "kept in this tab"), (acme.key, "does not know that key")]:
        await expect(page.get_by_role("dialog")).to_contain_text(advice)
        await page.locator("#key").fill(secret)
        await page.locator("#key").press("Enter")

    script = await ask(page, rig)
    await script.say("Hello")
    await expect(page.locator(".text")).to_have_text("Hello")
    await expect(page.get_by_label("Fleet")).to_be_hidden()
    assert script.request.tenant == "acme"


async def test_it_fits_a_phone_in_light_and_dark(rig, visit):
    page = await visit(viewport={"width": 360, "height": 640}, is_mobile=True, color_scheme="dark")
    await (await ask(page, rig, "y" * 300)).say("x" * 3000)
    await expect(page.locator(".state")).to_have_text("Writing…")
    await expect(page.locator(".state")).to_be_in_viewport()
    await expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    widths = "[document.documentElement.scrollWidth, document.getElementById('scroller').scrollWidth]"
    assert await page.evaluate(widths) == [360, 360]

    await expect(page.locator(".worker")).to_be_hidden()
    await page.get_by_role("button", name="Fleet").click()
    await expect(page.locator(".worker")).to_be_visible()

    dark = await background(page.locator("body"))
    await page.emulate_media(color_scheme="light")

    async def is_light():
        return await background(page.locator("body")) == "rgb(255, 255, 255)" != dark

    await until(is_light)
