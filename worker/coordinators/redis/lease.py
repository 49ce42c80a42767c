"""A worker's hold on one job. No I/O."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Literal

from worker.coordinators.base import Interruption
from worker.coordinators.redis.turn import Turn
from worker.protocol import ErrorResponse, Event, Final, TokenResponse, encode_event, requirements
from worker.queue import routing
from worker.queue.log import Entry
from worker.queue.records import Afterwards, Append, Claim, JobChanges, pack_entry

ENTRY_OVERHEAD_BYTES = 32
MAX_UNCHARGED_BYTES = 2**16
"""How much a log may grow before its tenant is charged for that, so that most writes charge nothing."""


class Lease:
    """A claimed job and its whole log, which is kept so that whatever Redis loses can be sent again.

    An `open` lease takes events. A final event makes it `finishing`, and a handover `releasing`: the write
    of its last entry then also lets the job go. It is `closed` once Redis has answered that, or has given the
    job to another worker.
    """

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.state: Literal["open", "finishing", "releasing", "closed"] = "open"
        self.is_offered = False
        """While it is open: its next write hands the job over if a peer has room."""
        self.turn = Turn(claim) if claim.conversation else None
        self._is_refused = False
        self._size = self._charged = 0
        self._expires_at = claim.time_left_ms and monotonic() + claim.time_left_ms / 1000
        self.length = self.stored = 0
        self._committed = 0
        """Entries up to this one count as stored only once a replica has them."""
        self._needs, self._needs_changed_at = claim.needs, 0
        self._entries: list[bytes] = []  # An object for each would bring long garbage collections.
        self._first_author = f"{claim.attempt}<"
        """For this attempt's first entry, and empty after it."""
        self._interruption = Interruption.LOST
        self._interrupted = asyncio.Event()
        self._progress = asyncio.Event()

    def resume_after(self, entries: Sequence[Entry]) -> None:
        """Take the next entries that earlier workers logged."""
        for _, author, kind, payload in entries:
            self._entries.append(pack_entry(author, kind, payload))
            self._size += len(payload) + ENTRY_OVERHEAD_BYTES
        self.length = self.stored = self.length + len(entries)
        if entries:
            self._first_author = f"{self.claim.attempt}<{entries[-1].attempt}"

    def add(self, event: Event, *, commit: bool = False) -> None:
        payload = encode_event(event)
        self._size += len(payload) + ENTRY_OVERHEAD_BYTES
        self.length += 1
        if self._first_author or type(event) is not TokenResponse:
            payload = pack_entry(self._first_author or self.claim.attempt, event.type, payload)
            self._first_author = ""
        self._entries.append(payload)
        if required := requirements.of_event(event):
            self._needs, self._needs_changed_at = routing.encode(required, self._needs), self.length
        if commit:
            self._committed = self.length
        if isinstance(event, Final):
            self.state = "finishing"
            self._is_refused = isinstance(event, ErrorResponse) and not event.retryable
            if self.turn is not None:
                self.turn.end(event.text)

    def next_append(self, max_entries: int) -> Append:
        """The next write: the entries that Redis lacks, up to a limit."""
        stored, end = self.stored, self.stored + max_entries
        changes: JobChanges = {}
        if end >= self.length and self.state != "closed" and (self.state != "open" or self.is_offered):
            afterwards: Afterwards = "offering" if self.state == "open" else self.state
            changes = {"afterwards": afterwards, "is_refused": self._is_refused}
        if changes or self._size - self._charged > MAX_UNCHARGED_BYTES:
            changes["size"] = self._charged = self._size
        if self._needs_changed_at > stored:
            changes["needs"] = self._needs
        if self.turn and (homes := self.turn.new_homes()):
            changes["homes"] = homes
        return Append(self.claim.reply_id, self.claim.attempt, stored, self._entries[stored:end], changes)

    @property
    def awaits_replica(self) -> bool:
        return self.state == "finishing" or self._committed > self.stored

    def note_stored(self, length: int, *, was_offered: bool = False) -> None:
        """Take the log's length in Redis, which is less than before after a failover."""
        self.stored = length
        self.is_offered = self.is_offered and not was_offered
        self._progress.set()

    def release(self) -> None:
        if self.state == "open":
            self.state = "releasing"
        self._interrupted.set()

    def close(self, why: Interruption) -> None:
        self.state, self._interruption = "closed", why
        self._interrupted.set()
        self._progress.set()

    async def interrupted(self) -> Interruption:
        """Wait until the job is no longer this worker's to run, or its deadline passes."""
        try:
            async with asyncio.timeout(self._expires_at and self._expires_at - monotonic()):
                await self._interrupted.wait()
        except TimeoutError:
            return Interruption.EXPIRED
        return self._interruption

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on what is stored, or for the lease to close."""
        while not (self.state == "closed" or condition()):
            self._progress.clear()
            await self._progress.wait()
