"""Ends the requests that wait for a model whose servers are gone."""

import asyncio
from contextlib import suppress

from worker._util.background import Background
from worker.client import Client, end_if_waiting
from worker.errors import ChatWorkerError

CHECK_INTERVAL = 1.0
"""Less than a stream's header delay, so that the refusal gets a status of its own."""


class OutageWatch:
    """Fails waiting replies with `backend_unavailable` once every worker has given up on its backend.

    Such workers claim nothing, so a caller who waits on its connection would otherwise never hear why.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._models: dict[str, str] = {}
        """The model of each reply that is watched."""
        self._background = Background()
        self._checking: asyncio.Task[None] | None = None

    def add(self, model: str, reply_ids: list[str]) -> None:
        self._models |= dict.fromkeys(reply_ids, model)
        if self._checking is None or self._checking.done():
            self._checking = self._background.start(self._keep_checking())

    def discard(self, reply_ids: list[str]) -> None:
        for reply_id in reply_ids:
            self._models.pop(reply_id, None)

    async def close(self) -> None:
        await self._background.stop()

    async def _keep_checking(self) -> None:
        while self._models:
            await asyncio.sleep(CHECK_INTERVAL)
            with suppress(ChatWorkerError):  # The readers of these replies report Redis's faults.
                await self._check()

    async def _check(self) -> None:
        for queue in await self._client.status(list(set(self._models.values()))):
            live = [worker for worker in queue.workers if worker.activity != "missing"]
            if queue.waiting and live and all(worker.backend_is_gone for worker in live):
                reply_ids = [reply_id for reply_id, model in self._models.items() if model == queue.model]
                for reply_id in reply_ids:
                    await end_if_waiting(self._client, reply_id, "unavailable")
