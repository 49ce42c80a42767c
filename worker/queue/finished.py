"""Delivers finished replies to a group of consumers, at least once."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, NoReturn

from worker._util.background import Background
from worker.errors import QueueUnavailable
from worker.protocol import Final, JsonObject
from worker.queue.connection.servers import Servers
from worker.queue.history import read_finals
from worker.queue.layout import Queue
from worker.queue.store import QueueStore, find_queues, listen_for_queues

POLL_INTERVAL = 0.2
MAX_BATCH_REPLIES = 128
MAX_BATCH_SECONDS = 1.0
CLOSE_TIMEOUT = 1.0


@dataclass(frozen=True, kw_only=True)
class FinishedReply:
    """A reply that has ended, with what its caller said about it."""

    id: str
    model: str
    tenant: str
    user: str | None
    metadata: JsonObject
    final: Final


class FinishedFeed:
    """One consumer's share of a group's finished replies.

    Replies are taken in batches of as many as the consumer has just got through in good time, so a slow
    consumer takes one at a time, and holds up none that another could have.
    """

    def __init__(self, servers: Servers, group: str, redeliver_after: float) -> None:
        self._servers = servers
        self._group = group
        self._redeliver_after = redeliver_after
        self._batch_size = 1
        self._read: dict[Queue, list[str]] = defaultdict(list)
        """The receipts of the replies that the consumer is done with, until Redis has them."""
        self._unread: dict[Queue, list[str]] = {}
        self._any_read = asyncio.Event()
        self._background = Background()

    async def replies(self, models: Sequence[str] | None) -> AsyncGenerator[FinishedReply, None]:
        """The replies that end, for these models or for all. Call `close` afterwards."""
        queues, may_miss_queues = set(map(Queue.of_model, models or ())), asyncio.Event()
        self._background.start(self._keep_acknowledging())
        if models is None:
            may_miss_queues.set()
            self._background.start(listen_for_queues(self._servers, may_miss_queues.set, queues.add))
        while True:
            self._background.raise_failure()
            if may_miss_queues.is_set():
                may_miss_queues.clear()
                queues.update(await find_queues(self._servers, "finished"))
            idle = True
            for queue in list(queues):
                async with aclosing(self._batch(QueueStore(self._servers, queue))) as batch:
                    async for reply in batch:
                        idle = False
                        if reply is not None:
                            yield reply
            if idle:
                await asyncio.sleep(POLL_INTERVAL)

    async def close(self) -> None:
        """Acknowledge what was read, and give back what was not. Safe to repeat."""
        await self._background.stop()
        with suppress(QueueUnavailable, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT):
                await self._acknowledge()
                await self._give_back()

    async def _batch(self, store: QueueStore) -> AsyncGenerator[FinishedReply | None, None]:
        """The queue's next replies, with `None` for each that has expired or was deleted."""
        await self._acknowledge()  # or they might be due again
        taken = await store.take_finished(self._group, self._batch_size, self._redeliver_after)
        if not taken:
            return
        unread = self._unread[store.queue] = list(taken)
        replies = await _load(store, list(taken.values()))
        good_until = monotonic() + min(self._redeliver_after / 10, MAX_BATCH_SECONDS)
        for count, (receipt, reply_id) in enumerate(taken.items(), 1):
            unread.remove(receipt)
            yield replies.get(reply_id)
            self._read[store.queue].append(receipt)
            self._any_read.set()
            if monotonic() > good_until:
                self._batch_size = max(count // 2, 1)
                await self._give_back()
                return
        self._batch_size = min(max(self._batch_size, 2 * len(taken)), MAX_BATCH_REPLIES)

    async def _keep_acknowledging(self) -> NoReturn:
        while True:
            await self._any_read.wait()
            self._any_read.clear()
            with suppress(QueueUnavailable):  # The next batch tries again, and tells the consumer.
                await self._acknowledge()

    async def _acknowledge(self) -> None:
        for queue, receipts in list(self._read.items()):
            if sent := set(receipts):
                await QueueStore(self._servers, queue).acknowledge(self._group, list(sent))
                receipts[:] = [receipt for receipt in receipts if receipt not in sent]

    async def _give_back(self) -> None:
        for queue, receipts in list(self._unread.items()):
            if receipts:
                await QueueStore(self._servers, queue).give_back(self._group, receipts)
            self._unread.pop(queue, None)


async def _load(store: QueueStore, reply_ids: Sequence[str]) -> dict[str, FinishedReply]:
    """Those of these finished replies that are still kept."""
    endings = await store.read_endings(reply_ids)
    owners = await store.read_owners(list(endings))
    finals = await read_finals(store, {reply_id: ending.last for reply_id, ending in endings.items()})
    replies = {}
    for reply_id, ending in endings.items():
        # Not validated: a request that a worker refused as invalid still has an owner.
        owner: dict[str, Any] = {}
        with suppress(ValueError, TypeError):
            owner = dict(json.loads(owners[reply_id]))
        replies[reply_id] = FinishedReply(
            id=reply_id,
            model=ending.model,
            tenant=owner.get("tenant", "default"),
            user=owner.get("user"),
            metadata=owner.get("metadata", {}),
            final=finals[reply_id],
        )
    return replies
