"""A reply's log as data: entries, cursors, and telling when a failover rewrote it. No I/O."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from worker.errors import (
    BackendUnavailable,
    ChatWorkerError,
    DeadlineExceeded,
    InvalidRequest,
    MaxWaitExceeded,
    PoisonJob,
    ReplyDamaged,
)
from worker.protocol import ErrorResponse, Event, Final, decode_event
from worker.protocol.state import ReplyState
from worker.queue.layout import worker_of

_VERDICT_ERRORS: dict[bytes, Callable[[], ChatWorkerError]] = {
    b"expired": DeadlineExceeded,
    b"late": MaxWaitExceeded,
    b"poison": PoisonJob,
    b"unavailable": partial(BackendUnavailable, "Every server of this model is down."),
}
_CURSOR = re.compile(r"([0-9]{1,12})-([0-9a-f]{0,32})")


class Entry(NamedTuple):
    """One stored event, not yet decoded. Entries are numbered from 1."""

    number: int
    author: str
    """The attempt that wrote it. An attempt's first entry adds `<` and its predecessor's attempt."""
    kind: str
    payload: bytes

    @classmethod
    def from_stream(cls, item: Any) -> Self:
        entry_id, fields = item
        number = int(entry_id.partition(b"-")[0])
        try:
            _, author, kind, payload = fields
            return cls(number, author.decode(), kind.decode(), payload)
        except ValueError:  # not ours: let it fail this reply alone, when it is decoded
            return cls(number, "", ErrorResponse.type, b"")

    @property
    def attempt(self) -> str:
        return self.author.partition("<")[0]

    @property
    def follows(self) -> str:
        """The attempt that wrote the entry before this one."""
        return self.author.rpartition("<")[2]

    @property
    def cursor(self) -> "Cursor":
        return Cursor(self.number, self.attempt)


class Cursor(NamedTuple):
    """A place in a log. An attempt never writes two different entries under one number, so a
    cursor stands for everything before it, even where a failover has dropped entries."""

    number: int = 0
    attempt: str = ""

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if not text:
            return cls()
        match = _CURSOR.fullmatch(text)
        if match is None:
            raise InvalidRequest("that is not an event's cursor", field="after")
        return cls(int(match[1]), match[2] if int(match[1]) else "")

    def __str__(self) -> str:
        return f"{self.number}-{self.attempt}"

    def leads_to(self, entry: Entry) -> bool:
        """Whether the entry goes on from here. False if the log no longer holds what was read so far."""
        if entry.number != self.number + 1 or (self.number == 0 and entry.follows):
            raise ReplyDamaged
        return entry.author == self.attempt or entry.follows == self.attempt


def event_of(entry: Entry, reply_id: str, *, top_tokens: bool = True) -> Event | None:
    """An entry's event. `None` for a verdict, and for kinds that only a later release knows."""
    try:
        event = decode_event(entry.kind, entry.payload, reply_id, top_tokens=top_tokens)
    except (ValueError, TypeError) as error:
        raise ReplyDamaged from error
    if event is not None:
        attempt = entry.attempt
        event.cursor, event.worker = f"{entry.number}-{attempt}", worker_of(attempt)
    return event


def events_of(entries: Sequence[Entry], reply_id: str, *, top_tokens: bool = True) -> list[Event]:
    """The events of a run of entries. Raises `ReplyDamaged` if one is unreadable."""
    events = [event_of(entry, reply_id, top_tokens=top_tokens) for entry in entries]
    return [event for event in events if event is not None]


def stored_final(last: Entry, reply_id: str) -> Final:
    """The final event that a worker wrote as a log's last entry. Raises `ReplyDamaged`."""
    event = event_of(last, reply_id)
    if not isinstance(event, Final):
        raise ReplyDamaged
    return event


def verdict_final(verdict: Entry, state: ReplyState) -> Final:
    """The final event of a reply that the queue has ended, from what its log adds up to."""
    error = _VERDICT_ERRORS.get(verdict.payload, ReplyDamaged)
    final = state.success("cancelled") if verdict.payload == b"cancelled" else state.failure(error())
    final.cursor = str(verdict.cursor)
    return final
