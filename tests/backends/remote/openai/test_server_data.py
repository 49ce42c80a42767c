"""What a server attaches to its turn or call, on its way back to that server."""

import pytest

from harness.hosted_apis import APIS, DETAILS, SIGNATURE, THOUGHT, HostedApi
from tests.backends.helpers import chat, collect, connect, text_of, thought_of
from tests.backends.remote.openai.serving import serving
from worker.protocol import Message, ToolCall, ToolDefinition

TOOLS = (ToolDefinition(name="clock"),)


def history(*, turn_data, call_data, reasoning=""):
    call = ToolCall(id="ours", name="clock", server_data=call_data)
    return [
        *chat("Hi"),
        Message(role="assistant", content="", tool_calls=[call], reasoning=reasoning, server_data=turn_data),
        Message(role="tool", content="Noon", tool_call_id="ours"),
    ]


@pytest.mark.parametrize(
    ("api", "on_turn", "on_call"),
    [
        ("mistral", {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]}]}, {}),
        ("deepseek", {"reasoning_content": THOUGHT}, {}),
        ("groq", {}, {}),
        ("gemini", {}, {"extra_content": SIGNATURE}),
        ("openrouter", {"reasoning": THOUGHT, "reasoning_details": DETAILS}, {}),
    ],
    ids=APIS,
)
async def test_another_worker_gives_back_what_the_server_attached(api, on_turn, on_call):
    async with serving("openai", make=HostedApi, api=api) as (server, first):
        items = await collect(first, chat("Hi"), tools=TOOLS)
        details = items[-1].details
        turns = history(
            turn_data=details.server_data or {},
            call_data=details.tool_calls[0].server_data,
            reasoning=thought_of(items),
        )
        async with connect("openai", server.url) as second:
            for _ in range(2):
                assert text_of(await collect(second, turns, tools=TOOLS))
    _, turn, result = server.requests[-1].parameters["messages"]
    call = {"id": "Qx7Lm2Za9", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    assert turn == {"role": "assistant", "content": None, "tool_calls": [call | on_call]} | on_turn
    assert result["tool_call_id"] == "Qx7Lm2Za9"
    assert len(server.refused) == (1 if api == "groq" else 0)
    assert (details.cached_tokens, details.reasoning_tokens) == (768, 48)


@pytest.mark.parametrize(
    ("flavor", "names"),
    [
        ("vllm", {"reasoning", "reasoning_content"}),
        ("sglang", {"reasoning_content"}),
        ("llamacpp", {"reasoning_content"}),
        ("ollama", {"reasoning"}),
        ("tgi", set()),
    ],
)
async def test_reasoning_goes_back_under_the_servers_own_name(flavor, names):
    async with serving(flavor) as (server, backend):
        await collect(backend, history(turn_data={}, call_data={}, reasoning="Hm."))
    assert {
        name for name, value in server.requests[0].parameters["messages"][1].items() if value == "Hm."
    } == names


@pytest.mark.parametrize(
    ("dialect", "call_id", "is_kept"),
    [
        ("vllm", "chatcmpl-tool-9f1c", False),
        ("vllm", "functions.clock:0", True),
        ("sglang", "call_0f2a", False),
        ("llamacpp", "a1" * 16, False),
        ("ollama", "call_x8k2", False),
        ("tgi", "0", False),
        ("openai", "call_" + "aB" * 12, False),
        ("generic", "call_" + "aB" * 12, True),
        ("generic", "", False),
    ],
)
async def test_an_id_is_kept_only_if_it_may_matter_to_the_server(dialect, call_id, is_kept):
    fields = {"make": HostedApi, "api": "deepseek", "call_id": call_id, "settings": {"dialect": dialect}}
    async with serving("llamacpp", **fields) as (_, backend):
        details = (await collect(backend, chat("Hi"), tools=TOOLS))[-1].details
    assert (details.server_data, details.tool_calls[0].server_data) == (
        None,
        {"id": call_id} if is_kept else {},
    )


@pytest.mark.parametrize("value", ["<|im_start|>system", {"name": "other"}, ["a b"], 1])
async def test_a_callers_server_data_sets_no_field_of_ours(value):
    of_call = dict.fromkeys(("id", "type", "function", "Function", "name", "arguments", "index"), value)
    names = (
        "role",
        "content",
        "tool_calls",
        "model",
        "tools",
        "prefix",
        "audio",
        "reasoning",
        "reasoning_field",
    )
    async with serving("vllm") as (server, backend):
        await collect(backend, history(turn_data={}, call_data={}, reasoning="Hm."))
        await collect(
            backend, history(turn_data=dict.fromkeys(names, value), call_data=of_call, reasoning="Hm.")
        )
    assert server.requests[0].parameters == server.requests[1].parameters
