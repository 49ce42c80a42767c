"""Sound bodies, damaged at random, are refused or taken. None makes the gateway fail."""

import copy
import json
import random

from hypothesis import given
from hypothesis import strategies as st

from tests.gateway.rig import MODEL
from worker.errors import InvalidRequest
from worker.gateway.bodies import OPTIONS, count_values, parse_json

SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": [1, "b"]}}}
CALL = {
    "id": "call_" + "A" * 35,
    "function": {"name": "f", "arguments": '{"a": 1}'},
    "server_data": {"id": "x"},
}
SHARED = {
    "seed": 1,
    "stop": ["END"],
    "top_p": 0.5,
    "logit_bias": {"3": 1},
    "user": "ada",
    "metadata": {"a": 1},
}
CHAT = SHARED | {
    "model": MODEL,
    "messages": [
        {"role": "developer", "content": [{"type": "text", "text": "Rules"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Hm", "server_data": {}},
        {"role": "tool", "tool_call_id": CALL["id"], "content": "2"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": SCHEMA, "strict": True},
    },
    "reasoning": {"effort": "low"},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "chat_template_kwargs": {"enable_thinking": True},
    "plugins": ["clock", {"url": "http://127.0.0.1/"}],
    "stream_options": {"include_usage": True},
    "priority": 1,
    "deadline": 100,
}
COMPLETION = SHARED | {"prompt": ["Once", "Twice"], "n": 1, "best_of": 2, "echo": True, "logprobs": 1}
GRAMMAR = {"type": "json", "value": json.dumps(SCHEMA)}
GENERATE = {"inputs": "Once", "parameters": SHARED | {"grammar": GRAMMAR, "best_of": 2, "details": True}}
BLOCKS = [
    {"type": "text", "text": "See"},
    {"type": "document", "title": "A", "source": {"type": "content", "content": "B"}},
    {"type": "search_result", "title": "A", "source": "B", "content": [{"type": "text", "text": "C"}]},
]
TURN = [
    {"type": "thinking", "thinking": "Hm"},
    {"type": "tool_use", "id": CALL["id"], "name": "f", "input": {}},
]
RESULT = {"type": "tool_result", "tool_use_id": CALL["id"], "content": BLOCKS, "is_error": True}
MESSAGE = {
    "model": MODEL,
    "max_tokens": 5,
    "system": [{"type": "text", "text": "Rules"}],
    "messages": [{"role": "assistant", "content": TURN}, {"role": "user", "content": [RESULT]}],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["END"],
    "metadata": {"user_id": "ada"},
}
PARTS = [{"type": "input_text", "text": "See"}, {"type": "refusal", "refusal": "No"}]
RESPONSE = SHARED | {
    "model": MODEL,
    "instructions": "Rules",
    "input": [
        {"role": "developer", "content": PARTS},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "mcp_call", "id": "mcp_1", "name": "clock", "arguments": "{}", "error": {"content": "No"}},
        {"type": "function_call", "call_id": CALL["id"], **CALL["function"]},
        {"type": "function_call_output", "call_id": CALL["id"], "output": PARTS},
    ],
    "tools": [
        {"type": "function", "name": "f", "parameters": SCHEMA},
        {"type": "mcp", "server_label": "time", "allowed_tools": {"tool_names": ["clock"]}},
    ],
    "tool_choice": {"type": "allowed_tools", "tools": [{"name": "f"}, {"server_label": "time"}]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "max_tool_calls": 2,
}
SOUND = {
    "/v1/responses": RESPONSE,
    "/v1/chat/completions": CHAT,
    "/v1/replies": CHAT,
    "/v1/completions": COMPLETION,
    "/v1/messages": MESSAGE,
    "/": GENERATE,
}

WORDS = [
    "",
    " ",
    "tgi",
    "none",
    "text",
    "regex",
    "json",
    "tool",
    "user",
    "#",
    "\0",
    "é🙂",
    "{",
    "{}",
    "x" * 300,
]
VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2,
    0.5,
    2**31,
    2**64,
    -(2**63),
    10**400,
    1e308,
    [],
    {},
    [[]],
    [{}],
    *WORDS,
]
NAMES = sorted({*OPTIONS, *CHAT, *COMPLETION, "stream", "type", "value", "id", "parts", "$ref", "", "a.b"})


def places(value):
    """Every container inside a value, with each of its keys or indexes."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(sound, rng):
    body = copy.deepcopy(sound)
    for _ in range(rng.randint(1, 3)):
        if not (found := list(places(body))):
            break
        (container, key), (other, other_key) = rng.choices(found, k=2)
        value = copy.deepcopy(rng.choice(VALUES) if rng.random() < 0.75 else other[other_key])
        action = rng.random()
        if action < 0.15:
            del container[key]
        elif action < 0.4 and isinstance(container, dict):
            container[rng.choice(NAMES)] = value
        else:
            container[key] = value
    data = bytearray(json.dumps(body).encode())
    if rng.random() < 0.1:
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 2)] = rng.choice([b"", b'"', b"\\", b"\xff", b"\\ud800", b"e999", b"["])
    return bytes(data)


async def fuzz(rig, seeds):
    """The queue takes no job, so a body that passes every check gets 429 at once."""
    await rig.new_gateway(client={"max_waiting": 0})
    statuses = set()
    for seed in seeds:
        rng = random.Random(seed)
        route = rng.choice(list(SOUND))
        data = damaged(SOUND[route], rng)
        answer = await rig.ask("POST", route, data=data)
        assert answer.status in (400, 403, 404, 422, 429), (seed, route, data, answer.text)
        assert len(answer.text) < 2000
        statuses.add(answer.status)
    return statuses


async def test_a_damaged_body_gets_a_short_refusal_and_never_an_internal_error(rig):
    assert await fuzz(rig, range(600)) >= {400, 422, 429}


ANY_JSON = st.recursive(
    st.none() | st.integers() | st.text('\\",[]{} a', max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('\\",a', max_size=2), inner, max_size=3)
    ),
)


@given(ANY_JSON, st.sampled_from([None, 1]))
def test_values_are_counted_exactly_without_being_parsed(value, indent):
    assert count_values(json.dumps(value, indent=indent).encode()) == len(list(places(value)))


@given(
    st.binary(max_size=20)
    | st.text('{}[]",:\\1e-a', max_size=12).map(lambda text: b'{"a":%s}' % text.encode())
)
def test_any_bytes_are_parsed_as_python_would_or_are_refused(data):
    try:
        body = parse_json(data)
    except InvalidRequest:
        return
    assert body == json.loads(data)
