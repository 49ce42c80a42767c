"""What the store takes and returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict

from pydantic_core import from_json

from worker.protocol.decisions import Decision
from worker.queue import routing
from worker.queue.layout import JobState
from worker.queue.log import Entry

Verdict = Literal["cancelled", "expired", "late", "poison", "lost", "unavailable"]
Afterwards = Literal["offering", "finishing", "releasing"]
"""How an append lets its job go. `offering` does so only if a peer has room for it."""


class ReplyStatus(NamedTuple):
    """How a reply stands, and whose it is."""

    state: JobState
    ahead: int | None
    """How many jobs are ahead of it, while it waits."""
    length: int
    last_attempt: str
    model: str
    tenant: str
    submitted_ms: str

    @property
    def end(self) -> tuple[int, str]:
        """The cursor of the log's last entry."""
        return self.length, self.last_attempt


class StoredRequest(NamedTuple):
    """What a worker needs of a reply before it reads the log."""

    request: bytes | None
    """`None` once the reply has expired or was deleted."""
    copy: int | None
    """Its place among the copies of that request, if there are any."""
    birth: str
    """When it was submitted, if that was under an idempotency key."""
    length: int
    secrets: bytes | None = None
    pause_for: Sequence[str] = ()
    """Empty also if the first release submitted it, whose clients would never see a request."""
    decisions: bytes | None = None
    """For `parse_decisions`."""


def parse_decisions(stored: bytes | None) -> dict[int, Decision]:
    """A reply's decisions by their requests' numbers, from the form in which pauses.lua keeps them."""
    texts = from_json(stored) if stored else {}
    return {int(number): Decision.model_validate_json(text) for number, text in texts.items()}


class StoredEnding(NamedTuple):
    """A reply that has ended."""

    last: Entry
    model: str


class Claim(NamedTuple):
    """A job that a worker has just been given."""

    reply_id: str
    attempt: str
    needs: str = routing.NOTHING
    deaths: int = 0
    strikes: int = 0
    waited_ms: int = 0
    """In the queue, since the submit or the last handover."""
    time_left_ms: int | None = None
    conversation: str = ""
    """The key of this turn, if it is one of a conversation."""
    home: str = ""
    """The worker that served the turn before, and then its model server if it has several."""
    is_caught_up: int = 0
    """1 if no other job waited, so that the worker is listed as idle and will be called for the next."""


class JobChanges(TypedDict, total=False):
    """What an append changes besides the log. Most change nothing."""

    afterwards: Afterwards
    needs: str
    """All that the job requires from now on."""
    size: int
    """The bytes of the whole log, to charge to its tenant."""
    is_refused: bool
    """The reply ends in an error that no retry would change, so its input is of no more use."""
    homes: dict[str, str]
    """Where the job runs, under keys by which its conversation's next turn may look for that."""


@dataclass(slots=True)
class Append:
    """The entries that follow the first `before` of a log."""

    reply_id: str
    attempt: str
    before: int
    entries: list[bytes]
    """Each is from `pack_entry`, or is the bare payload of a token by `attempt`, as nearly all are."""
    changes: JobChanges


def pack_entry(author: str, kind: str, payload: bytes) -> bytes:
    """An entry as one argument of append.lua."""
    return f" {author} {kind} ".encode() + payload


class Heartbeat(NamedTuple):
    """What a worker learns when it renews its lease."""

    jobs_wait: bool
    handed_over: int
    """How many of the waiting jobs another worker has begun."""
    peer_is_ready: bool
    """Only a paused or draining worker is told."""
    held: dict[str, str]
    """The reply of each attempt that Redis has this worker down for."""
    expected: list[str]
    """The replies that this worker is likely to get soon, since theirs seems gone."""
