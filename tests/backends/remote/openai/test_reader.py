"""Chunks to tokens: recordings of real servers, and the shapes that have broken other clients."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.recordings import recording
from worker.backends.remote.openai.reader import ChunkReader
from worker.errors import BackendError, ChatWorkerError, StreamBroken
from worker.interface import Token
from worker.net.sse import SseParser
from worker.protocol import UncheckedCall


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def call(index, call_id=None, **function):
    return delta(tool_calls=[{"index": index, "id": call_id, "function": function}])


def read(chunks, **options):
    reader = ChunkReader(**options)
    return [token for chunk in chunks for token in reader.feed(chunk) or ()], reader.details(done=True)


def chunks_in(body):
    return [json.loads(event.data) for event in SseParser().feed(body) if event.data != "[DONE]"]


def test_reasoning_under_either_name_or_both_comes_once_and_apart():
    chunks = [delta(reasoning="a"), delta(reasoning_content="b"), delta(reasoning="c", reasoning_content="c")]
    tokens, _ = read([*chunks, delta("stop", reasoning="d", content="E")])
    assert tokens == [*(Token(text=text, reasoning=True) for text in "abcd"), Token(text="E")]


def test_usage_after_the_finish_is_kept():
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}
    _, details = read([{"choices": []}, delta(content="a"), delta("stop"), usage])
    assert (details.finish_reason, details.prompt_tokens, details.generated_tokens) == ("eos_token", 9, 4)


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"token_ids": [4, 5]}, [Token(text="", id=4), Token(text="ab", id=5)]),
        (
            {"logprobs": {"content": [{"token": "a", "logprob": -1}, {"token": "b", "logprob": None}]}},
            [Token(text="a", logprob=-1), Token(text="b")],
        ),
        (
            {"logprobs": {"tokens": ["Ġa", "b"], "token_logprobs": [-1, -2]}, "token_ids": [4, 5]},
            [Token(text="", logprob=-1, id=4), Token(text="ab", logprob=-2, id=5)],
        ),
    ],
)
def test_a_chunk_of_several_tokens_is_split(fields, tokens):
    assert read([{"choices": [{"text": "ab", "finish_reason": "length"} | fields]}])[0] == tokens


@pytest.mark.parametrize(
    "parts",
    [
        [
            call(0, "a", name="f"),
            call(1, "b", name="g"),
            call(0, arguments='{"x"'),
            call(0, arguments=": 1}"),
        ],
        [call(0, "a", name="f", arguments='{"x": 1}'), call(0, "b", name="g", arguments="{}")],
        [call(None, "a", name="f", arguments={"x": 1}), call(None, "b", name="g")],
    ],
    ids=["interleaved", "whole under one index", "parsed and without an index"],
)
def test_tool_calls_are_assembled(parts):
    _, details = read([*parts, delta("stop")])
    assert details.finish_reason == "tool_calls"
    assert details.tool_calls == (
        UncheckedCall(name="f", arguments='{"x": 1}'),
        UncheckedCall(name="g", arguments="{}"),
    )


def test_half_a_tool_call_is_never_delivered():
    half = call(0, "a", name="f", arguments='{"x')
    assert read([half, delta("length")])[1].tool_calls == ()
    reader = ChunkReader()
    reader.feed(half)
    with pytest.raises(StreamBroken):
        reader.details(done=False)


@pytest.mark.parametrize(
    ("reason", "retryable"),
    [(None, True), ("abort", True), ("server_interrupted", True), ("content_filter", False)],
)
def test_an_abort_is_not_a_success(reason, retryable):
    with pytest.raises(ChatWorkerError) as caught:
        read([delta(reason, content="a")])
    assert caught.value.retryable == retryable


@pytest.mark.parametrize(
    "chunk_for",
    [
        lambda n: delta(reasoning="x" * 999),
        lambda n: call(0, arguments="x" * 999),
        lambda n: call(n, name="f"),
    ],
)
def test_endless_reasoning_or_tool_calls_end_in_an_error(chunk_for):
    with pytest.raises(BackendError, match=r"without end|more than 256"):
        read(map(chunk_for, range(10_000)))


NAMES = "delta text content reasoning tool_calls function name arguments index id logprobs token tokens"
KEYS = st.sampled_from([*NAMES.split(), "token_logprobs", "top_logprobs", "token_ids", "finish_reason"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, -1.5, "", "stop"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, VALUES, max_size=4), VALUES)
def test_any_json_gives_text_or_one_of_our_errors(choice, usage):
    try:
        tokens, _ = read([{"choices": [choice]}, {"choices": [], "usage": usage}, delta("stop")], top_n=1)
    except ChatWorkerError:
        return
    assert all(isinstance(token.text, str) for token in tokens)


@pytest.mark.parametrize(
    ("scenario", "answer", "thought", "reason"),
    [
        ("usage_emoji_u2028", "A😀\u2028B", "", "eos_token"),
        ("reasoning", "c", "ab", "eos_token"),
        ("token_id_prompt", "ok", "", "eos_token"),
        ("cut_inside_character", "A", "", "length"),
        ("tool_call", "", "", "tool_calls"),
    ],
)
def test_recordings_of_llama_cpp(scenario, answer, thought, reason):
    lines = recording("backends/llama.cpp/llama-server-b9222.jsonl").read_bytes().splitlines()
    body = next(entry["body"] for entry in map(json.loads, lines) if entry["scenario"] == scenario)
    tokens, details = read(chunks_in(body.encode()))
    texts = ["".join(token.text for token in tokens if token.reasoning == kind) for kind in (False, True)]
    assert (*texts, details.finish_reason) == (answer, thought, reason)


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_recorded_log_probabilities(route):
    body = recording(f"backends/llama.cpp/smollm2/{route}-logprobs.sse").read_bytes()
    tokens, _ = read(chunks_in(body), top_n=2)
    assert len(tokens) > 5
    assert all(
        (token.id, token.logprob) == (token.top[0].token_id, token.top[0].log_prob) for token in tokens
    )


def test_a_recorded_tool_call_of_tgi_needs_no_finish_reason():
    _, details = read(json.loads(recording("backends/tgi/chat_stream_tool_call.json").read_text()))
    (made,) = details.tool_calls
    assert (made.name, json.loads(made.arguments)["format"]) == ("get_current_weather", "fahrenheit")
