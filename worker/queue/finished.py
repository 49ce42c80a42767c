"""Delivers finished replies to a group of consumers, at least once."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from worker._util.background import Background
from worker.errors import ReplyDamaged
from worker.protocol import Final, JsonObject
from worker.protocol.state import ReplyState
from worker.queue.connection.servers import Servers
from worker.queue.layout import VERDICT, Queue
from worker.queue.log import final_of
from worker.queue.store import QueueStore, find_queues, listen_for_queues

POLL_INTERVAL = 0.2


@dataclass(frozen=True, kw_only=True)
class FinishedReply:
    """A reply that has ended, with what its caller said about it."""

    id: str
    model: str
    tenant: str
    user: str | None
    metadata: JsonObject
    final: Final


async def finished_replies(
    servers: Servers, group: str, models: Sequence[str] | None, redeliver_after: float
) -> AsyncGenerator[FinishedReply, None]:
    """The group's share of the replies that end, for these models or for all."""
    queues = set(map(Queue.of_model, models or ()))
    may_miss_queues, background = asyncio.Event(), Background()
    if models is None:
        may_miss_queues.set()
        background.start(listen_for_queues(servers, may_miss_queues.set, queues.add))
    try:
        while True:
            background.raise_failure()
            if may_miss_queues.is_set():
                may_miss_queues.clear()
                queues.update(await find_queues(servers, "finished"))
            idle = True
            for store in [QueueStore(servers, queue) for queue in queues]:
                if taken := await store.take_finished(group, redeliver_after):
                    idle = False
                    receipt, reply_id = taken
                    if reply := await _load(store, reply_id):
                        yield reply
                    await store.acknowledge(group, receipt)
            if idle:
                await asyncio.sleep(POLL_INTERVAL)
    finally:
        await background.stop()


async def _load(store: QueueStore, reply_id: str) -> FinishedReply | None:
    """A finished reply, or `None` if it has expired or was deleted."""
    stored = await store.read(reply_id, whole_log=False)
    if stored.log and stored.log[0].kind == VERDICT:
        stored = await store.read(reply_id)
    if not (stored.finished and stored.log):
        return None
    try:
        final = final_of(stored.log, reply_id)
    except ReplyDamaged as error:
        final = ReplyState(reply_id).failure(error)
    # Not validated: a request that a worker refused as invalid still has an owner.
    request: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        request = dict(json.loads(stored.request or b""))
    return FinishedReply(
        id=reply_id,
        model=stored.model,
        tenant=request.get("tenant", "default"),
        user=request.get("user"),
        metadata=request.get("metadata", {}),
        final=final,
    )
