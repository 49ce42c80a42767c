"""A reply on the page: through reloads, takeovers, outages and failures, and with tools that ask."""

import json
from contextlib import asynccontextmanager

from harness.waiting import DEADLINE, soon
from tests.gateway.page.browsing import (
    MARKUP,
    ask,
    background,
    box,
    button,
    chat_of,
    expect,
    finish,
    in_one_loop,
    send,
)
from tests.gateway.rig import MODEL
from tests.support.shop import SHOP, shop_worker
from worker.coordinators.base import Interruption
from worker.errors import BackendError
from worker.gateway.options import GatewayOptions
from worker.gateway.server import listen
from worker.protocol import (
    ReasoningResponse,
    ResetResponse,
    TokenResponse,
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
)

pytestmark = in_one_loop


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


async def test_the_status_gives_the_place_in_the_queue_and_what_the_worker_does(rig, visit):
    for _ in range(2):
        await rig.client.submit("Earlier", model=MODEL)
    page = await visit()
    state = page.locator(".state")
    await send(page, "Hi")
    for place in ("behind 2 others", "behind 1 other", "first in the queue"):
        await expect(state).to_have_text(f"Waiting for a worker, {place}…")
        script = await rig.claim()
    await expect(state).to_have_text("Reading your message…")

    await script.send(ReasoningResponse, text="Six sevens.")
    await expect(state).to_have_text("Thinking…")
    await expect(page.locator(".reasoning p")).to_be_visible()
    await script.say("42")
    await expect(state).to_have_text("Writing…")
    await expect(page.locator(".reasoning p")).to_be_hidden()
    await page.get_by_text("Reasoning").click()
    await expect(page.locator(".reasoning p")).to_be_visible()

    await script.job.release()
    await expect(state).to_have_text("Waiting for a worker, first in the queue…")
    await (await rig.claim(await rig.new_worker())).end("length")
    await expect(state).to_have_text("1 token · Cut off at the token limit")


async def test_an_outage_shows_and_a_stop_waits_it_out(rig, visit):
    options = GatewayOptions(port=0, shutdown_timeout=0.01, header_delay=DEADLINE)
    async with listen(rig.client, options) as gateway:
        page = await visit(gateway.url)
        script = await ask(page, rig)
        await script.say("One")
        await expect(page.locator(".state")).to_have_text("Writing…")
    await expect(page.locator(".state")).to_have_text("Reconnecting…")
    await script.say(" two")
    await button(page, "Stop").click()
    await expect(page.locator(".state")).to_have_text("Stopping, once the gateway is back…")

    async with listen(rig.client, options.model_copy(update={"port": int(gateway.url.rpartition(":")[2])})):
        await expect(page.locator(".state")).to_have_text("2 tokens · Stopped")
        await expect(page.locator(".text")).to_have_text("One two")


async def test_a_failed_turn_gives_the_question_back_and_can_be_retried(rig, visit):
    page = await visit()
    await (await ask(page, rig, "Count")).fail(BackendError("Boom."))
    await expect(page.locator(".turn .failure p")).to_have_text("Boom.")
    await expect(box(page)).to_have_value("Count")

    await button(page, "Retry").click()
    script = await rig.claim()
    await expect(box(page)).to_have_value("")
    await expect(page.locator(".user")).to_have_text(["Count"])
    await script.say("One")
    await box(page).fill("A new thought")
    await script.fail(BackendError("Boom again."))

    await button(page, "Retry").click()
    script = await rig.claim()
    await finish(page, script, "One two")
    assert chat_of(script) == ["Count"]
    await expect(page.locator(".text")).to_have_text(["One", "One two"])
    await expect(box(page)).to_have_value("A new thought")
    await expect(button(page, "Retry")).to_have_count(0)


async def test_a_reload_keeps_the_draft_and_what_was_read_of_an_expired_reply(rig, visit):
    page = await visit()
    script = await ask(page, rig)
    await script.say("Once upon")
    await expect(page.locator(".text")).to_have_text("Once upon")
    await box(page).fill("And then?")
    await page.goto(f"{rig.url}/health")
    await rig.client.delete(script.id)
    await page.goto(rig.url)
    await expect(page.locator(".turn .failure p")).to_contain_text("expired")
    await expect(page.locator(".text")).to_have_text("Once upon")
    await expect(box(page)).to_have_value("And then?")


@asynccontextmanager
async def shopping(rig, visit, tool, message):
    async with shop_worker(rig.redis) as shop:
        page = await visit()
        await page.get_by_label("Model").select_option(SHOP)
        await page.get_by_role("button", name=tool).click()
        await page.get_by_label("Require a call").uncheck()
        await send(page, message, SHOP)
        yield page, shop


async def test_calls_are_approved_and_denied_one_by_one_across_a_reload(rig, visit):
    large = 2**53 + 1  # A double would show another order than the one that is refunded.
    async with shopping(rig, visit, "refund", f'refund {{"order": {large}}}\nrefund {{"order": 8}}') as (
        page,
        shop,
    ):
        await expect(page.locator(".state")).to_have_text("Paused until you decide")
        await page.reload()
        first, second = page.locator(".tool").first, page.locator(".tool").last
        await expect(first.locator(".call")).to_have_text(f'refund {{"order":{large}}}')
        assert shop.refunded == []

        await button(first, "Approve").click()
        await expect(first.locator(".decision, .result")).to_have_text(["Approved", f"Refunded {large}."])
        await expect(page.locator(".state")).to_have_text("Paused until you decide")
        await second.get_by_label("Reason to deny").fill("Too late")
        await button(second, "Deny").click()
        await expect(second.locator(".decision")).to_have_text("Denied: Too late")
        await expect(page.locator(".text")).to_contain_text("Too late")
        assert shop.refunded == [large]


async def test_a_tools_questions_are_forms_and_a_wrong_answer_can_be_mended(rig, visit):
    async with shopping(rig, visit, "book", "book") as (page, _):
        await page.get_by_label("guests").fill("9")
        await page.get_by_label("room").select_option(label="cellar")
        await page.get_by_label("smoking").select_option(label="No")
        await button(page, "Answer").click()
        await expect(page.locator(".tool .failure")).to_contain_text("8")
        await page.get_by_label("guests").fill("4")
        await button(page, "Answer").click()
        await page.get_by_label("Your answer").fill("Ada")
        await page.get_by_label("Your answer").press("Enter")
        answers = '[{"guests": 4, "room": "cellar", "smoking": false}, "Ada"]'
        await expect(page.locator(".text")).to_have_text(f"Done: {answers}")

        await expect(button(page, "Send")).to_be_visible()
        await send(page, "book", SHOP)
        await button(page, "Decline").click()
        await expect(page.locator(".decision").last).to_have_text("Which table? Denied")


async def test_a_tools_progress_and_sources_are_shown(rig, visit):
    async with shopping(rig, visit, "search", "search") as (page, shop):
        await expect(page.locator(".tool .result")).to_have_text("Reading page 1")
        await expect(page.get_by_label("Progress")).to_have_attribute("value", "0.5")
        shop.may_finish.set()
        await expect(page.locator(".text")).to_have_text("Done: Found.")
        await expect(page.get_by_label("Progress")).to_be_hidden()
        await expect(page.locator(".sources li")).to_have_text(["Returns policyshop.test", "A script"])
        await expect(page.locator(".sources a")).to_have_attribute("href", "https://shop.test/returns")
        await expect(page.locator(".data")).to_have_text('receipt{ "total": 3 }')
