"""A worker's hold on one job. No I/O."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic

from worker.coordinators.base import Interruption
from worker.protocol import Event, Final, encode_event, requirements
from worker.queue import routing
from worker.queue.log import Entry
from worker.queue.store import Append, Claim, LeaseState


class Lease:
    """A claimed job and its whole log, which is kept so that whatever Redis loses can be sent again.

    An `open` lease takes events. A final event makes it `finishing`, and a handover `releasing`: the write
    of its last entry then also lets the job go. It is `closed` once Redis has answered that, or has given the
    job to another worker.
    """

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.state: LeaseState = "open"
        self._expires_at = claim.time_left_ms and monotonic() + claim.time_left_ms / 1000
        self.length = self.stored = 0
        self._committed = 0
        """Entries up to this one count as stored only once a replica has them."""
        self._needs, self._needs_changed_at = claim.needs, 0
        # Author, kind and payload in turn. An object for each entry would bring long garbage collections.
        self._fields: list[str | bytes] = []
        self._next_author = f"{claim.attempt}<"
        self._interruption = Interruption.LOST
        self._interrupted = asyncio.Event()
        self._progress = asyncio.Event()

    def resume_after(self, log: Sequence[Entry]) -> None:
        """Start from what earlier workers logged."""
        self._fields = [field for entry in log for field in entry[1:]]
        self.length = self.stored = len(log)
        self._next_author += log[-1].attempt if log else ""

    def add(self, event: Event, *, commit: bool = False) -> None:
        self._fields += (self._next_author, event.type, encode_event(event))
        self.length += 1
        self._next_author = self.claim.attempt
        if required := requirements.of_event(event):
            self._needs, self._needs_changed_at = routing.encode(required, self._needs), self.length
        if commit:
            self._committed = self.length
        if isinstance(event, Final):
            self.state = "finishing"

    def next_append(self, max_entries: int) -> Append:
        """The next write: the entries that Redis lacks, up to a limit."""
        end = self.stored + max_entries
        afterwards = self.state if end >= self.length else "open"
        needs = self._needs if self._needs_changed_at > self.stored else ""
        fields = self._fields[3 * self.stored : 3 * end]
        return Append(self.claim.reply_id, self.claim.attempt, afterwards, needs, self.stored, fields)

    @property
    def awaits_replica(self) -> bool:
        return self.state == "finishing" or self._committed > self.stored

    def note_stored(self, length: int) -> None:
        """Take the log's length in Redis, which is less than before after a failover."""
        self.stored = length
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
