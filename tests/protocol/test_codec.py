from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from tests.support.replies import request
from worker.errors import InvalidRequest
from worker.interface import GenerateStreamParameters, GenerateStreamResponse, StreamDetails, Token
from worker.protocol import ScoredToken, TokenResponse, UncheckedCall, WorkRequest, decode_event, encode_event


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"max_new_tokens": -1}, "parameters.sampling_parameters.max_new_tokens"),
        ({"temperature": float("nan")}, "parameters.sampling_parameters.temperature"),
        ({"top_p": 2}, "parameters.sampling_parameters.top_p"),
        ({"seed": 2**64}, "parameters.seed"),
        ({"stop": [""]}, "parameters.stop.0"),
        ({"grammar": {"type": "json", "value": "{}"}}, "parameters.grammar"),
        ({"tool_choice": "always"}, "parameters.tool_choice"),
        ({"temprature": 1}, "parameters.temprature"),
        ({"input": []}, "input"),
        ({"input": [{"role": "robot", "content": "private"}]}, "input.0.role"),
        ({"input": [{"role": "user", "content": "private \ud800"}]}, "input.0.content"),
    ],
)
def test_a_bad_job_names_its_field_and_quotes_no_text(options, field):
    with pytest.raises(ValidationError) as error:
        request(**options)
    message = str(InvalidRequest.from_validation(error.value))
    assert (message.split(":")[0], "private" in message) == (field, False)


def test_a_job_survives_storage():
    job = request(seed=2**64 - 1, logit_bias={7: -100}, tool_choice={"name": "a"}, extra={"list": []})
    assert WorkRequest.model_validate_json(job.model_dump_json(exclude_defaults=True)) == job


def test_an_event_of_a_later_release_is_passed_over():
    assert decode_event("hologram", b"{}", "r") is None
    assert decode_event("token", b'{"text": "a", "colour": 1}', "r").text == "a"


def test_a_token_is_read_back_whole_or_without_its_top_tokens():
    call, top = UncheckedCall(name="f", arguments="{}"), ScoredToken(text="b", log_prob=-1.5)
    token = TokenResponse(
        request_id="r", text="a", finish_reason="tool_calls", calls=(call,), top_tokens=(top,)
    )
    assert decode_event("token", encode_event(token), "r") == token
    assert decode_event("token", encode_event(token), "r", top_tokens=False) == replace(token, top_tokens=())


TRICKY_TEXTS = st.sampled_from(["", "é", ',"top_tokens":[', '],"', "],", "{", "}]}", "\\"])
TOP_TOKENS = st.lists(st.builds(ScoredToken, text=TRICKY_TEXTS), max_size=2).map(tuple)
TOKENS = st.builds(
    TokenResponse,
    request_id=st.just("r"),
    text=TRICKY_TEXTS,
    log_prob=st.none() | st.floats(max_value=0, allow_infinity=False),
    token_id=st.integers(-1, 3),
    top_tokens=TOP_TOKENS,
    raw_text=st.none() | TRICKY_TEXTS,
    server_data=st.sampled_from([None, None, {"a": 1, "top_tokens": [{}]}]),
)


@given(TOKENS)
def test_no_text_misleads_the_shortcuts_for_tokens(token):
    stored = encode_event(token)
    assert stored == TypeAdapter(TokenResponse).dump_json(
        token, exclude={"request_id"}, exclude_defaults=True
    )
    assert decode_event("token", stored, "r", top_tokens=False) == replace(token, top_tokens=())


def test_an_infinite_log_probability_is_stored_as_none():
    assert encode_event(TokenResponse(request_id="r", text="", log_prob=float("-inf"))).endswith(b"null}")


def test_work_parameters_become_stream_parameters():
    work = request(top_k=5, seed=3, stop=["x"], max_new_tokens=9).parameters
    assert GenerateStreamParameters.from_work_parameters(work) == GenerateStreamParameters(
        top_k=5, seed=3, stop=["x"], max_new_tokens=9
    )


def test_a_token_becomes_an_event_and_only_details_end_a_stream():
    token = Token(text="ab", logprob=-1.0, id=4)
    event = token.to_token_response("r")
    assert (len(token), event.request_id, event.text, event.log_prob, event.token_id) == (
        2,
        "r",
        "ab",
        -1.0,
        4,
    )
    assert not GenerateStreamResponse(token=token).is_end
    assert GenerateStreamResponse(details=StreamDetails(generated_tokens=1, finish_reason="length")).is_end
    assert GenerateStreamResponse(error="no").is_error
