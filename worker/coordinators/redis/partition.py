"""The coordinator of one partition, which counts the jobs that its worker holds in the others."""

import asyncio
from collections.abc import Sequence
from typing import Any

from worker.coordinators.base import Slots
from worker.coordinators.redis import poison
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.coordinators.redis.lease import Lease
from worker.queue.layout import SUSPECT_AFTER, Queue


class _SharedEvent(asyncio.Event):
    """An event that also sets another, so that one task can wait for any of several."""

    def __init__(self, shared: asyncio.Event) -> None:
        super().__init__()
        self._shared = shared

    def set(self) -> None:
        super().set()
        self._shared.set()


class Partition(RedisCoordinator):
    """One of a `PartitionedCoordinator`'s `members`. It sets `changed` when it is worth a look."""

    def __init__(
        self, url: str, members: Sequence["Partition"], changed: asyncio.Event, **options: Any
    ) -> None:
        super().__init__(url, **options)
        self.was_last = False
        """Whether it left no live worker behind."""
        self._members = members
        self._changed, self._any_changed = _SharedEvent(changed), changed
        self._concurrency: int = self._about["slots"]
        self._is_fetching = False
        self._awaits_room = False

    @property
    def queue(self) -> Queue:
        return self._store.queue

    @property
    def is_due(self) -> bool:
        """Whether it may have jobs for this worker."""
        return self._changed.is_set() and not self._is_fetching and not self._servers.is_down(self.queue)

    @property
    def has_handed_over_jobs(self) -> bool:
        return self._handed_over > 0

    @property
    def is_idle(self) -> bool:
        return not self._leases and not self._is_fetching

    @property
    def has_room(self) -> bool:
        """Whether the worker could take a job."""
        return not self._paused and self._count_all_leases() < self._concurrency

    async def fetch(self, slots: Slots) -> bool:
        """Claim jobs for the slots that no partition has a job for. True if more may wait."""
        left = Slots(slots.size, slots.margin)
        left.used = slots.used + sum(len(other._unstarted) for other in self._others())
        self._awaits_room = left.used + len(self._unstarted) >= slots.size or self._max_deaths() is None
        self._note_load()
        self._is_fetching = True
        try:
            may_have_more = await super().fetch(left)
        finally:
            self._is_fetching = False
        if may_have_more or self._changed.is_set():
            self._changed.set()
        return may_have_more

    def note_room(self) -> None:
        """A slot has come free. Only a partition that was passed over for want of one claims again."""
        if self._awaits_room:
            self._changed.set()

    def set_wanted(self, is_wanted: bool) -> None:
        """Take jobs here, or only finish those that were taken."""
        if is_wanted and self._draining:
            self._changed.set()
        self._draining = not is_wanted

    def _note_ready_job(self) -> None:
        self._any_changed.set()  # That is no reason to claim again.

    def _others(self) -> list["Partition"]:
        return [member for member in self._members if member is not self]

    def _whole_worker(self) -> list["Partition"]:
        return [self, *self._others()]

    def _max_deaths(self) -> int | None:
        most = super()._max_deaths()
        if most is not None and any(other._is_fetching for other in self._others()):
            return min(most, SUSPECT_AFTER - 1)  # That claim may bring a job that has to run alone.
        return most

    async def _wait_until_it_may_start(self, lease: Lease) -> bool:
        may_start = await super()._wait_until_it_may_start(lease)
        if may_start and poison.must_run_alone(lease.claim.deaths) and "elsewhere" in self._about:
            await self._renew()  # Redis has to know that it runs alone, or a death would be no strike.
        return may_start

    def _note_load(self) -> None:
        """Offer this partition only the slots that the others do not use."""
        others = self._others()
        elsewhere = sum(len(other._leases) for other in others)
        self._store.elsewhere = elsewhere if others else None
        self._about["slots"] = max(self._concurrency - elsewhere, 0)
        if elsewhere:
            self._about |= {"elsewhere": elsewhere, "concurrency": self._concurrency}
        else:
            self._about.pop("elsewhere", None)

    async def _heartbeat(self) -> None:
        self._note_load()
        if len(self._members) > 1 and not self.has_room:
            self._awaits_room = True  # This heartbeat takes it off the list of idle workers.
        await super()._heartbeat()

    def _warn(self, warning: str) -> None:
        if not self._members:  # Every shard is likely to give the same ones.
            super()._warn(warning)

    async def _list_model(self) -> None:
        """The `PartitionedCoordinator` does that, once for all its members."""

    async def _unlist_model(self) -> None:
        self.was_last = True
