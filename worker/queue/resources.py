"""The connections and background tasks that a client has on one event loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from worker._util.background import Background
from worker.queue.connection.servers import Servers
from worker.queue.directory import Directory
from worker.queue.finished import FinishedFeed, KnownQueues
from worker.queue.layout import Queue
from worker.queue.reader import LogReader
from worker.queue.router import Router

WITHDRAW_TIMEOUT = 1.0
"""How long a client that closes waits for Redis to take back the submits that failed."""


class LoopResources:
    """What a client holds on the running event loop, to which asyncio ties sockets, locks and tasks.

    They are released by `close`, or else when `asyncio.run` shuts the loop down.
    """

    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self.readers: dict[Queue, LogReader] = {}
        self.opening: dict[Queue, asyncio.Event] = {}
        self.feeds: set[FinishedFeed] = set()
        self.finished_queues = KnownQueues(servers)
        self.withdrawals = Background()
        self.directory = Directory(servers)
        self.router = Router(servers, self.directory, self.withdrawals)
        self._is_open = True
        # asyncio has no hook for a loop's end, but it closes the generators that have started. It does so
        # after the last task, whose cleanup may still need the client.
        self._lifetime = self._release_with_loop()
        with suppress(StopIteration):
            self._lifetime.asend(None).send(None)

    async def close(self) -> None:
        """Safe to repeat."""
        if self._is_open:
            self._is_open = False
            await self._lifetime.aclose()
        await self._release()

    async def _release_with_loop(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self._is_open:
                self._is_open = False
                await self._release()

    async def _release(self) -> None:
        try:
            await asyncio.gather(self.withdrawals.wait(WITHDRAW_TIMEOUT), *(it.close() for it in self.feeds))
        finally:
            await self.withdrawals.stop()
            await self.finished_queues.close()
            await self.servers.close()
            while self.readers:
                await self.readers.popitem()[1].close()
