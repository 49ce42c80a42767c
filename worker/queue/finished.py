"""Delivers finished replies to a group of consumers, at least once."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from worker._util.background import Background
from worker.errors import ReplyDamaged
from worker.protocol import Final, JsonObject
from worker.protocol.state import ReplyState
from worker.queue import scripts
from worker.queue.connection.servers import Servers, persistently
from worker.queue.layout import QUEUES_CHANNEL, Queue, any_queue_key, milliseconds
from worker.queue.log import VERDICT, Entry, final_of
from worker.queue.reader import read_log

POLL_INTERVAL = 0.2


@dataclass(frozen=True, kw_only=True)
class FinishedReply:
    id: str
    model: str
    tenant: str
    user: str | None
    metadata: JsonObject
    final: Final


class FinishedFeed:
    def __init__(self, servers: Servers, group: str, *, redeliver_after: float, timeout: float) -> None:
        self._servers = servers
        self._group = group
        self._redeliver_after = milliseconds(redeliver_after)
        self._timeout = timeout
        self._queues: set[Queue] = set()
        self._may_miss_queues = False

    async def replies(self, models: Sequence[str] | None) -> AsyncGenerator[FinishedReply, None]:
        background = Background(on_failure=lambda: None)
        if models is None:
            self._may_miss_queues = True
            background.start(self._servers.listen(None, [QUEUES_CHANNEL], self._rescan, self._hear))
        else:
            self._queues = {Queue.of_model(model) for model in models}
        try:
            while True:
                background.raise_failure()
                if self._may_miss_queues:
                    self._may_miss_queues = False
                    scan = partial(self._servers.scan, any_queue_key("finished"))
                    self._queues.update(map(Queue.of_key, await persistently(scan, self._timeout)))
                idle = True
                for queue in list(self._queues):
                    take = partial(
                        self._servers.run, scripts.TAKE_FINISHED, queue, (self._group, self._redeliver_after)
                    )
                    if not (taken := await persistently(take, self._timeout)):
                        continue
                    idle, (entry_id, reply_id) = False, taken
                    if reply := await persistently(
                        partial(self._load, queue, reply_id.decode()), self._timeout
                    ):
                        yield reply
                    acknowledge = ("XACK", queue.prefix + "finished", self._group, entry_id)
                    await persistently(partial(self._servers.execute, queue, acknowledge), self._timeout)
                if idle:
                    await asyncio.sleep(POLL_INTERVAL)
        finally:
            await background.stop()

    def _rescan(self) -> None:
        self._may_miss_queues = True

    def _hear(self, key: bytes) -> None:
        with suppress(ValueError):
            self._queues.add(Queue.of_key(key.decode()))

    async def _load(self, queue: Queue, reply_id: str) -> FinishedReply | None:
        """`None` if it has expired or was deleted."""
        reply_key, log_key = queue.reply_keys(reply_id)
        (payload, model, ended), last = await self._servers.execute(
            queue,
            ("HMGET", reply_key, "request", "model", "finished"),
            ("XREVRANGE", log_key, "+", "-", "COUNT", 1),
        )
        log = [Entry.from_stream(item) for item in last]
        if log and log[0].kind == VERDICT:
            log = await read_log(self._servers, queue, reply_id)
        if ended is None or not log:
            return None
        try:
            final = final_of(log, reply_id)
        except ReplyDamaged as error:
            final = ReplyState(reply_id).failure(error)
        # Not validated: a request that a worker refused as invalid still has an owner.
        request: dict[str, Any] = {}
        with suppress(ValueError, TypeError):
            request = dict(json.loads(payload))
        return FinishedReply(
            id=reply_id,
            model=model.decode(),
            tenant=request.get("tenant", "default"),
            user=request.get("user"),
            metadata=request.get("metadata", {}),
            final=final,
        )
