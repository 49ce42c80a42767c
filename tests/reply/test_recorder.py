"""Tokens in, events out, with no backend and no event loop."""

from functools import partial

import pytest

from worker.interface import (
    Capabilities,
    GenerateStreamParameters,
    GenerateStreamRequest,
    GenerateStreamResponse,
    StreamDetails,
    Token,
)
from worker.protocol import ReasoningResponse, TokenResponse
from worker.reply.open_pass import OpenPass
from worker.reply.output import OutputParser
from worker.reply.recorder import PassPlan, PassRecorder

THOUGHT = TokenResponse(request_id="r", text="", raw_text="Hm", reasoning=True)


def recorder(*logged, budget=8, stop=(), **capabilities):
    open_pass = OpenPass()
    for event in logged:
        open_pass.apply(TokenResponse(request_id="r", text=event) if isinstance(event, str) else event)
    plan = PassPlan(
        reply_id="r",
        request=GenerateStreamRequest(
            inputs="Hi", parameters=GenerateStreamParameters(max_new_tokens=budget)
        ),
        capabilities=Capabilities(input="text", **capabilities),
        new_parser=partial(OutputParser, stop, None, by_sentence=False),
        accept_calls=tuple,
        prompt_is_counted=False,
    )
    return PassRecorder(plan, open_pass, may_continue=True)


def feed(recorder, *texts):
    events = [
        event for text in texts for event in recorder.feed(GenerateStreamResponse(token=Token(text=text)))
    ]
    return [getattr(event, "text", event.type) for event in events]


def test_text_that_could_begin_a_stop_is_logged_raw_and_not_shown():
    [event] = recorder(stop=["END"]).feed(GenerateStreamResponse(token=Token(text="a E")))
    assert (event.text, event.raw_text) == ("a ", "a E")


def test_a_backend_that_continues_from_text_writes_half_a_character_again():
    continuing = recorder("a", "", continues_from="text")
    assert (continuing.request.generated_text, len(continuing.request.generated)) == ("a", 1)
    assert feed(continuing, "", "🙂") == ["🙂"]


@pytest.mark.parametrize(("again", "events"), [(["a", "bc"], ["c"]), (["a", "x"], ["reset", "a", "x"])])
def test_a_replay_is_silent_while_it_matches(again, events):
    assert feed(recorder("a", "b"), *again) == events


def test_reasoning_that_a_dead_worker_left_unsent_comes_first_and_once():
    sent = ReasoningResponse(request_id="r", text="Hm")
    assert (recorder(THOUGHT).start(), recorder(THOUGHT, sent).start()) == ([sent], [])


def test_a_log_that_has_used_the_budget_ends_without_a_backend():
    full = recorder("a", "b", budget=2)
    assert ([event.finish_reason for event in full.start()], full.ended) == (["length"], True)


def test_the_ending_counts_tokens_that_the_server_sent_together():
    details = StreamDetails(generated_tokens=3, prompt_tokens=11, finish_reason="eos_token")
    [ending] = recorder("a", continues_from="text").feed(
        GenerateStreamResponse(token=Token(text="bcd"), details=details)
    )
    assert (ending.unseen_tokens, ending.prompt_tokens, ending.finish_reason) == (2, 11, "eos_token")
