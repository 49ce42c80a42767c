from collections import Counter
from dataclasses import replace

import pytest

from harness.chaos import hostile
from harness.chaos.judge import Call, Evidence, Expected, Shown, judge
from harness.chaos.run import run_chaos
from harness.chaos.traffic import ROUTES
from tests.compatibility import release
from worker.errors import PoisonJob
from worker.protocol import (
    ReasoningResponse,
    ResetResponse,
    TokenResponse,
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
    Usage,
)
from worker.protocol.state import UNKNOWN_OUTCOME, ReplyState


@pytest.mark.timeout(900)
async def test_short_run_through_every_kind_of_fault_harms_no_reply():
    # CI always has the release, since the tests of a mixed fleet cannot skip there.
    released = release.INSTALLED if release.INSTALLED.is_dir() else None
    report = await run_chaos(replies=300, faults=12, seed=1, release=released)
    assert report.passed, report
    assert (len(report.faults), report.outcomes.total()) == (12, 300)
    assert report.routes.keys() == ROUTES.keys()
    assert report.taken_over.total() > 0
    assert report.resumed > 0
    assert report.decisions.keys() == {"approve", "deny"}
    assert all(min(use.recorded) > 0 for tenant, use in report.use.items() if tenant != hostile.TENANT)
    assert {attack for attack, _ in report.attacks} == hostile.ALLOWED.keys()


def test_an_oversized_schema_that_is_not_refused_fails_the_run():
    endings = Counter([("deep schema", "invalid_request"), ("wide schema", "poison_job")])
    assert hostile.unexpected(endings) == [("wide schema", "poison_job")]


def reply_of(script, reason="eos_token", prompt_tokens=5):
    """A log, with a character for each step.

    A small letter is a token of the answer, and a capital one of reasoning. `!` is a reset, `^` a takeover,
    `(` the end of a pass that calls the tool, `)` its result, `?` an unknown outcome, and `#` a wrong result.
    """
    events, claim = [], 1
    for step in script:
        if step == "^":
            claim += 1
            continue
        if step == "!":
            new = [ResetResponse(request_id="")]
        elif step == "(":
            ending = TokenResponse(request_id="", text="", generated=False, finish_reason="tool_calls")
            call = ToolCall(id="call", name="order", arguments={"item": 1})
            new = [ending, ToolCallResponse(request_id="", call=call)]
        elif step in ")?#":
            content = {")": "done", "?": UNKNOWN_OUTCOME, "#": "wrong"}[step]
            new = [ToolResultResponse(request_id="", call_id="call", content=content)]
        elif step.isupper():
            new = [TokenResponse(request_id="", text=""), ReasoningResponse(request_id="", text=step)]
        else:
            new = [TokenResponse(request_id="", text=step)]
        events += [replace(event, cursor=f"1-{claim}") for event in new]
    final = ReplyState("", events).success(reason)
    return [*events, replace(final, usage=Usage(prompt_tokens, final.usage.completion_tokens))]


def judged(log, expected, **evidence):
    return judge(Evidence(**{"read": log, "stored": log, "saved": log[-1]} | evidence), expected)


PLAIN = Expected(tokens="abc", prompt_tokens=5)
ORDER = Call("order", {"item": 1}, "done")
THINKING = Expected(
    tokens=["", "", "a", "", "b", "c"], prompt_tokens=5, thoughts=[["PQ", "RS"], ["T"]], calls=[ORDER]
)
ONCE = {"order": 1}


@pytest.mark.parametrize(
    ("log", "circumstances", "outcome"),
    [
        (reply_of("abc"), {}, "identical"),
        (reply_of("abbc"), {}, "duplicated"),
        (reply_of("ac"), {}, "differing"),
        (reply_of("abx"), {"met_failover": True}, "differing"),
        (reply_of("a!abc"), {}, "differing"),
        (reply_of("a!abc"), {"met_failover": True}, "reset by a failover"),
        (reply_of("ab", "cancelled"), {}, "differing"),
        (reply_of("ab", "cancelled"), {"cancelled": True}, "cancelled on request"),
        (reply_of("abc", prompt_tokens=4), {}, "differing"),
        ([ReplyState("").failure(PoisonJob())], {}, "lost"),
    ],
)
def test_judge_names_each_kind_of_harm_to_text(log, circumstances, outcome):
    assert judged(log, PLAIN, **circumstances) == outcome


def test_judge_checks_the_reader_the_log_and_what_was_saved():
    log = reply_of("abc")
    assert judged(log, PLAIN, read=[log[0], *log]) == "duplicated"
    assert judged(log, PLAIN, stored=[*log, log[-1]]) == "duplicated"
    assert judged(log, PLAIN, saved=replace(log[-1], text="ab")) == "differing"


@pytest.mark.parametrize(
    ("script", "runs", "outcome"),
    [
        ("PQa()Tbc", 1, "identical"),
        ("P^!RSa()Tbc", 1, "thought again"),
        ("P^Sa()Tbc", 1, "differing"),  # halves of two thoughts
        ("P^RSa()Tbc", 1, "duplicated"),  # a second thought without a reset
        ("PQa^!RSa()Tbc", 1, "differing"),  # a reset that takes text back
        ("PQa()Tbc", 2, "tool ran twice"),
        ("PQa()Tbc", 0, "differing"),  # a result of a call that never ran
        ("PQaTbc", 0, "differing"),
        ("PQa(#Tbc", 1, "differing"),
        ("PQa(^?Tbc", 1, "call of unknown outcome"),
        ("PQa(?Tbc", 1, "differing"),  # unknown, though nothing interrupted it
    ],
)
def test_judge_names_each_kind_of_harm_to_reasoning_and_calls(script, runs, outcome):
    assert judged(reply_of(script), THINKING, runs={"order": runs}) == outcome


def test_judge_never_excuses_a_call_that_ran_without_approval():
    log, runs = reply_of("PQa()Tbc"), ONCE | {"refund": 1}
    assert judged(log, THINKING, runs=runs, met_failover=True) == "ran unapproved"
    assert judged(log, THINKING, runs=runs, approved=True) == "identical"
    assert judged(log, THINKING, runs=ONCE | {"refund": 2}, approved=True) == "tool ran twice"


@pytest.mark.parametrize("change", [{"reasoning": "RST"}, {"steps": ()}, {"usage": Usage(5, 5)}])
def test_judge_checks_the_final_against_its_events(change):
    *events, final = reply_of("PQa()Tbc")
    assert judged([*events, replace(final, **change)], THINKING, runs=ONCE) in ("differing", "duplicated")


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({}, "thought again"),
        ({"calls": None, "reasoning": "P\n\nRST"}, "thought again"),
        ({"calls": None, "reasoning": "PT"}, "differing"),
        ({"error": "reply_diverged"}, "lost"),
        ({"reasoning": "PRST"}, "differing"),
        ({"text": "aabc"}, "duplicated"),
        ({"calls": []}, "differing"),
        ({"usage": (5, 7)}, "differing"),
    ],
)
def test_judge_checks_what_a_gateway_showed(change, outcome):
    shown = Shown(**{"text": "abc", "reasoning": "RST", "calls": [ORDER], "usage": (5, 6)} | change)
    assert judged(reply_of("P^!RSa()Tbc"), THINKING, read=shown, runs=ONCE) == outcome
