"""Chunks to tokens: recordings of real servers, and the shapes that have broken other clients."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends import fuzz
from tests.support.recordings import recording
from worker.backends.remote.openai.dialects import DIALECTS
from worker.backends.remote.openai.reader import ChunkReader
from worker.errors import BackendError, ChatWorkerError, StreamBroken, UnsupportedOption
from worker.interface import Token
from worker.net.sse import SseParser
from worker.protocol import UncheckedCall


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def call(index, call_id=None, **function):
    return delta(tool_calls=[{"index": index, "id": call_id, "function": function}])


def read(chunks, dialect="generic", **options):
    reader = ChunkReader(**options)
    return [token for chunk in chunks for token in reader.feed(chunk) or ()], reader.details(
        done=True, dialect=DIALECTS[dialect]
    )


def chunks_in(body):
    return [json.loads(event.data) for event in SseParser().feed(body) if event.data != "[DONE]"]


def test_reasoning_under_either_name_or_both_comes_once_and_apart():
    chunks = [delta(reasoning="a"), delta(reasoning_content="b"), delta(reasoning="c", reasoning_content="c")]
    tokens, _ = read([*chunks, delta("stop", reasoning="d", content="E")])
    assert tokens == [*(Token(text=text, reasoning=True) for text in "abcd"), Token(text="E")]


def test_content_may_be_a_list_of_thinking_and_text_parts():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "a"}, {"type": "reference"}]}
    tokens, _ = read(
        [delta(content=[thinking]), delta("stop", content=[thinking, {"type": "text", "text": "B"}])]
    )
    assert tokens == [Token(text="a", reasoning=True)] * 2 + [Token(text="B")]


def test_every_id_counts_whatever_its_chunk_holds():
    def with_ids(chunk, *ids):
        return {"choices": [chunk["choices"][0] | {"token_ids": list(ids)}]}

    chunks = [with_ids(delta(reasoning="abc"), 1, 2, 3), with_ids(delta(reasoning="d", content="E"), 4, 5)]
    tokens, details = read([*chunks, with_ids(call(0, name="f"), 6, 7), delta("stop")])
    assert [token.reasoning for token in tokens] == [True] * 4 + [False]
    assert details.generated_tokens == 7


def test_only_the_first_text_after_a_thought_may_lack_log_probabilities():
    chunks = [delta(reasoning="a"), delta(content="b")]
    assert len(read([*chunks, delta("stop")], logprobs=True)[0]) == 2
    with pytest.raises(UnsupportedOption):
        read([*chunks, delta("stop", content="c")], logprobs=True)


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        ({}, (5, None, None)),
        ({"prompt_tokens_details": None, "prompt_cache_hit_tokens": 8, "reasoning_tokens": 3}, (5, 8, 3)),
        ({"total_tokens": 14, "completion_tokens_details": {"reasoning_tokens": 3}}, (5, None, 3)),
        ({"total_tokens": 17, "completion_tokens_details": {"reasoning_tokens": 3}}, (8, None, 3)),
    ],
)
def test_cached_and_reasoning_tokens_are_read_wherever_a_server_puts_them(usage, counts):
    _, details = read([delta("stop") | {"usage": {"prompt_tokens": 9, "completion_tokens": 5} | usage}])
    assert (details.generated_tokens, details.cached_tokens, details.reasoning_tokens) == counts


def test_damaged_streams_give_tokens_or_one_of_our_errors_however_they_are_split():
    outcomes = set(map(fuzz.check, range(1500)))
    assert outcomes >= {"finished", "backend_error", "stream_broken", "context_overflow"}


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
        UncheckedCall(name="f", arguments='{"x": 1}', server_data={"id": "a"}),
        UncheckedCall(name="g", arguments="{}", server_data={"id": "b"}),
    )


def test_half_a_tool_call_is_never_delivered():
    half = call(0, "a", name="f", arguments='{"x')
    assert read([half, delta("length")])[1].tool_calls == ()
    reader = ChunkReader()
    reader.feed(half)
    with pytest.raises(StreamBroken):
        reader.details(done=False, dialect=DIALECTS["generic"])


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
        lambda n: delta(reasoning_details=[{"text": "x" * 999}]),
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
