"""What a body asks of the worker, and how a bad one is refused."""

import asyncio
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.gateway import HI
from harness.waiting import soon
from tests.gateway.rig import CHAT, MODEL
from worker.errors import InvalidRequest
from worker.gateway.apis.openai.request import ChatBody, CompletionBody
from worker.gateway.bodies import (
    MAX_CALLS,
    MAX_COPIES,
    MAX_JSON_DEPTH,
    MAX_JSON_FIELDS,
    MAX_JSON_VALUES,
    MAX_MESSAGES,
    OPTIONS,
    count_values,
    parse_json,
)
from worker.protocol import NEUTRAL_SAMPLING

CHATS, COMPLETIONS, REPLIES = "/v1/chat/completions", "/v1/completions", "/v1/replies"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
SAMPLING = {
    "top_k": 5,
    "top_p": 0.5,
    "typical_p": 0.6,
    "temperature": 0.7,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.3,
    "min_p": 0.1,
}


def flat(request):
    options = request.parameters.model_dump(exclude_defaults=True)
    return options.pop("sampling_parameters", {}) | options


async def test_every_option_of_a_chat_reaches_the_worker(rig):
    ours = {"ignore_eos": True, "plugins": ["clock"], "plugin_max_depth": 2, "tool_prompt": "Use them."}
    function = {"name": "f", "description": "Does.", "parameters": SCHEMA}
    wrapper = {"name": "a", "schema": SCHEMA, "strict": False}
    body = CHAT | SAMPLING | ours | {
        "max_completion_tokens": 9,
        "max_tokens": 8,
        "seed": -5,
        "stop": "END",
        "logit_bias": {"3": -100},
        "logprobs": True,
        "top_logprobs": 4,
        "response_format": {"type": "json_schema", "json_schema": wrapper},
        "tools": [{"type": "function", "function": function | {"strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "parallel_tool_calls": False,
        "user": "ada",
        "metadata": {"chat": "7"},
        "store": False,
        "reasoning_effort": "low",
        "verbosity": "low",
        "audio": None,
    }  # fmt: skip
    answer, request = await rig.answered(CHATS, body, "ok")

    assert flat(request) == SAMPLING | ours | {
        "max_new_tokens": 9,
        "seed": 2**64 - 5,
        "stop": ["END"],
        "logit_bias": {3: -100},
        "logprobs": True,
        "top_n_tokens": 4,
        "grammar": {"type": "json", "value": SCHEMA, "name": "a", "strict": False},
        "tools": [function | {"strict": True}],
        "reasoning_effort": "low",
        "tool_choice": {"name": "f"},
        "parallel_tool_calls": False,
    }
    assert (request.user, request.metadata) == ("ada", {"chat": "7"})
    assert answer.json["dropped_options"] == ["verbosity"]
    assert answer.headers["X-Reply-Id"] == request.id


async def test_messages_of_every_role_reach_the_worker(rig):
    made = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": "Rules"},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [made], "refusal": None, "annotations": []},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ]
    _, request = await rig.answered(CHATS, CHAT | {"messages": messages})

    assert [message.model_dump(exclude_defaults=True) for message in request.input] == [
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": "a\nb"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c1", "name": "f", "arguments": {"a": 1}}],
        },
        {"role": "tool", "content": "2", "tool_call_id": "c1"},
    ]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, {"do_sample": False}),
        ({"temperature": 1.0, "seed": None}, {"do_sample": False, "temperature": 1.0}),
        ({"top_k": -1}, {"do_sample": False, "top_k": -1}),
        ({"top_k": 0}, {"do_sample": False, "top_k": 0}),
        (SAMPLING, SAMPLING),
        (
            {"do_sample": True, "watermark": True, "truncate": 7, "seed": 3, "decoder_input_details": True},
            {"watermark": True, "truncate": 7, "seed": 3, "prompt_logprobs": True},
        ),
        (
            {"grammar": {"type": "json_schema", "value": {"schema": SCHEMA}}},
            {"do_sample": False, "grammar": {"type": "json", "value": SCHEMA}},
        ),
    ],
)
async def test_tgi_parameters_reach_the_worker(rig, parameters, expected):
    _, request = await rig.answered("/generate", {"inputs": "Once", "parameters": parameters})
    unasked = {"max_new_tokens": 100, "top_n_tokens": 0} | NEUTRAL_SAMPLING
    assert (request.input, flat(request)) == ("Once", unasked | expected)
    assert None not in dict(request.parameters.sampling_parameters).values()


async def test_a_completion_is_short_unless_asked_otherwise(rig):
    _, request = await rig.answered(COMPLETIONS, {"prompt": "Once"})
    assert flat(request) == {"max_new_tokens": 16}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def called(*functions):
    calls = [{"id": "c", "function": function} for function in functions]
    return {"messages": [*HI, {"role": "assistant", "tool_calls": calls}]}


HALF_OF_THE_VALUES = {"name": "f", "arguments": json.dumps({"a": [0] * (MAX_JSON_VALUES // 2)})}
BAD_CHATS = [
    (called(*[{"name": "f"}] * (MAX_CALLS + 1)), "messages.1.tool_calls"),
    (called({"name": ""}), "messages.1.tool_calls.0.function.name"),
    (called(HALF_OF_THE_VALUES, HALF_OF_THE_VALUES), "messages.1.tool_calls.1.function.arguments"),
    ({"tools": [{"function": {"name": "f"}}] * 256 + [{}] * 1000}, "tools"),
    ({"logit_bias": ["a"] * (MAX_JSON_FIELDS + 1)}, "logit_bias"),
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": HI * (MAX_MESSAGES + 1)}, "messages"),
    ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages.0.role"),
    (user(None), "messages.0.content"),
    (user(5), "messages.0.content"),
    (user([{"type": "text"}]), "messages.0.content"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": "high"}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"max_new_tokens": 0}, "max_new_tokens"),
    ({"max_new_tokens": 5, "max_tokens": 6}, "max_new_tokens"),
    ({"top_logprobs": 21}, "top_logprobs"),
    ({"n": 0}, "n"),
    ({"n": MAX_COPIES + 1}, "n"),
    ({"stop": ["x"] * 65}, "stop"),
    ({"stop": 5}, "stop"),
    ({"logit_bias": {"a": 1}}, "logit_bias.a"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"response_format": {"type": "regex", "value": {}}}, "response_format.value"),
    ({"tools": [{"type": "custom"}]}, "tools.0.type"),
    ({"tool_choice": 5}, "tool_choice"),
    ({"plugins": "clock"}, "plugins"),
    ({"plugins": ["abacus"]}, "plugins"),
    ({"modalities": ["audio"]}, "modalities.0"),
    ({"functions": [{}]}, "functions"),
    ({"prompt_logprobs": True}, "prompt_logprobs"),
    ({"tenant": "other"}, "tenant"),
    ({"deadline": -1}, "deadline"),
]
BAD_COMPLETIONS = [
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [1, -2]}, "prompt"),
    ({"prompt": [True]}, "prompt"),
    ({"prompt": ["a", [1]]}, "prompt"),
    ({"prompt": [[1], []]}, "prompt"),
    ({"prompt": [1], "echo": True}, "echo"),
    ({"prompt": ["a", "b"], "n": MAX_COPIES}, "prompt"),
    ({"prompt": ["a", ""]}, "prompt"),
    ({"n": 3, "best_of": 2}, "best_of"),
    ({"best_of": 2, "stream": True}, "best_of"),
    ({"suffix": "end"}, "suffix"),
    ({"logprobs": 21}, "logprobs"),
]
BAD_GENERATIONS = [
    ("/generate", {"inputs": ""}, "inputs"),
    ("/", {"inputs": None}, "inputs"),
    ("/", {"paramaters": {}}, "paramaters"),
    ("/", {"parameters": {"top_p": 2}}, "top_p"),
    ("/", {"parameters": {"best_of": 2}}, "best_of"),
    ("/generate_stream", {"parameters": {"best_of": 2, "do_sample": True}}, "best_of"),
    ("/generate_stream", {"parameters": {"decoder_input_details": True}}, "decoder_input_details"),
    ("/generate", {"parameters": {"grammar": {"type": "json", "value": "{"}}}, "grammar.value"),
]


async def test_openai_errors_name_the_field_as_the_caller_wrote_it(rig):
    cases = [(route, CHAT | body, field) for route in (CHATS, REPLIES) for body, field in BAD_CHATS]
    cases += [(COMPLETIONS, {"prompt": "Once"} | body, field) for body, field in BAD_COMPLETIONS]
    for route, body, field in cases:
        answer = await soon(rig.ask("POST", route, body))
        error = answer.json["error"]
        assert (answer.status, error["type"], error["param"]) == (400, "invalid_request_error", field), error
    await rig.until_idle()


async def test_tgi_errors_name_the_field(rig):
    for route, body, field in BAD_GENERATIONS:
        answer = await soon(rig.ask("POST", route, {"inputs": "Once"} | body))
        assert (answer.status, answer.json["error_type"]) == (422, "validation"), body
        assert answer.json["error"].startswith(f"{field}: ")


async def test_an_image_and_a_misspelt_field_are_refused_by_name(rig):
    image = await rig.ask("POST", CHATS, user([{"type": "image_url", "image_url": {"url": "data:,"}}]))
    misspelt = await rig.ask("POST", REPLIES, CHAT | {"temprature": 1})
    assert image.json["error"]["param"] == "messages.0.content.0.image_url"
    assert misspelt.json["error"]["message"].endswith("Did you mean temperature?")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"a": \xff}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"a": "\\ud800"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a":' * (MAX_JSON_DEPTH + 1) + b"1" + b"}" * (MAX_JSON_DEPTH + 1), "nested"),
        (b"[" * 100_000, "nested"),
        (b'{"a":[' + b"0," * 300_000 + b"0]}", "values"),
        (b'{"a":[' + b"[]," * 300_000 + b"and never parsed", "values"),
        (json.dumps({"a": dict.fromkeys(range(MAX_JSON_FIELDS + 1))}).encode(), "fields"),
    ],
    ids=range(10),
)
def test_a_body_that_is_not_plain_json_is_refused(data, words):
    with pytest.raises(InvalidRequest, match=words):
        parse_json(data)


def test_a_body_may_have_a_byte_order_mark_and_reach_the_nesting_limit():
    nested = b'{"a":' * MAX_JSON_DEPTH + b"1" + b"}" * MAX_JSON_DEPTH
    assert parse_json(b"\xef\xbb\xbf" + nested) == json.loads(nested)


def test_punctuation_in_a_string_is_not_counted_as_values():
    body = {"a": "\\", "b": '"' + ",[{" * MAX_JSON_VALUES, "c": [[], {}, [1, 2]]}
    assert count_values(json.dumps(body).encode()) == 8
    assert parse_json(json.dumps(body).encode()) == body


ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=3)
    | st.sampled_from(["text", "function", "user"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "function", "name", "role", "content", "value"]), inner, max_size=3
        )
    ),
    max_leaves=5,
)


@pytest.mark.parametrize(("kind", "sound"), [(ChatBody, CHAT), (CompletionBody, {"prompt": "Once"})])
@given(data=st.data())
def test_any_value_in_any_field_gives_a_submission_or_a_refusal(kind, sound, data):
    fields = data.draw(
        st.dictionaries(st.sampled_from(sorted({*kind.model_fields, *OPTIONS})), ANY_JSON, max_size=2)
    )
    try:
        submission = kind.read(sound | fields).submission()
    except InvalidRequest:
        return
    of_the_job = {"priority", "deadline", "max_wait", "user", "metadata", "secrets", "conversation"}
    assert submission.options.keys() <= {*OPTIONS, "prompt_logprobs", "input_is_ids", *of_the_job}


async def test_a_large_body_is_refused_however_it_is_sent(rig):
    await rig.new_gateway(max_body=1000)
    data = json.dumps(user("x" * 2000)).encode()

    async def in_chunks():
        yield data

    for options in (
        {"data": io.BytesIO(data)},
        {"data": in_chunks()},
        {"data": gzip.compress(data), "headers": {"Content-Encoding": "gzip"}},
    ):
        answer = await rig.ask("POST", CHATS, **options)
        assert (answer.status, answer.json["error"]["code"]) == (413, "body_too_large")


@pytest.mark.parametrize(("length", "status"), [(10**9, b"413"), (10, b"408")])
async def test_a_body_that_never_comes_is_not_waited_for(rig, length, status):
    await rig.new_gateway(body_timeout=0.05)
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    writer.write(f"POST {CHATS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
    assert (await soon(reader.readline())).split()[1] == status
    writer.close()


async def test_unknown_routes_and_methods_get_json_errors(rig):
    unknown, wrong = await rig.ask("POST", "/v1/embeddings"), await rig.ask("GET", CHATS)
    assert (unknown.status, unknown.json["error"]["code"]) == (404, "route_not_found")
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST")
    assert (await rig.ask("GET", "/static/..%2Fkeys.py")).status == 404


async def test_an_unknown_model_is_404_and_queues_nothing(rig):
    answer = await rig.ask("POST", CHATS, CHAT | {"model": "gpt-9"})
    assert (answer.status, answer.json["error"]["code"]) == (404, "model_not_found")
    assert MODEL in answer.json["error"]["message"]
    assert await rig.open_jobs("gpt-9") == 0


async def test_a_request_without_a_model_needs_a_default_once_two_are_served(rig):
    other = await rig.new_worker("other")
    unclear = await rig.ask("POST", CHATS, CHAT | {"model": "tgi"})
    assert (unclear.status, "--model" in unclear.json["error"]) == (422, True)

    await rig.new_gateway(model="other")
    created = await rig.ask("POST", REPLIES, {"messages": HI})
    assert (await rig.claim(other)).id == created.json["id"]
    assert [model["id"] for model in (await rig.ask("GET", "/v1/models")).json["data"]] == ["other", MODEL]


async def test_a_configured_queue_waits_for_its_first_worker(rig):
    await rig.new_gateway(queue=["cold"], header_delay=0.01, heartbeat=0.02)
    async with rig.http.post(rig.url + CHATS, json=CHAT | {"model": "cold", "stream": True}) as response:
        assert await soon(response.content.readexactly(6)) == b":\n\n:\n\n"
        assert 'queue_waiting_jobs{model="cold"} 1.0' in (await rig.ask("GET", "/metrics")).text
        script = await rig.claim(await rig.new_worker("cold"))
        await script.say("Warm")
        await script.end()
        assert '"content":"Warm"' in await soon(response.text())


async def test_a_full_queue_is_429_and_takes_back_the_prompts_that_fitted(rig):
    await rig.new_gateway(client={"max_waiting": 2})
    assert (await rig.ask("POST", CHATS, CHAT | {"n": 3})).status == 429
    three = await rig.ask("POST", COMPLETIONS, {"prompt": ["a", "b", "c"]})
    assert (three.status, three.headers["Retry-After"], three.json["error"]["code"]) == (
        429,
        "1",
        "queue_full",
    )
    await rig.until_idle()

    for _ in range(2):
        await rig.ask("POST", REPLIES, CHAT)
    for_tgi = await rig.ask("POST", "/generate", {"inputs": "Once"})
    assert (for_tgi.status, for_tgi.json["error_type"]) == (429, "overloaded")


@pytest.mark.parametrize("route", [CHATS, REPLIES])
async def test_the_callers_trace_reaches_the_worker(rig, route):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01", "tracestate": "vendor=1"}
    _, request = await rig.answered(route, CHAT, headers=headers)
    assert request.trace["traceparent"].startswith(f"00-{trace_id}-")
    assert request.trace["tracestate"] == "vendor=1"
