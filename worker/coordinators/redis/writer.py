"""Carries the new entries of all of a worker's replies to Redis in one round trip."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from worker.coordinators.redis.lease import Lease
from worker.errors import QueueUnavailable
from worker.queue.connection.servers import retry_delays
from worker.queue.layout import CLOSED, FENCED
from worker.queue.store import WorkerStore

GATHER_TIME = 0.02
"""The least time between the starts of two writes, unless one is urgent. It is about one frame of a
screen. At half of it, a local engine that shares its cores with Redis and the reader is a tenth slower."""
MAX_ENTRIES_PER_WRITE = 4096


class LogWriter:
    """Stores the entries that leases have gathered, and calls `on_end` when Redis has ended one."""

    def __init__(self, store: WorkerStore, on_end: Callable[[Lease], None]) -> None:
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

    def release(self, lease: Lease) -> None:
        """Store what the lease still has, and hand its job over in the same step."""
        lease.release()
        self.schedule(lease, urgent=True)

    async def run(self) -> NoReturn:
        loop, delays = asyncio.get_running_loop(), retry_delays()
        while True:
            await self._any_pending.wait()
            self._any_pending.clear()
            self._urgent.clear()
            leases, self._pending = [lease for lease in self._pending if lease.state != "closed"], {}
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
        share = max(MAX_ENTRIES_PER_WRITE // len(leases), 4)
        appends = [lease.next_append(share) for lease in leases]
        results = await self._store.append(appends, durable=any(lease.awaits_replica for lease in leases))
        for lease, result in zip(leases, results, strict=True):
            if result != FENCED:
                lease.note_stored(lease.length if result == CLOSED else result)
            if result in (FENCED, CLOSED):
                self._on_end(lease)
            elif result < lease.length or lease.state != "open":
                self.schedule(lease)
