import json

import pytest

from worker.coordinators.oasst import frames
from worker.protocol import (
    AttemptStarted,
    ErrorResponse,
    GeneratedTextResponse,
    ReasoningResponse,
    ResetResponse,
    RewrittenPromptResponse,
    TokenResponse,
)


def frame(kind, **fields):
    encoded = frames.from_event(kind(request_id="ours", **fields), "theirs", {})
    return encoded and json.loads(encoded)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (AttemptStarted, {"fingerprint": ""}),
        (ReasoningResponse, {"text": "Hmm"}),
        (ResetResponse, {}),
        (TokenResponse, {"text": ""}),
        (RewrittenPromptResponse, {"hook": "other", "input": "", "details": {"level": 1}}),
        (RewrittenPromptResponse, {"hook": "safety", "input": "", "details": {"level": 10}}),
    ],
)
def test_some_events_have_no_frame(kind, fields):
    assert frame(kind, **fields) is None


@pytest.mark.parametrize("log_prob", [None, float("-inf"), float("nan")])
def test_a_token_always_has_an_id_and_is_strict_json(log_prob):
    expected = {"response_type": "token", "request_id": "theirs", "text": "a", "token_id": -1}
    assert frame(TokenResponse, text="a", log_prob=log_prob) == expected


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("length", "length"),
        ("eos_token", "eos_token"),
        ("stop_sequence", "stop_sequence"),
        ("tool_calls", "eos_token"),
        ("cancelled", "stop_sequence"),
    ],
)
def test_finish_reasons_are_the_three_that_the_server_knows(ours, theirs):
    assert frame(GeneratedTextResponse, finish_reason=ours)["finish_reason"] == theirs


def test_text_that_the_server_cannot_store_is_replaced_everywhere():
    bad = "a\0\ud800🙂"
    details = {"prompt": bad, "label": bad, "rots": bad, "level": 1}
    safe = frame(RewrittenPromptResponse, hook="safety", input="", details=details)
    assert {
        frame(TokenResponse, text=bad)["text"],
        frame(GeneratedTextResponse, text=bad, finish_reason="length")["text"],
        frame(ErrorResponse, error=bad, code="")["error"],
        *(safe[name] for name in ("safe_prompt", "safety_label", "safety_rots")),
    } == {"a\ufffd\ufffd🙂"}
