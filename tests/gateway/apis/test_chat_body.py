"""What a chat body says about thinking, budgets and earlier turns, and the usage that comes back."""

import pytest

from harness.gateway import HI
from tests.gateway.rig import CHAT, bearer, key
from worker.errors import InvalidRequest
from worker.gateway.apis.openai.request import ChatBody
from worker.protocol import MAX_INT32, AttemptStarted, TokenResponse
from worker.queue.conversation import conversation_of

CHATS, REPLIES = "/v1/chat/completions", "/v1/replies"


@pytest.mark.parametrize(
    ("given", "effort", "dropped"),
    [
        ({}, None, []),
        ({"reasoning_effort": ""}, None, []),
        ({"reasoning_effort": "High"}, "high", []),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, "low", ["reasoning.summary"]),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "low"}, "low", []),
        ({"reasoning": {"enabled": False}}, "none", []),
        ({"thinking": False}, "none", []),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "none", []),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "high"}, "high", []),
        ({"thinking": {"type": "enabled", "budget_tokens": 2048}}, "medium", ["thinking.budget_tokens"]),
    ],
)
def test_each_spelling_of_how_much_to_think_is_one_option(given, effort, dropped):
    body = ChatBody.read(CHAT | given)
    assert (body.submission().options.get("reasoning_effort"), body.dropped_options) == (effort, dropped)


def test_two_efforts_that_differ_are_refused():
    with pytest.raises(InvalidRequest, match=r"^reasoning_effort: "):
        ChatBody.read(CHAT | {"reasoning": {"effort": "low"}, "reasoning_effort": "high"}).submission()


async def test_an_ordinary_key_sets_the_thinking_options(rig):
    await rig.new_gateway(keys=[acme := key("acme")])
    options = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
    answer, request = await rig.answered(CHATS, CHAT | options, headers=bearer(acme))
    assert request.parameters.model_dump(include=set(options)) == options
    assert "dropped_options" not in answer.json

    for bad, field in [
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"reasoning": {"effort": "very much"}}, "reasoning.effort"),
    ]:
        refused = await rig.ask("POST", CHATS, CHAT | bad, headers=bearer(acme))
        assert (refused.status, refused.json["error"]["param"]) == (400, field)


@pytest.mark.parametrize("route", [CHATS, REPLIES])
async def test_a_chat_runs_to_the_context_unless_the_caller_or_the_operator_sets_a_limit(rig, route):
    async def budget(body, route=route):
        return (await rig.answered(route, body))[1].parameters.sampling_parameters.max_new_tokens

    assert await budget(CHAT) == MAX_INT32
    await rig.new_gateway(default_max_tokens=50)
    assert (await budget(CHAT), await budget(CHAT | {"max_tokens": 70})) == (50, 70)
    assert await budget({"prompt": "Once"}, "/v1/completions") == 16


async def test_the_operators_deadline_is_for_requests_without_one(rig):
    await rig.new_gateway(default_deadline=0.01)
    own = await rig.ask("POST", REPLIES, CHAT | {"deadline": 1000})
    assert (await rig.ask("POST", CHATS, CHAT)).json["error"]["code"] == "deadline_exceeded"
    assert (await rig.ask("GET", own.headers["Location"])).json["status"] == "waiting"


def calling(*calls, **fields):
    made = [
        {"id": call_id, "function": {"name": "f", "arguments": arguments}} for call_id, arguments in calls
    ]
    return {"role": "assistant", "tool_calls": made, **fields}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "Done"}


async def chat_for(rig, *messages, **fields):
    answer, request = await rig.answered(CHATS, CHAT | {"messages": messages} | fields)
    assert answer.status == 200
    return request.input


@pytest.mark.parametrize(
    ("arguments", "raw"), [('{"a": "cut', '{"a": "cut'), ("[1]", "[1]"), ([1], "[1]"), ("", ""), (None, "")]
)
async def test_an_old_call_keeps_arguments_that_are_no_object(rig, arguments, raw):
    _, turn, _ = await chat_for(rig, *HI, calling(("c", arguments)), result("c"))
    assert [(call.arguments, call.raw_arguments) for call in turn.tool_calls] == [({}, raw)]


@pytest.mark.parametrize("ids", [("", ""), (None, "c"), ("x" * 300 + "a", "x" * 300 + "b")], ids=range(3))
async def test_old_calls_with_unusable_ids_still_meet_their_results(rig, ids):
    one_round = [calling(*((call_id, "{}") for call_id in ids)), *map(result, ids)]
    chat = await chat_for(rig, *HI, *one_round, *one_round)
    called = [call.id for message in chat for call in message.tool_calls]
    assert called == [message.tool_call_id for message in chat if message.role == "tool"]
    assert called[0] != called[1]


async def test_an_empty_user_and_a_chat_of_only_a_system_message_are_answered(rig):
    [message] = await chat_for(rig, {"role": "system", "content": "Greet."}, user="", safety_identifier="")
    assert (message.role, message.content) == ("system", "Greet.")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
async def test_only_a_calling_turn_keeps_its_reasoning(rig, name):
    answered = {"role": "assistant", "content": "Yes", name: "Old."}
    odd = calling(("b", "{}"), **{name: {"id": 1}})
    chat = await chat_for(
        rig, *HI, answered, *HI, odd, result("b"), calling(("c", "{}"), **{name: "Hm."}), result("c")
    )
    assert [message.reasoning for message in chat if message.role == "assistant"] == ["", "", "Hm."]


async def ended(rig, route, body, *, counted):
    """The last JSON of a reply that had a cached prompt, a thought and dropped messages."""
    asking, script = await rig.begin(route, body)
    await script.send(TokenResponse, text="", finish_reason="tool_calls", cached_tokens=2, reasoning_tokens=1)
    counts = {"prompt_tokens" if counted else "estimated_prompt_tokens": 10}
    await script.send(AttemptStarted, fingerprint="test", dropped_messages=4, **counts)
    await script.say("Yes", finish_reason="eos_token", cached_tokens=5)
    await script.end()
    return await asking


@pytest.mark.parametrize("counted", [True, False])
async def test_usage_has_its_details_on_every_api(rig, counted):
    mark = {} if counted else {"estimated": True}
    counts = {"prompt_tokens": 13, "completion_tokens": 2} | mark
    details = {
        "prompt_tokens_details": {"cached_tokens": 7},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }

    whole = (await ended(rig, CHATS, CHAT, counted=counted)).json
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last, totals, _ = (await ended(rig, CHATS, CHAT | stream, counted=counted)).events
    assert whole["usage"] == totals["usage"] == counts | details | {"total_tokens": 15}

    created = await ended(rig, REPLIES, CHAT, counted=counted)
    reply = (await rig.ask("GET", created.json["events_url"])).events[-1]
    assert reply["usage"] == counts | {"cached_tokens": 7, "reasoning_tokens": 1}
    assert [it["dropped_messages"] for it in (whole, last, reply)] == [4, 4, 4]

    body = {"inputs": "Once", "parameters": {"details": True}}
    tgi = (await ended(rig, "/generate", body, counted=counted)).json["details"]
    assert (tgi["input_length"], tgi.get("estimated")) == (13, mark.get("estimated"))
    assert tgi["cached_tokens"] == 7


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHATS, CHAT | {"prompt_cache_key": "a"}),
        (CHATS, CHAT | {"conversation": "a", "prompt_cache_key": "b"}),
        ("/v1/completions", {"prompt": "Once", "prompt_cache_key": "a"}),
        ("/v1/responses", {"input": "Hi", "prompt_cache_key": "a"}),
        ("/v1/messages", CHAT | {"max_tokens": 5, "conversation": "a"}),
        (REPLIES, CHAT | {"conversation": "a"}),
        ("/generate", {"inputs": "Once", "parameters": {"conversation": "a"}}),
    ],
)
async def test_every_api_can_name_a_conversation(rig, route, body):
    asking, script = await rig.begin(route, body)
    await script.end()
    assert "dropped_options" not in (await asking).text
    assert script.job.route.name == conversation_of(script.request, "a").key
