"""A reply's log as data: entries, cursors, and telling when a failover rewrote it. No I/O."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from worker.errors import DeadlineExceeded, InvalidRequest, PoisonJob, ReplyDamaged
from worker.protocol import AttemptStarted, ErrorResponse, Event, Final, decode_event
from worker.protocol.state import ReplyState
from worker.queue.layout import worker_of

VERDICT = "verdict"
_CURSOR = re.compile(r"([0-9]{1,12})-([0-9a-f]{0,32})")


class Entry(NamedTuple):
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


class LogState(NamedTuple):
    status: Literal["waiting", "running", "ended", "gone"]
    length: int
    last_attempt: str
    ahead: int

    @classmethod
    def from_script(cls, result: Any) -> Self:
        status, length, last_attempt, ahead = result
        return cls(status.decode(), length, last_attempt.decode(), ahead)

    @property
    def position(self) -> int | None:
        return self.ahead if self.status == "waiting" else None


class Cursor(NamedTuple):
    """A place in a log. An attempt never writes two different entries under one number, so a
    cursor stands for everything before it, even where a failover has dropped entries."""

    number: int = 0
    attempt: str = ""

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if not text:
            return cls()
        if (match := _CURSOR.fullmatch(text)) is None:
            raise InvalidRequest("that is not an event's cursor", field="after")
        return cls(int(match[1]), match[2] if int(match[1]) else "")

    def __str__(self) -> str:
        return f"{self.number}-{self.attempt}"

    def leads_to(self, entry: Entry) -> bool:
        """False if the log no longer holds what was read up to here."""
        if entry.number != self.number + 1 or (self.number == 0 and entry.follows):
            raise ReplyDamaged
        return entry.follows == self.attempt

    def is_end_of(self, state: LogState) -> bool:
        return self == (state.length, state.last_attempt)


def event_of(entry: Entry, reply_id: str) -> Event | None:
    """`None` for a verdict, and for kinds that only a later release knows."""
    try:
        event = decode_event(entry.kind, entry.payload, reply_id)
    except (ValueError, TypeError) as error:
        raise ReplyDamaged from error
    if event is not None:
        event.cursor, event.worker = str(entry.cursor), worker_of(entry.attempt)
    return event


def events_of(log: Sequence[Entry], reply_id: str) -> list[Event]:
    """The events of a whole log. Raises `ReplyDamaged` if part of it is missing or unreadable."""
    if log and log[-1].number != len(log):
        raise ReplyDamaged
    return [event for entry in log if (event := event_of(entry, reply_id)) is not None]


def shown_events(log: Sequence[Entry], reply_id: str) -> list[Event]:
    """What a reader of the whole log would get."""
    events: list[Event] = [
        event for event in events_of(log, reply_id) if not isinstance(event, AttemptStarted)
    ]
    return [*events, final_of(log, reply_id)] if log and log[-1].kind == VERDICT else events


def final_of(log: Sequence[Entry], reply_id: str) -> Final:
    """The final event of a whole log that has ended."""
    last = log[-1]
    final: Event | None
    if last.kind != VERDICT:
        if isinstance(final := event_of(last, reply_id), Final):
            return final
        raise ReplyDamaged
    try:
        state = ReplyState(reply_id, events_of(log, reply_id))
    except ReplyDamaged:
        state = ReplyState(reply_id)
    if last.payload == b"cancelled":
        final = state.success("cancelled")
    else:
        errors = {b"expired": DeadlineExceeded(), b"poison": PoisonJob()}
        final = state.failure(errors.get(last.payload, ReplyDamaged()))
    final.cursor = str(last.cursor)
    return final
