"""Carries the new entries of all of a worker's replies to Redis in one round trip."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NoReturn

from worker.coordinators.base import Interruption
from worker.errors import QueueUnavailable
from worker.protocol import Event, Final, encode_event
from worker.queue import scripts
from worker.queue.connection.servers import Servers, retry_delays
from worker.queue.layout import Queue, milliseconds
from worker.queue.log import Entry

GATHER_TIME = 0.02
"""The least time between the starts of two writes, unless one is urgent. It is about one frame of a
screen. At half of it, a local engine that shares its cores with Redis and the reader is a tenth slower."""
ENTRIES_PER_WRITE = 4096
_FENCED, _CLOSED = -1, -2


class Lease:
    """A worker's hold on one job. It keeps the whole log, to resend whatever Redis loses."""

    def __init__(self, reply_id: str, attempt: str, deaths: int = 0, waited: float = 0.0) -> None:
        self.reply_id = reply_id
        self.attempt = attempt
        self.deaths = deaths
        self.waited = waited
        """Seconds in the queue, since the submit or the last handover."""
        self.length = 0
        # Author, kind and payload in turn. An object for each entry would bring long garbage collections.
        self._fields: list[str | bytes] = []
        self._next_author = f"{attempt}<"
        self.stored = 0
        self.committed = 0
        """Entries up to this one count as stored only once a replica has them."""
        self.afterwards: Literal["keep", "finish", "release"] = "keep"
        self.closed = False
        self.interruption: Interruption | None = None
        self.interrupted = asyncio.Event()
        self.progress = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self.afterwards == "keep" and not self.closed

    def resume_after(self, log: Sequence[Entry]) -> None:
        self._fields = [field for entry in log for field in entry[1:]]
        self.length = self.stored = len(log)
        self._next_author = f"{self.attempt}<{log[-1].attempt if log else ''}"

    def add(self, event: Event) -> None:
        self._fields += (self._next_author, event.type, encode_event(event))
        self.length += 1
        self._next_author = self.attempt
        if isinstance(event, Final):
            self.afterwards = "finish"

    def fields_of(self, start: int, count: int) -> list[str | bytes]:
        """Three for each of so many entries."""
        return self._fields[3 * start : 3 * (start + count)]

    def interrupt(self, why: Interruption) -> None:
        self.interruption = self.interruption or why
        self.interrupted.set()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for the condition, or for the lease to close."""
        while not (self.closed or condition()):
            self.progress.clear()
            await self.progress.wait()


class LogWriter:
    def __init__(
        self,
        servers: Servers,
        queue: Queue,
        *,
        retention: float,
        on_closed: Callable[[Lease, Interruption | None], None],
    ) -> None:
        self.tokens = 0
        """How many this worker has generated."""
        self._servers = servers
        self._queue = queue
        self._retention = milliseconds(retention)
        self._on_closed = on_closed
        self._pending: dict[Lease, None] = {}  # a set in order of arrival
        self._any_pending = asyncio.Event()
        self._urgent = asyncio.Event()

    def schedule(self, lease: Lease, *, urgent: bool = False) -> None:
        self._pending[lease] = None
        self._any_pending.set()
        if urgent:
            self._urgent.set()

    def release(self, lease: Lease) -> None:
        """Store what the lease still has, and hand its job over in the same step."""
        if lease.is_open:
            lease.afterwards = "release"
            self.schedule(lease, urgent=True)

    async def run(self) -> NoReturn:
        loop, delays = asyncio.get_running_loop(), retry_delays()
        while True:
            await self._any_pending.wait()
            self._any_pending.clear()
            self._urgent.clear()
            leases, self._pending = [lease for lease in self._pending if not lease.closed], {}
            next_write = loop.time() + GATHER_TIME
            try:
                await self._write(leases)
                delays = retry_delays()
            except QueueUnavailable:
                for lease in leases:
                    self.schedule(lease, urgent=True)
                await asyncio.sleep(next(delays))
            if loop.time() < next_write:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(next_write):
                        await self._urgent.wait()

    async def _write(self, leases: list[Lease]) -> None:
        if not leases:
            return
        arguments: list[bytes | str | int] = [self._retention]
        share = max(ENTRIES_PER_WRITE // len(leases), 4)
        durable = False
        for lease in leases:
            count = min(lease.length - lease.stored, share)
            afterwards = lease.afterwards if lease.stored + share >= lease.length else "keep"
            durable = durable or afterwards == "finish" or lease.committed > lease.stored
            arguments += (lease.reply_id, lease.attempt, afterwards, lease.stored, count)
            arguments += lease.fields_of(lease.stored, count)
        replies = [lease.reply_id for lease in leases]
        results = await self._servers.run(
            scripts.APPEND, self._queue, arguments, replies=replies, durable=durable
        )
        for lease, result in zip(leases, results, strict=True):
            if result in (_FENCED, _CLOSED):
                finished = result == _CLOSED and lease.afterwards == "finish"
                if finished:
                    lease.stored = lease.length
                self._on_closed(lease, None if finished else Interruption.LOST)
                continue
            lease.stored = result
            lease.progress.set()
            if result < lease.length or lease.afterwards != "keep":
                self.schedule(lease)
