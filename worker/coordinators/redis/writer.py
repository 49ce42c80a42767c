"""Carries the new entries of all of a worker's replies to Redis in one round trip."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import NoReturn

from worker.coordinators.redis.lease import Lease
from worker.errors import QueueUnavailable
from worker.queue.connection.servers import retry_delays
from worker.queue.layout import CLOSED, FENCED
from worker.queue.records import Append
from worker.queue.worker_store import WorkerStore

GATHER_TIME = 0.02
"""Each such period of the clock has one write, unless more are urgent. It is about one frame of a
screen. At half of it, a local engine that shares its cores with Redis and the reader is a tenth slower."""
READ_TIME = 0.002
"""A relay reads its streams as a period begins. A write that has waited lets that happen first."""
MAX_ENTRIES_PER_COMMAND = 3000
MAX_REPLIES_PER_COMMAND = 400
"""With one argument for an entry and two for a reply, these keep a command under the 3,999 that some
managed services allow."""


class LogWriter:
    """Stores the entries that leases have gathered.

    When Redis has ended a lease, `on_end` gets it with the verdict, which is empty if another worker has
    the job, and `None` if this one finished it or let it go.
    """

    def __init__(self, store: WorkerStore, on_end: Callable[[Lease, str | None], None]) -> None:
        self.tokens = 0
        """How many this worker has generated."""
        self._store = store
        self._on_end = on_end
        self._pending: dict[Lease, None] = {}  # a set in order of arrival
        self._any_pending = asyncio.Event()
        self._urgent = asyncio.Event()

    def schedule(self, lease: Lease, *, urgent: bool = False) -> None:
        self._pending[lease] = None
        self._any_pending.set()
        if urgent:
            self._urgent.set()

    def schedule_later(self, lease: Lease) -> None:
        """For an entry that nobody waits for. It gets a write of its own only if no other follows soon."""

        def schedule_if_unstored() -> None:
            if lease.stored < lease.length:
                self.schedule(lease)

        asyncio.get_running_loop().call_later(GATHER_TIME, schedule_if_unstored)

    def release(self, lease: Lease) -> None:
        """Store what the lease still has, and hand its job over in the same step."""
        lease.release()
        self.schedule(lease, urgent=True)

    async def offer(self, lease: Lease) -> None:
        """As `release`, but only if a peer has room. Otherwise the lease stays open."""
        lease.is_offered = True
        self.schedule(lease, urgent=True)
        await lease.wait_until(lambda: not lease.is_offered or lease.state != "open")

    async def run(self) -> NoReturn:
        loop, delays = asyncio.get_running_loop(), retry_delays()
        next_write = loop.time()
        while True:
            await self._any_pending.wait()
            if loop.time() < next_write and not self._urgent.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(next_write + READ_TIME):
                        await self._urgent.wait()
            self._any_pending.clear()
            self._urgent.clear()
            leases = [lease for lease in self._pending if lease.state != "closed"]
            self._pending = {}
            next_write = (loop.time() // GATHER_TIME + 1) * GATHER_TIME
            try:
                await self._write(leases)
                delays = retry_delays()
            except QueueUnavailable:
                for lease in leases:
                    self.schedule(lease, urgent=True)
                await asyncio.sleep(next(delays))

    async def _write(self, leases: list[Lease]) -> None:
        if not leases:
            return
        groups, is_cut_short = [], False
        for start in range(0, len(leases), MAX_REPLIES_PER_COMMAND):
            group = leases[start : start + MAX_REPLIES_PER_COMMAND]
            if sum(lease.length - lease.stored for lease in group) > MAX_ENTRIES_PER_COMMAND:
                groups.append(_share_out(group))
                is_cut_short = True
            else:
                groups.append({lease: lease.next_append(MAX_ENTRIES_PER_COMMAND) for lease in group})
        durable = any(lease.awaits_replica for lease in leases)
        results = await self._store.append([list(appends.values()) for appends in groups], durable=durable)
        for (lease, append), result in zip(chain(*map(dict.items, groups)), results, strict=True):
            if result == CLOSED:
                lease.note_stored(append.before + len(append.entries))
                self._on_end(lease, None)
            elif isinstance(result, str) or result == FENCED:
                self._on_end(lease, result if isinstance(result, str) else "")
            else:
                lease.note_stored(result, was_offered=append.changes.get("afterwards") == "offering")
                if result < lease.length or lease.state != "open" or lease.is_offered:
                    self.schedule(lease, urgent=is_cut_short)


def _share_out(leases: list[Lease]) -> dict[Lease, Append]:
    """One command's entries. What a lease with few of them leaves of its equal share goes to the others."""
    appends, room = {}, MAX_ENTRIES_PER_COMMAND
    for index, lease in enumerate(sorted(leases, key=lambda lease: lease.length - lease.stored)):
        appends[lease] = lease.next_append(room // (len(leases) - index))
        room -= len(appends[lease].entries)
    return appends
