"""What the page's tests share."""

import pytest

from harness.waiting import DEADLINE
from tests.gateway.rig import MODEL

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=DEADLINE * 1000)
in_one_loop = pytest.mark.asyncio(loop_scope="module")

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True}


def box(page):
    return page.get_by_label("Message")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def send(page, text, model=MODEL):
    await expect(page.get_by_label("Model")).to_have_value(model)
    await box(page).fill(text)
    await box(page).press("Enter")


async def ask(page, rig, text="Hi"):
    """Send a message, and take its job."""
    await send(page, text)
    return await rig.claim()


async def finish(page, script, *texts):
    await script.say(*texts)
    await script.end()
    await expect(button(page, "Send")).to_be_visible()


async def frames(page):
    """Wait until the page has drawn what it has been given."""
    await page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def chat_of(script):
    return [message.content for message in script.request.input]


def background(locator):
    return locator.evaluate("node => getComputedStyle(node).backgroundColor")
