from dataclasses import replace

import pytest

from harness.chaos.run import run_chaos
from harness.chaos.traffic import Chat, judge
from worker.errors import PoisonJob
from worker.protocol import ResetResponse, TokenResponse
from worker.protocol.state import ReplyState


@pytest.mark.timeout(900)
async def test_short_run_through_every_kind_of_fault_harms_no_reply():
    report = await run_chaos(replies=300, faults=12, seed=1)
    assert report.passed, report
    assert (len(report.faults), report.outcomes.total()) == (12, 300)
    assert report.taken_over > 0


def reply_of(texts, reason="eos_token"):
    """`!` stands for a reset."""
    events = [
        ResetResponse(request_id="") if text == "!" else TokenResponse(request_id="", text=text)
        for text in texts
    ]
    return [*events, ReplyState("", events).success(reason)]


@pytest.mark.parametrize(
    ("events", "circumstances", "outcome"),
    [
        (reply_of("abc"), {}, "identical"),
        (reply_of("abbc"), {}, "duplicated"),
        (reply_of("ac"), {}, "differing"),
        (reply_of("abX"), {"met_failover": True}, "differing"),
        (reply_of("a!abc"), {}, "differing"),
        (reply_of("a!abc"), {"met_failover": True}, "reset by a failover"),
        (reply_of("ab", "cancelled"), {}, "differing"),
        (reply_of("ab", "cancelled"), {"cancelled": True}, "cancelled on request"),
        ([ReplyState("").failure(PoisonJob())], {}, "lost"),
    ],
)
def test_judge_names_each_kind_of_harm(events, circumstances, outcome):
    stored = events[2:] if any(event.type == "reset" for event in events) else events
    assert judge(Chat("", events=events, **circumstances), list("abc"), stored, events[-1]) == outcome


def test_judge_checks_the_log_and_what_was_saved_too():
    chat = Chat("", events=(events := reply_of("abc")))
    assert judge(chat, list("abc"), [*events, events[-1]], events[-1]) == "duplicated"
    assert judge(chat, list("abc"), events, replace(events[-1], text="ab")) == "differing"
