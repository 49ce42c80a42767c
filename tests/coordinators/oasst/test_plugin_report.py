import json

import jsonschema
import pytest

from harness.oasst_server import work_frame
from harness.waiting import soon
from tests.support.recordings import recording
from worker.protocol import AttemptStarted, TokenResponse, ToolCall, ToolCallResponse, ToolResultResponse
from worker.protocol.state import ReplyState

WEATHER = {"url": "https://plugin.example/ai-plugin.json", "plugin_config": {"name_for_human": "Weather"}}


def script(job, rounds, *, answer="Sunny.", arguments=None, failed=False, dropped=()):
    """The events of a reply that makes one call for each result in `rounds`."""
    ours = {"request_id": job.request.id}
    events = [AttemptStarted(**ours, fingerprint="", dropped_options=dropped)]
    for number, result in enumerate(rounds):
        call = ToolCall(id=f"call{number}", name="get_weather", arguments=arguments or {"city": "Paris"})
        events += [
            TokenResponse(**ours, text="", finish_reason="tool_calls"),
            ToolCallResponse(**ours, call=call),
            ToolResultResponse(**ours, call_id=call.id, content=result, failed=failed),
            events[0],  # Each pass is announced.
        ]
    events.append(TokenResponse(**ours, text=answer))
    return [*events, ReplyState(job.request.id, events).success("eos_token")]


@pytest.fixture
def play(server, join):
    async def play(rounds, *, work=None, plugins=(WEATHER,), depth=4, **options):
        reply = server.enqueue(work or work_frame("Weather?", plugins=list(plugins), plugin_max_depth=depth))
        job = await soon((await join()).claim())
        for event in script(job, rounds, **options):
            await job.send(event)
        assert (await reply.ended()).state == "complete"
        return reply

    return play


async def test_a_call_is_shown_as_it_happens_and_stored_with_the_reply(play):
    reply = await play(["21 C"], plugins=[WEATHER | {"trusted": True}])
    shown = [
        [frame[f"current_plugin_{part}"] for part in ("thought", "action_taken", "action_response")]
        for frame in reply.plugin_events
    ]
    assert shown == [
        ["thinking...", "", ""],
        ["Using get_weather", "get_weather", '{"city": "Paris"}'],
        ["get_weather answered", "get_weather", '{"city": "Paris"}'],
    ]
    assert "".join(reply.tokens) == reply.text == "Sunny."
    assert reply.used_plugin == {
        "name": "Weather",
        "url": WEATHER["url"],
        "trusted": False,
        "execution_details": {
            "inner_monologue": [
                "In: Weather?",
                'Out: Action: get_weather\nAction Input: {"city": "Paris"}',
                "In: 21 C",
                "Out: Sunny.",
            ],
            "final_tool_output": "21 C",
            "final_prompt": "Weather?",
            "final_generation_assisted": True,
            "achieved_depth": 1,
            "error_message": "",
            "status": "success",
        },
    }


@pytest.mark.parametrize(
    ("rounds", "options", "status", "message"),
    [
        ([], {}, "success", ""),
        ([], {"depth": 0}, "success", ""),
        (["a", "b"], {"depth": 2}, "failure", "depth limit of 2"),
        (["Error: down"], {"failed": True}, "failure", "Error: down"),
        ([], {"dropped": ("plugins",)}, "failure", "not allowed"),
    ],
)
async def test_the_status_says_how_it_went(play, rounds, options, status, message):
    details = (await play(rounds, **options)).used_plugin["execution_details"]
    assert (details["status"], details["achieved_depth"]) == (status, len(rounds))
    assert message in details["error_message"]


async def test_a_reply_without_an_enabled_plugin_says_nothing_of_plugins(play):
    reply = await play([], plugins=[WEATHER | {"enabled": False}])
    assert (reply.plugin_events, reply.used_plugin) == ([], None)


async def test_several_plugins_are_named_together(play):
    nameless = {"url": "https://other.example/", "plugin_config": {"name_for_human": 7}}
    assert (await play([], plugins=[WEATHER, nameless])).used_plugin[
        "name"
    ] == "Weather, https://other.example/"


async def test_no_text_or_size_drops_the_socket(play):
    nasty = "\0" + "🙂" * 8000
    plugin = {"url": nasty, "plugin_config": {"name_for_human": nasty}}
    reply = await play([nasty] * 64, plugins=[plugin], depth=64, answer="🙂" * 2**20, arguments={"a": nasty})
    assert reply.used_plugin["execution_details"]["final_tool_output"].startswith("\ufffd🙂")


async def test_frames_have_the_recorded_shape(play, server):
    lines = recording("oasst/plugin.jsonl").read_text().splitlines()
    work, *recorded = (json.loads(line)["frame"] for line in lines)
    result = recorded[-1]["used_plugin"]["execution_details"]["final_tool_output"]
    reply = await play([result], work=work)

    schema = json.loads(recording("oasst/worker_response.schema.json").read_text())
    for name, frame in [
        ("PluginUsed", reply.used_plugin),
        ("PluginIntermediateResponse", reply.plugin_events[1]),
    ]:
        jsonschema.validate(frame, {"definitions": schema["definitions"], "$ref": f"#/definitions/{name}"})
    assert [frame.keys() for frame in reply.plugin_events] == [frame.keys() for frame in recorded[:3]]
    for used in (reply.used_plugin, recorded[-1]["used_plugin"]):
        del used["execution_details"]["inner_monologue"], used["execution_details"]["final_prompt"]
    assert reply.used_plugin == recorded[-1]["used_plugin"]
