"""One worker on all the partitions of a model: a coordinator for each, and one set of slots."""

import asyncio
import random
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from time import monotonic
from typing import Any, NoReturn, Self

from loguru import logger

from worker._util.background import Background
from worker.coordinators.base import Coordinator, Job, Slots
from worker.coordinators.redis.coordinator import LEAVE_TIMEOUT, LISTING_INTERVAL, LISTING_LIFETIME
from worker.coordinators.redis.partition import Partition
from worker.errors import ConfigError, QueueUnavailable
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.servers import Servers, ShardDown
from worker.queue.directory import Directory, ask_each
from worker.queue.layout import Queue, new_worker_id
from worker.queue.partition_store import PartitionStore
from worker.queue.partitions import group_of, spread

MAX_CLAIM_WAIT = 0.25
"""After so many seconds without an answer from one partition, the others are asked all the same."""
VISIT_SECONDS = 10.0
"""For how long a worker still takes jobs from another partition once that no longer needs help."""
FORGET_AFTER = 600.0
"""A submit that was sent to a partition just before it retired has arrived by then, or never will."""


class PartitionedCoordinator(Coordinator):
    """Claims from each partition in turn. `options` are those of `RedisCoordinator`.

    The worker always serves its own partitions. It also visits any other of the model's where jobs are left
    waiting: one that belongs to another group, or to another `--partitions` than its own.
    """

    def __init__(
        self, url: str, *, model: str, partitions: int, key: str | None = None, **options: Any
    ) -> None:
        self.worker_id = new_worker_id()
        self._model, self._size = model, partitions
        self._first = Queue.of_model(model)
        self._own = {self._first, *group_of(spread(self._first, partitions), random.getrandbits(32))}
        self._servers = Servers(RedisAddress.parse(url, key))
        self._directory = Directory(self._servers)
        self._url = url
        self._options = options | {"model": model, "worker_id": self.worker_id, "servers": self._servers}
        self._members: list[Partition] = []
        """Those that have been entered. The one that gave the last jobs is last."""
        self._joining: set[Queue] = set()
        self._needed_at: dict[Queue, float] = {}
        """When each partition that is being visited last needed help."""
        self._changed = asyncio.Event()
        self._background = Background(on_failure=self._changed.set)
        self._is_draining = self._is_paused = False

    @property
    def connected(self) -> bool:
        return any(member.connected for member in self._members)

    @property
    def peer_is_ready(self) -> bool:  # type: ignore[override]
        return any(member.peer_is_ready for member in self._members)

    async def __aenter__(self) -> Self:
        try:
            await self._join_own()
            await self._list_model()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        logger.info("Joined the fleet as worker {}", self.worker_id)
        self._background.start(self._keep_listing())
        self._background.start(self._keep_looking_round())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.drain()
        await self._background.stop()
        try:
            await asyncio.gather(*(member.__aexit__(*exc_info) for member in self._members))
            if any(member.was_last and member.queue == self._first for member in self._members):
                with suppress(QueueUnavailable, ConfigError, TimeoutError):
                    await asyncio.wait_for(
                        self._directory.unlist_model(self._model, self._size), LEAVE_TIMEOUT
                    )
        finally:
            await self._servers.close()

    async def claim(self) -> Job | None:
        self._note_room()
        return await self.claim_within(Slots(1))

    async def claim_within(self, slots: Slots) -> Job | None:
        slots.on_release = self._note_room
        while not self._is_draining:
            self._changed.clear()
            self._background.raise_failure()
            # A claim that was answered late can have brought more jobs than there is room for.
            for member in self._members if slots.used < slots.size + slots.margin else ():
                if (job := member.next_job()) is not None:
                    return job
            if due := [member for member in self._members if member.is_due]:
                await self._fetch_from(max(due, key=lambda member: member.has_handed_over_jobs), slots)
            else:
                await self._changed.wait()
        return None

    def drain(self) -> None:
        self._is_draining = True
        self._tell_all(Partition.drain)
        self._changed.set()

    def pause(self) -> None:
        self._is_paused = True
        self._tell_all(Partition.pause)

    def resume(self) -> None:
        self._is_paused = False
        self._tell_all(Partition.resume)

    def _tell_all(self, call: Callable[[Partition], None]) -> None:
        for member in self._members:
            call(member)

    def _note_room(self) -> None:
        self._tell_all(Partition.note_room)
        self._changed.set()

    async def _fetch_from(self, member: Partition, slots: Slots) -> None:
        if len(self._members) == 1:
            await member.fetch(slots)
            return

        async def fetch() -> None:
            if await member.fetch(slots) and member in self._members:
                self._members.remove(member)
                self._members.append(member)

        await asyncio.wait([self._background.start(fetch())], timeout=MAX_CLAIM_WAIT)

    async def _join_own(self) -> None:
        """Join the partitions that can be reached. Raises `ConfigError` if none can, or Redis will not do."""
        one, *others = self._own
        # One goes ahead, so that Redis's warnings are given once.
        results = [*await asyncio.gather(self._join(one), return_exceptions=True)]
        results += await asyncio.gather(*map(self._join, others), return_exceptions=True)
        for error in filter(None, results):
            if not (self._members and _is_unreachable(error)):
                raise error
            logger.warning("{} The other partitions are served meanwhile.", error)

    async def _join(self, queue: Queue) -> None:
        self._joining.add(queue)
        try:
            member = Partition(self._url, self._members, self._changed, queue=queue, **self._options)
            async with self._servers.while_up(queue) if self._size > 1 else nullcontext():
                await member.__aenter__()
        except ShardDown as error:
            raise ConfigError(f"Cannot reach Redis at {self._servers.address}. {error}") from error
        finally:
            self._joining.remove(queue)
        self._members.append(member)
        if self._is_paused:
            member.pause()
        if self._is_draining:
            member.drain()
        self._changed.set()

    async def _join_if_reachable(self, queue: Queue) -> None:
        try:
            await self._join(queue)
        except ConfigError as error:
            if not _is_unreachable(error):
                raise

    async def _list_model(self) -> None:
        with suppress(QueueUnavailable):
            await self._directory.list_model(self._model, self._size, LISTING_LIFETIME)
            if self._model in self._directory.partitioned and not self._servers.is_down(self._first):
                await PartitionStore(self._servers, self._first).mark_partitioned(LISTING_LIFETIME)

    async def _keep_listing(self) -> NoReturn:
        while True:
            await asyncio.sleep(LISTING_INTERVAL)
            # Not awaited: while one shard hangs, the listing must not lapse on the others.
            self._background.start(self._list_model())

    async def _keep_looking_round(self) -> None:
        while not self._is_draining:
            with suppress(QueueUnavailable):
                await self._survey()
            await self._follow_needs()
            await asyncio.sleep(LISTING_INTERVAL)

    async def _survey(self) -> None:
        """Note which other partitions need help, and have the directory forget those that are done with."""
        partitioning = self._directory.partitioned.get(self._model)
        if partitioning is None or not (others := set(partitioning.known) - self._own):
            return
        unused_sizes = self._directory.unused_sizes(self._model, FORGET_AFTER)  # As of the same read.
        states = await ask_each(
            self._servers, others, lambda queue: PartitionStore(self._servers, queue).survey(self.worker_id)
        )
        self._needed_at |= {queue: monotonic() for queue, state in states.items() if state == "needy"}
        for size in unused_sizes:
            retired = set(spread(self._first, size)) - {*partitioning.current, *self._own}
            if all(states.get(queue) == "empty" for queue in retired):
                await self._directory.forget_size(self._model, size)

    async def _follow_needs(self) -> None:
        """Join the partitions that this worker should serve, and leave the others once their replies end."""
        self._needed_at = {it: at for it, at in self._needed_at.items() if monotonic() - at < VISIT_SECONDS}
        wanted = self._own | self._needed_at.keys()
        lacking = wanted - self._joining - {member.queue for member in self._members}
        for queue in lacking if _has_room(self._members) else lacking & self._own:
            self._background.start(self._join_if_reachable(queue))
        for member in list(self._members):
            if not self._is_draining:
                member.set_wanted(member.queue in wanted)
            if member.queue not in wanted and member.is_idle:
                self._members.remove(member)
                await member.__aexit__(None, None, None)


def _has_room(members: Collection[Partition]) -> bool:
    return any(member.has_room for member in members)


def _is_unreachable(error: BaseException) -> bool:
    return isinstance(error, ConfigError) and isinstance(error.__cause__, QueueUnavailable)
