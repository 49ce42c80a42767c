"""The frames of a stream, and how they reach the connection."""

import json

from hypothesis import given
from hypothesis import strategies as st

from harness.waiting import soon, until
from tests.gateway.rig import CHAT
from worker.gateway.sse import FrameTemplate, frame


@given(st.text())
def test_a_filled_template_is_the_frame_of_the_same_data(text):
    filled = FrameTemplate({"model": "", "text": "", "end": None}).fill(text)
    assert filled == frame({"model": "", "text": text, "end": None})
    assert json.loads(filled.decode("ascii").removeprefix("data: "))["text"] == text


async def test_events_that_arrive_together_leave_in_one_write(rig):
    reply = (await rig.ask("POST", "/v1/replies", CHAT)).json
    script = await rig.claim()
    await script.say(*["word"] * 50)
    await script.end()
    await until(rig.client.follow(reply["id"]).final)
    async with rig.http.get(rig.url + reply["events_url"]) as response:
        chunk, _ = await soon(response.content.readchunk())
    assert chunk.count(b'"text":"word"') == 50
