"""Delivers finished replies at least once: to a group of consumers, or page by page after a cursor."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, NoReturn

from pydantic_core import to_json

from worker._util.background import Background
from worker.errors import InvalidRequest, QueueUnavailable
from worker.protocol import Final, JsonObject
from worker.queue.connection.servers import Closed, Servers, ShardDown
from worker.queue.directory import Directory
from worker.queue.history import read_finals
from worker.queue.layout import Queue
from worker.queue.store import QueueStore, find_queues, listen_for_queues

POLL_INTERVAL = 0.2
MAX_BATCH_REPLIES = 128
MAX_BATCH_SECONDS = 1.0
CLOSE_TIMEOUT = 1.0
MAX_DIRECTORY_AGE = 5.0
"""A feed for named models finds their new partitions within so many seconds."""
MAX_SCANNED_REPLIES = 512
"""How many of a queue's finished replies, of all tenants, are looked at for one page."""
MAX_PAGE_BYTES = 2**22
"""A page ends once it has about so much, whatever its limit."""
_REPLIES_PER_LOAD = 16
# A cursor has one of these for each queue: its tag, and the id of the last stream entry that was passed.
_POSITION = re.compile(r"([0-9a-f]{12})-([0-9]{1,18}-[0-9]{1,18})")


@dataclass(frozen=True, kw_only=True)
class FinishedReply:
    """A reply that has ended, with what its caller said about it."""

    id: str
    model: str
    tenant: str
    user: str | None
    metadata: JsonObject
    final: Final


@dataclass(frozen=True, kw_only=True)
class FinishedPage:
    """Some of a tenant's finished replies."""

    replies: list[FinishedReply]
    cursor: str
    """Where the next page begins. It moves past other tenants' replies too."""
    has_more: bool
    """Whether the next page is worth asking for at once."""


class KnownQueues:
    """The queues that have finished replies. It scans once, and then hears of new ones. Call `close`."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._queues: set[Queue] = set()
        self._may_miss_some = asyncio.Event()
        self._lacks_a_shard = False
        self._scanning = asyncio.Lock()
        self._listener: asyncio.Task[NoReturn] | None = None
        self._background = Background()
        self._is_closed = False

    async def get(self) -> list[Queue]:
        if self._is_closed:
            raise Closed
        if self._listener is not None and self._listener.done():
            ended, self._listener = self._listener, None  # The next call listens again.
            if not ended.cancelled():
                ended.result()
        if self._listener is None:
            self._may_miss_some.set()
            listening = listen_for_queues(self._servers, self._may_miss_some.set, self._queues.add)
            self._listener = self._background.start(listening)
        async with self._scanning:
            if self._may_miss_some.is_set() or (self._lacks_a_shard and not self._servers.has_shard_down):
                self._may_miss_some.clear()
                try:
                    self._queues.update(await find_queues(self._servers, "finished"))
                    self._lacks_a_shard = self._servers.has_shard_down
                except BaseException:
                    self._may_miss_some.set()
                    raise
        return list(self._queues)

    async def close(self) -> None:
        self._is_closed = True
        await self._background.stop()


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
        self._all_queues = KnownQueues(servers)
        self._directory = Directory(servers)
        self._background = Background()

    async def replies(self, models: Sequence[str] | None) -> AsyncGenerator[FinishedReply, None]:
        """The replies that end, for these models or for all. Call `close` afterwards."""
        self._background.start(self._keep_acknowledging())
        idle, ask_from = False, monotonic() + MAX_DIRECTORY_AGE
        while True:
            self._background.raise_failure()
            # A feed starts on each model's first partition, and asks for others once it has time to spare.
            if models is not None and (idle or monotonic() > ask_from or self._servers.has_shard_down):
                await self._directory.refresh(MAX_DIRECTORY_AGE)
            idle = True
            queues = await self._queues_of(models)
            await _require_any(self._servers, queues)
            for queue in queues:
                with suppress(ShardDown):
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
        await self._all_queues.close()
        with suppress(QueueUnavailable, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT):
                await self._acknowledge()
                await self._give_back()

    async def _queues_of(self, models: Sequence[str] | None) -> list[Queue]:
        if models is None:
            return await self._all_queues.get()
        return [queue for model in set(models) for queue in self._directory.last_read(model).known]

    async def _batch(self, store: QueueStore) -> AsyncGenerator[FinishedReply | None, None]:
        """The queue's next replies, with `None` for each that has expired or was deleted."""
        await self._acknowledge()  # or they might be due again
        async with self._servers.while_up(store.queue):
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
                with suppress(ShardDown):
                    async with self._servers.while_up(queue):
                        await QueueStore(self._servers, queue).acknowledge(self._group, list(sent))
                    receipts[:] = [receipt for receipt in receipts if receipt not in sent]

    async def _give_back(self) -> None:
        for queue, receipts in list(self._unread.items()):
            if receipts:
                with suppress(ShardDown):  # They are due again after `redeliver_after`.
                    async with self._servers.while_up(queue):
                        await QueueStore(self._servers, queue).give_back(self._group, receipts)
            self._unread.pop(queue, None)


async def read_page(
    servers: Servers, queues: Iterable[Queue], tenant: str, after: str | None, limit: int
) -> FinishedPage:
    """Up to `limit` of a tenant's finished replies after a cursor. Raises `InvalidRequest`."""
    if limit < 1:
        raise InvalidRequest("it must be at least 1", field="limit")
    given = _parse_cursor(after or "")
    positions = {queue: given.get(queue, "0-0") for queue in queues}
    await _require_any(servers, positions)
    if servers.has_shard_down:  # A scan may have missed its queues, and the cursor must not lose them.
        positions |= given
    replies: list[FinishedReply] = []
    size, has_more = 0, False
    # The queue that was read longest ago goes first, so that a busy one starves no other.
    for queue in sorted(positions, key=lambda queue: int(positions[queue].partition("-")[0])):
        with suppress(ShardDown):
            async with servers.while_up(queue):
                store = QueueStore(servers, queue)
                entries = await store.read_finished(positions[queue], MAX_SCANNED_REPLIES)
                tenants = await store.read_tenants(list(entries.values()))
                own = [entry for entry, owner in zip(entries, tenants, strict=True) if owner == tenant]
                while own and len(replies) < limit and size < MAX_PAGE_BYTES:
                    # Loads start small and double, since a reply's size is known only once it has been read.
                    count = min(limit - len(replies), len(replies) or 1, _REPLIES_PER_LOAD)
                    batch, own = own[:count], own[count:]
                    for reply in (await _load(store, [entries[entry] for entry in batch])).values():
                        replies.append(reply)
                        size += len(to_json(reply.metadata)) + len(to_json(reply.final))
                    positions[queue] = batch[-1]
                if entries and not own:
                    positions[queue] = next(reversed(entries))
                has_more = has_more or bool(own) or len(entries) == MAX_SCANNED_REPLIES
    cursor = ".".join(sorted(f"{queue.tag}-{entry}" for queue, entry in positions.items()))
    return FinishedPage(replies=replies, cursor=cursor, has_more=has_more)


async def _require_any(servers: Servers, queues: Collection[Queue]) -> None:
    """Queues whose shard is down are passed over. If that leaves none, this waits as for any outage."""
    if queues and all(map(servers.is_down, queues)):
        await servers.reach(next(iter(queues)))


def _parse_cursor(cursor: str) -> dict[Queue, str]:
    positions = {}
    for part in cursor.split(".") if cursor else ():
        if (found := _POSITION.fullmatch(part)) is None:
            raise InvalidRequest("that is not the cursor of a page", field="after")
        positions[Queue(found[1])] = found[2]
    return positions


async def _load(store: QueueStore, reply_ids: Sequence[str]) -> dict[str, FinishedReply]:
    """Those of these finished replies that are still kept."""
    endings = await store.read_endings(reply_ids)
    finals = await read_finals(store, {reply_id: ending.last for reply_id, ending in endings.items()})
    # Last, so that a reply which still has an owner was not deleted between these reads.
    owners = await store.read_owners(list(endings))
    replies = {}
    for reply_id, ending in endings.items():
        if not owners[reply_id]:
            continue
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
