"""Requests that a server refuses as they are first written."""

from itertools import product

import pytest

from harness.hosted_apis import HostedApi
from harness.model_server import HttpError
from harness.openai_server import FLAVORS
from tests.backends.helpers import chat, collect
from tests.backends.remote.openai.serving import serving
from worker.errors import InvalidRequest, ToolsUnsupported, UnsupportedOption
from worker.protocol import Message, ToolCall, ToolDefinition

HI = chat("Hi")
TOOLS = (ToolDefinition(name="clock"),)


def round_of(**call):
    made = ToolCall(**{"id": "call_1", "name": "clock"} | call)
    return [
        *HI,
        Message(role="assistant", content="", tool_calls=[made], reasoning="Hm."),
        Message(role="tool", content="Noon", tool_call_id=made.id),
    ]


@pytest.mark.parametrize("api", ["gemini", "mistral"])
async def test_a_seed_of_ours_is_refused_only_once_and_a_callers_is_never_left_out(api):
    async with serving("openai", make=HostedApi, api=api) as (server, backend):
        for _ in range(3):
            assert (await collect(backend, HI, seed=5, seed_is_ours=True))[-1].is_end
        assert len(server.refused) == 1
        with pytest.raises(InvalidRequest, match="seed"):
            await collect(backend, HI, seed=5)


async def test_a_refused_field_is_tried_again_after_a_while(monkeypatch):
    monkeypatch.setattr("worker.backends.remote.openai.backend.MAX_LEFT_OUT_SECONDS", 0)
    async with serving("openai", make=HostedApi, api="groq") as (server, backend):
        for _ in range(2):
            await collect(backend, round_of())
    assert len(server.refused) == 2


async def test_a_field_that_was_left_out_comes_back_when_the_server_wants_it():
    async with serving("openai", make=HostedApi, api="groq") as (server, backend):
        await collect(backend, round_of())
        server.api = "deepseek"
        for _ in range(2):
            await collect(backend, round_of())
    assert len(server.refused) == 2
    assert server.requests[-1].parameters["messages"][1]["reasoning_content"] == "Hm."


async def test_a_turn_whose_reasoning_the_caller_lost_is_sent_an_empty_one():
    history = [message.model_copy(update={"reasoning": ""}) for message in round_of()]
    async with serving("openai", make=HostedApi, api="deepseek") as (server, backend):
        await collect(backend, history)
    assert server.requests[-1].parameters["messages"][1]["reasoning_content"] == ""


async def test_a_call_whose_id_the_caller_lost_gets_one_of_the_shape_that_the_server_takes():
    async with serving("openai", make=HostedApi, api="mistral") as (server, backend):
        assert (await collect(backend, round_of(id="call_" + "a" * 35)))[-1].is_end
    _, turn, result = server.requests[-1].parameters["messages"]
    assert turn["tool_calls"][0]["id"] == result["tool_call_id"]


async def test_a_refusal_that_names_nothing_is_tried_without_the_reasoning_and_teaches_nothing():
    def vague(words):
        return HttpError(400, f'{{"error": {{"message": "{words}"}}}}')

    async with serving("openai", faults=[vague("Bad input")]) as (server, backend):
        for _ in range(2):
            await collect(backend, round_of())
        has_reasoning = ["reasoning_content" in sent.parameters["messages"][1] for sent in server.requests]
        assert has_reasoning == [True, False, True]
        server.faults += [vague("The first"), vague("The second")]
        with pytest.raises(InvalidRequest, match="The first"):
            await collect(backend, round_of())


async def test_a_model_that_takes_neither_max_tokens_nor_a_neutral_option_is_learned():
    async with serving("openai", refused_fields=("max_tokens", "top_p")) as (server, backend):
        await collect(backend, HI, max_new_tokens=7)
        server.requests.clear()
        await collect(backend, HI, max_new_tokens=7)
        assert [sent.parameters["max_completion_tokens"] for sent in server.requests] == [7]
        with pytest.raises(InvalidRequest, match="top_p"):
            await collect(backend, HI, top_p=0.5)


@pytest.mark.parametrize(
    ("flavor", "dialect", "given"),
    [
        ("openai", "openai", {"reasoning_effort": "low"}),
        ("openai", "generic", {"chat_template_kwargs": {"a": 1}}),
        ("ollama", "generic", {"reasoning_effort": "low"}),
    ],
)
async def test_a_refused_template_option_is_named_so_that_it_can_be_dropped(flavor, dialect, given):
    refused = ("reasoning_effort",) if flavor == "openai" else ()
    async with serving(flavor, settings={"dialect": dialect}, refused_fields=refused) as (_, backend):
        with pytest.raises(UnsupportedOption) as caught:
            await collect(backend, HI, **given)
    assert {caught.value.field} == given.keys()


@pytest.mark.parametrize(
    ("flavor", "dialect"), [("vllm", "vllm"), ("vllm", "generic"), ("ollama", "generic")]
)
async def test_a_server_that_refuses_tools_loses_the_capability(flavor, dialect):
    async with serving(flavor, has_tools=False, settings={"dialect": dialect}) as (_, backend):
        assert "tools" in (await backend.ready()).options
        with pytest.raises(ToolsUnsupported):
            await collect(backend, HI, tools=TOOLS)
        assert "tools" not in (await backend.ready()).options


@pytest.mark.parametrize("has_tools", [True, False])
@pytest.mark.parametrize("flavor", ["sglang", "ollama"])
async def test_a_server_that_says_whether_it_has_tools_is_asked(flavor, has_tools):
    async with serving(flavor, has_tools=has_tools) as (_, backend):
        assert ("tools" in (await backend.ready()).options) == has_tools


@pytest.mark.parametrize(
    ("flavor", "fields", "given"),
    [
        ("tgi", {}, {"tools": TOOLS, "grammar": {"type": "regex", "value": "a"}}),
        ("vllm", {"template": "alternating"}, {"tools": TOOLS, "inputs": round_of()}),
    ],
)
async def test_tools_that_only_this_request_cannot_have_stay_a_capability(flavor, fields, given):
    async with serving(flavor, **fields) as (_, backend):
        with pytest.raises(ToolsUnsupported):
            await collect(backend, **{"inputs": HI} | given)
        assert "tools" in (await backend.ready()).options


@pytest.mark.parametrize("template", ["any", "one_system", "alternating", "no_system"])
@pytest.mark.parametrize("flavor", ["vllm", "sglang", "llamacpp", "tgi"])
async def test_every_message_of_any_order_of_roles_reaches_the_model(flavor, template):
    orders = [roles for n in (1, 2, 3) for roles in product(("system", "user", "assistant"), repeat=n)]
    async with serving(flavor, template=template) as (server, backend):
        for roles in orders:
            messages = [Message(role=role, content=f"<{n}>") for n, role in enumerate(roles)]
            await collect(backend, messages, max_new_tokens=1)
            seen = server.requests[-1].inputs
            places = [seen.index(message.content) for message in messages]
            assert places == sorted(places)
            assert seen.endswith("\nassistant:"), "the reply is a turn of its own"


@pytest.mark.parametrize("flavor", FLAVORS)
async def test_an_assistants_last_message_stays_the_assistants(flavor):
    async with serving(flavor) as (server, backend):
        await collect(backend, chat("Hi", "Hello"))
    assert server.requests[0].inputs.startswith("user: Hi\nassistant: Hello\n")


async def test_a_hosted_api_gets_the_roles_as_they_are():
    messages = [Message(role=role, content="a") for role in ("system", "system", "user", "system")]
    async with serving("openai") as (server, backend):
        await collect(backend, messages)
    assert [it["role"] for it in server.requests[0].parameters["messages"]] == [it.role for it in messages]


@pytest.mark.parametrize(
    ("flavor", "dialect", "sent"),
    [
        ("openai", "openai", '{"a'),
        ("vllm", "vllm", '{"raw_arguments": "{\\"a"}'),
        ("vllm", "generic", '{"raw_arguments": "{\\"a"}'),
    ],
)
async def test_cut_off_arguments_in_the_history_reach_the_server(flavor, dialect, sent):
    async with serving(flavor, settings={"dialect": dialect}) as (server, backend):
        await collect(backend, round_of(raw_arguments='{"a'))
    assert server.requests[-1].parameters["messages"][1]["tool_calls"][0]["function"]["arguments"] == sent
