import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.coordinators.redis.lease import Lease
from worker.errors import InvalidRequest, ReplyDamaged
from worker.protocol import AttemptStarted, ResetResponse, TokenResponse
from worker.protocol.state import ReplyState
from worker.queue.history import Page
from worker.queue.layout import VERDICT
from worker.queue.log import Cursor, Entry, events_of, verdict_final
from worker.queue.records import Claim


def extended(log, attempt, events):
    lease = Lease(Claim("r", f"{attempt:020x}"))
    lease.resume_after(log)
    for event in events:
        lease.add(event)
    lease.note_stored(0)
    append = lease.next_append(lease.length)
    return [unpacked(number, packed, append.attempt) for number, packed in enumerate(append.entries, 1)]


def unpacked(number, packed, attempt):
    if not packed.startswith(b" "):
        return Entry(number, attempt, "token", packed)
    _, author, kind, payload = packed.split(b" ", 3)
    return Entry(number, author.decode(), kind.decode(), payload)


def tokens(texts):
    return [TokenResponse(request_id="r", text=text) for text in texts]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=6))
def test_cursor_leads_on_exactly_when_all_that_was_read_is_still_in_the_log(attempts):
    versions = [[]]
    for attempt, (lost, written) in enumerate(attempts):
        kept = versions[-1][: max(len(versions[-1]) - lost, 0)]
        versions.append(extended(kept, attempt, tokens("x" * written)))
    for earlier in versions:
        for log in versions:
            for read in range(1, min(len(earlier), len(log) - 1) + 1):
                cursor = Cursor.parse(str(earlier[read - 1].cursor))
                assert cursor.leads_to(log[read]) == (earlier[:read] == log[:read])


@pytest.mark.parametrize("text", ["7", "-1-ab", "1-XY", "1-ab\n", "9" * 40 + "-ab", "\u0661-ab"])
def test_text_that_is_no_cursor_is_refused(text):
    with pytest.raises(InvalidRequest, match="after"):
        Cursor.parse(text)


def test_missing_entry_is_damage():
    log = extended([], 1, tokens("abc"))
    with pytest.raises(ReplyDamaged):
        Page("r", range(1, 4), [log[0], log[2]]).events()
    with pytest.raises(ReplyDamaged):
        log[0].cursor.leads_to(log[2])


def test_kind_from_a_later_release_is_passed_over():
    log = [*extended([], 1, tokens("a")), Entry(2, "", "hologram", b"{}")]
    assert events_of(log, "r") == tokens("a")


@pytest.mark.parametrize(
    ("verdict", "code"),
    [("cancelled", None), ("expired", "deadline_exceeded"), ("poison", "poison_job"), ("lost", "reply_lost")],
)
def test_verdict_becomes_a_final_with_the_text_since_the_last_reset(verdict, code):
    events = [AttemptStarted(request_id="r", fingerprint=""), *tokens("a"), ResetResponse(request_id="r")]
    log = [*extended([], 1, [*events, *tokens("bc")]), Entry(6, "1<1", VERDICT, verdict.encode())]
    final = verdict_final(log[-1], ReplyState("r", events_of(log, "r")))
    assert (final.text, final.usage.completion_tokens, getattr(final, "code", None)) == ("bc", 2, code)
    assert final.cursor == "6-1"
