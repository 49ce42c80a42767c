"""The page around the replies: the box, the settings, the key, the fleet, and a phone's screen."""

import base64
import os
import random
import re

from PIL import Image

from harness.pictures import picture, saved
from harness.waiting import DEADLINE, soon, until
from tests.gateway.page.browsing import (
    PHONE,
    ask,
    background,
    box,
    button,
    chat_of,
    expect,
    finish,
    frames,
    in_one_loop,
    send,
)
from tests.gateway.rig import MODEL, key
from tests.gateway.test_own_workers import Supervisor
from worker.coordinators.base import Interruption
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.protocol import TokenResponse

pytestmark = in_one_loop

PASTE = """data => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([Uint8Array.from(data)], "pasted.png", {type: "image/png"}));
    document.activeElement.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
}"""
GAP_BELOW = "({scrollHeight, scrollTop, clientHeight}) => scrollHeight - scrollTop - clientHeight"


async def test_a_double_click_does_one_thing_and_the_focus_returns_to_the_box(rig, visit):
    page = await visit()
    await expect(page.get_by_label("Model")).to_have_value(MODEL)
    await box(page).fill("Count")
    await button(page, "Send").dblclick()
    script = await rig.claim()
    await script.say("One")
    await expect(page.locator(".state")).to_have_text("Writing…")

    # The second click lands only after the reply has stopped, when the button says Send again.
    await box(page).fill("A draft")
    await button(page, "Stop").click()
    await expect(page.locator(".state")).to_contain_text("Stopped")
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await frames(page)
    await expect(box(page)).to_have_value("A draft")

    for name in ("Send", "Stop", "New chat"):
        await button(page, name).press("Enter")
        await expect(box(page)).to_be_focused()


async def test_the_settings_and_a_required_tool_reach_the_request(rig, visit):
    page = await visit()
    await button(page, "Settings").click()
    await page.get_by_label("System prompt").fill("Be brief.")
    await page.get_by_label("Temperature").fill("0")
    await page.get_by_label("Max tokens").fill("0")
    await page.get_by_label("Thinking").select_option("Off")
    await page.get_by_role("button", name="calculator").click()
    await page.reload()

    await send(page, "17*23?")
    await expect(page.get_by_label("Max tokens")).to_be_focused()
    await page.get_by_label("Max tokens").fill("50")
    await box(page).press("Enter")
    script = await rig.claim()
    options, sampling = script.request.parameters, script.request.parameters.sampling_parameters
    assert [(it.role, it.content) for it in script.request.input] == [
        ("system", "Be brief."),
        ("user", "17*23?"),
    ]
    assert (sampling.temperature, sampling.max_new_tokens, options.reasoning_effort) == (0, 50, "none")
    assert (options.plugins, options.tool_choice) == (["calculator"], "required")

    await finish(page, script, "391")
    await page.get_by_label("Require a call").uncheck()
    assert (await ask(page, rig)).request.parameters.tool_choice == "auto"


async def test_images_are_attached_pasted_and_kept_for_later_turns(rig, visit):
    worker, small = await rig.new_worker(media=["image"]), picture()
    page = await visit()
    wide = saved(Image.frombytes("RGB", (2560, 100), random.Random(0).randbytes(768_000)), "PNG")
    files = {"notes.png": b"No image.", "wide.png": wide, "extra.png": small}
    await page.locator("#file").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    await expect(page.locator("#file-problem")).to_contain_text("notes.png is not an image")
    await button(page, "Remove extra.png").click()
    await page.evaluate(PASTE, list(small))
    await expect(page.locator(".attachment")).to_have_count(2)
    await page.reload()

    await send(page, "What are these?")
    script = await rig.claim(worker)
    large, pasted = script.request.input[0].media
    assert (large.media_type, base64.b64decode(pasted.data)) == ("image/jpeg", small)
    await expect(page.locator(".turn img").first).to_have_js_property("naturalWidth", 2048)
    await finish(page, script, "Noise.")
    await send(page, "Sure?")
    assert [len(message.media) for message in (await rig.claim(worker)).request.input] == [2, 0, 0]


async def test_a_chat_stays_with_its_model_and_answers_name_it(rig, visit):
    async with RedisCoordinator(rig.redis.url, model="a/first", lease=DEADLINE) as leaving:
        page = await visit()
        await send(page, "Hi", "a/first")
        await finish(page, await rig.claim(leaving), "Hello")
    await expect(page.locator("#notice")).to_contain_text("No worker serves a/first now")
    await expect(page.get_by_label("Model")).to_have_value("a/first")

    await page.get_by_label("Model").select_option(MODEL)
    await expect(page.locator("#notice")).to_be_hidden()
    await finish(page, await ask(page, rig), "Hello again")
    await expect(page.locator(".model")).to_have_text(["a/first", MODEL])


async def give_key(page, secret):
    await page.locator("#key").fill(secret)
    await page.locator("#key").press("Enter")


async def test_a_new_key_stops_the_old_reply_and_is_not_sent_the_old_chat(rig, visit):
    await rig.new_gateway(keys=[acme := key("acme"), rival := key("rival")])
    page = await visit()
    await give_key(page, acme.key)
    await finish(page, await ask(page, rig, "A secret"), "Kept")

    await button(page, "Key").click()
    await give_key(page, "wrong")
    await expect(page.get_by_role("dialog")).to_contain_text("does not know that key")
    await button(page, "Cancel").click()
    script = await ask(page, rig, "More")
    assert (script.request.tenant, chat_of(script)) == ("acme", ["A secret", "Kept", "More"])

    await button(page, "Key").click()
    await give_key(page, rival.key)
    assert await soon(script.job.interrupted()) is Interruption.CANCELLED
    await expect(page.locator(".divider")).to_be_visible()
    await page.reload()
    script = await ask(page, rig, "Hi")
    assert (script.request.tenant, chat_of(script)) == ("rival", ["Hi"])

    await button(page, "Key").click()
    await button(page, "Sign out").click()
    assert await soon(script.job.interrupted()) is Interruption.CANCELLED
    await expect(page.locator(".turn")).to_have_count(0)
    assert "secret" not in await page.evaluate("JSON.stringify(sessionStorage)")


async def test_a_turn_without_a_key_fails_in_plain_words_and_a_tenant_is_shown_no_fleet(rig, visit):
    await rig.new_gateway(keys=[acme := key("acme")])
    page = await visit()
    await button(page, "Cancel").click()
    await send(page, "Hi", model="")
    await expect(page.locator(".turn .failure p")).to_have_text(
        "This gateway needs an API key that it knows."
    )

    asked = []
    page.on(
        "request",
        lambda sent: sent.headers.get("authorization") and asked.append(sent.url.rpartition("/")[2]),
    )
    await give_key(page, acme.key)
    await button(page, "Retry").click()
    assert chat_of(await rig.claim()) == ["Hi"]
    # The third comes seconds later, by when the fleet would have been asked for several times.
    await until(lambda: asked.count("models") >= 3)
    assert asked.count("fleet") == 1
    await expect(page.get_by_label("Fleet")).to_be_hidden()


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


async def test_the_fleet_goes_on_while_a_pid_is_selected(rig, visit):
    async with RedisCoordinator(rig.redis.url, model=MODEL, lease=DEADLINE) as leaving:
        page = await visit()
        await expect(page.locator(".worker")).to_have_count(2)
        await page.locator(".worker", has_text=rig.worker.worker_id).locator(".place").select_text()
        selected = await page.evaluate("String(getSelection())")
        await expect(page.get_by_role("button", name="Kill")).to_have_count(0)
    await rig.client.submit("Hi", model=MODEL)
    await expect(page.locator(".figures p").first).to_have_text("1waiting")
    await expect(page.locator(".worker.ready", has_text=leaving.worker_id)).to_have_count(0)
    assert await page.evaluate("String(getSelection())") == selected
    assert selected.startswith(f"pid {os.getpid()}")


async def test_under_up_a_worker_is_killed_from_its_answer_or_from_the_fleet(rig, visit):
    await rig.new_gateway(supervisor=(supervisor := Supervisor(os.getpid())))
    other = await rig.new_worker()
    page = await visit()
    await (await ask(page, rig)).say("One")
    async with page.expect_request(f"**/v1/fleet/workers/{rig.worker.worker_id}"):
        await button(page, "Kill its worker").click()
    await expect(button(page, "Kill its worker")).to_be_hidden()
    await button(page, f"Kill {other.worker_id}").click()
    await until(lambda: supervisor.killed == [os.getpid()] * 2)


async def test_the_end_stays_in_view_until_the_reader_scrolls_up_a_little(rig, visit):
    page = await visit(**PHONE)
    scroller, script = page.locator("#scroller"), await ask(page, rig)

    async def gap_after(word):
        await script.say(f"{word}\n\n" * 30)
        await expect(page.locator(".text p").last).to_have_text(word)
        await frames(page)
        return await scroller.evaluate(GAP_BELOW)

    assert await gap_after("one") < 2
    top = await scroller.evaluate("node => node.scrollTop -= 5")
    assert await gap_after("two") > 500
    assert await scroller.evaluate("node => node.scrollTop") == top

    await button(page, "Go to the end").click()
    await button(page, "Fleet").click()
    await gap_after("three")
    await button(page, "Chat").click()
    await expect(page.locator(".state")).to_be_in_viewport()


async def test_it_fits_a_phone_in_light_and_dark(rig, visit):
    page = await visit(**PHONE, color_scheme="dark")
    await (await ask(page, rig, "y" * 300)).say(
        f"{'x' * 3000}\n\n```\n{'z' * 300}\n```\n{'|wide' * 30}\n{'|-' * 30}"
    )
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
