"""A worker's side of the Redis queue: claiming jobs, and keeping its lease on them."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing, suppress
from os import getpid
from socket import gethostname
from typing import Any, NoReturn, Self

from loguru import logger

from worker._util.background import Background
from worker.coordinators.base import Coordinator, Interruption, Job, Slots
from worker.coordinators.redis import poison
from worker.coordinators.redis.job import RedisJob
from worker.coordinators.redis.lease import Lease
from worker.coordinators.redis.loader import Loaded, Loader
from worker.coordinators.redis.preloader import Preloader
from worker.coordinators.redis.writer import LogWriter
from worker.errors import ConfigError, InvalidRequest, QueueUnavailable, ReplyDamaged
from worker.protocol import requirements
from worker.protocol.state import ReplyState
from worker.queue import layout, routing
from worker.queue.checks import check_redis
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.servers import Servers, persistently
from worker.queue.directory import Directory
from worker.queue.records import Claim, Verdict
from worker.queue.worker_store import WorkerStore

HEARTBEAT_INTERVAL = 0.155
"""From start to start. Two are just over the time for which heartbeat.lua has to miss a worker."""
LISTING_INTERVAL = 1.0
LISTING_LIFETIME = 5.0
CONNECT_TIMEOUT = 5.0
FLUSH_TIMEOUT = 10.0
LEAVE_TIMEOUT = 1.0
_INTERRUPTIONS = {"cancelled": Interruption.CANCELLED, "expired": Interruption.EXPIRED}


class RedisCoordinator(Coordinator):
    """Claims one model's jobs from Redis, and holds them for as long as this worker's heartbeat goes on.

    The worker is given only jobs whose requirements it meets with `tools`, and a backend that takes `media`.
    `asking_tools` are those of its tools that ask for approval.
    After a pause of `retry_timeout` seconds it reports its backend as gone. `queue`, `worker_id` and
    `servers` are for one that serves a partition, and shares the last two with others.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str,
        key: str | None = None,
        concurrency: int = 1,
        lease: float = layout.DEFAULT_LEASE,
        retention: float = layout.DEFAULT_RETENTION,
        tools: Collection[str] = (),
        asking_tools: Collection[str] = (),
        media: Collection[str] = (),
        plugins: Mapping[str, Sequence[str]] | None = None,
        retry_timeout: float = math.inf,
        queue: layout.Queue | None = None,
        worker_id: str | None = None,
        servers: Servers | None = None,
    ) -> None:
        self.worker_id = worker_id or layout.new_worker_id()
        self._servers = servers or Servers(RedisAddress.parse(url, key))
        self._owns_servers = servers is None
        self._model = model
        names = [*tools, *(name for name, own in (plugins or {}).items() if own)]  # A job may name either.
        offers = routing.encode({*requirements.met_by_worker(names, media), routing.COPIES, routing.MAX_WAIT})
        self._store = WorkerStore(self._servers, model, self.worker_id, offers, lease, retention, queue)
        self._about: dict[str, Any] = {
            "host": gethostname(),
            "pid": getpid(),
            "slots": concurrency,
            "tools": sorted(tools),
        }
        self._about["plugins"] = plugins or {}
        self._asking_tools = asking_tools
        self._writer = LogWriter(self._store, on_end=self._close)
        self._leases: dict[str, Lease] = {}
        self._deaths: dict[str, int] = {}
        """By attempt, of the leases whose jobs have had any."""
        self._unstarted: set[Lease] = set()
        """The leases whose jobs are being loaded, or are in `_ready`. Each will need a slot."""
        self._ready: deque[tuple[Lease, Job]] = deque()
        self._handed_over = 0
        """How many waiting jobs another worker has begun, by the last heartbeat."""
        # A claim between Redis's list of our jobs and ours would look like a job that we forgot.
        self._lease_lock = asyncio.Lock()
        self._changed = asyncio.Event()
        self._background = Background(on_failure=self._give_up)
        self._preloader = Preloader(self._store, self._background)
        self._draining = self._paused = self._connected = False
        self._retry_timeout = retry_timeout
        self._paused_at = math.inf
        self._has_subscribed = False
        self._last_fault = -math.inf
        self._false_deaths: dict[str, int] = {}
        """The jobs that were lost for want of Redis, with the deaths that they had before."""

    @property
    def connected(self) -> bool:
        return self._connected

    async def __aenter__(self) -> Self:
        try:
            for warning in (await check_redis(self._servers, self._store.queue)).warnings:
                self._warn(warning)
            self._background.start(self._store.listen_for_work(self._note_subscription, self._hear))
            # With the subscription in place first, even a death during the first job is noticed at once.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), CONNECT_TIMEOUT)
            self._background.raise_failure()
            await self._guard()
            await self._renew()
            with suppress(QueueUnavailable):
                await self._list_model()
        except BaseException:
            await self._background.stop()
            await self._close_servers()
            raise
        self._background.start(self._writer.run())
        self._background.start(self._keep_beating())
        self._background.start(self._housekeeping())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # The job that broke the device would break the next one too, so a failure must count.
        failed = not isinstance(exc_info[1], asyncio.CancelledError | KeyboardInterrupt | ConfigError | None)
        self.drain()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._flush(release=not failed), FLUSH_TIMEOUT)
        finally:
            await self._background.stop()
            self._give_up()
            with suppress(QueueUnavailable, ConfigError):
                await persistently(lambda: self._leave(failed=failed), LEAVE_TIMEOUT)
            await self._close_servers()

    async def claim(self) -> Job | None:
        return await self.claim_within(Slots(1))

    async def claim_within(self, slots: Slots) -> Job | None:
        slots.on_release = self._changed.set
        while not self._draining:
            if (job := self.next_job()) is not None:
                return job
            if not await self.fetch(slots):
                await self._changed.wait()
        return None

    def next_job(self) -> Job | None:
        """A job that was claimed and has been loaded, if there is one."""
        self._background.raise_failure()
        while self._ready:
            lease, job = self._ready.popleft()
            self._unstarted.discard(lease)
            if lease.state == "open":
                return job
        return None

    async def fetch(self, slots: Slots) -> bool:
        """Claim jobs for the free slots, and start loading them. True if it got some, and more may wait."""
        self._changed.clear()
        # After a fault, the next renewal finds the waiting jobs and wakes us.
        with suppress(QueueUnavailable):
            if leases := await self._take(slots):
                self._background.start(self._open(leases))
                return not leases[-1].claim.is_caught_up
        return False

    def drain(self) -> None:
        self._draining = True
        for lease in self._unstarted:
            self._writer.release(lease)
        self._changed.set()

    def pause(self) -> None:
        self._paused, self._paused_at = True, min(self._paused_at, time.monotonic())

    def resume(self) -> None:
        if self._paused:
            self._paused, self._paused_at = False, math.inf
            self._changed.set()

    async def _take(self, slots: Slots) -> list[Lease]:
        """Leases on the next jobs, as far as this worker may take any."""
        free = slots.size - slots.used - len(self._unstarted)
        spare = min(slots.margin + min(free, 0), self._handed_over)
        if free <= 0 and spare <= 0:
            return []
        async with self._lease_lock:
            max_deaths = self._max_deaths()
            if self._paused or self._draining or max_deaths is None:
                return []
            leases = [self._hold(claim) for claim in await self._store.claim(max(free, 0), spare, max_deaths)]
        self._handed_over = max(self._handed_over - len(leases), 0) if leases else 0
        self._unstarted.update(leases)
        return leases

    def _max_deaths(self) -> int | None:
        return poison.max_deaths_to_claim([n for each in self._whole_worker() for n in each._deaths.values()])

    def _count_all_leases(self) -> int:
        return sum(len(each._leases) for each in self._whole_worker())

    def _whole_worker(self) -> Sequence["RedisCoordinator"]:
        """The coordinators that share this one's slots, itself included."""
        return [self]

    def _hold(self, claim: Claim) -> Lease:
        self._leases[claim.attempt] = Lease(claim)
        if claim.deaths:
            self._deaths[claim.attempt] = claim.deaths
        return self._leases[claim.attempt]

    async def _open(self, leases: list[Lease]) -> None:
        """Make the leases' jobs ready to run, and let go of those that cannot be."""
        unopened, loader = set(leases), Loader(self._store)
        preloaded = self._preloader.take() if any(lease.claim.deaths for lease in leases) else {}
        with suppress(QueueUnavailable):
            runnable = [lease for lease in leases if await self._can_run(lease)]
            async with aclosing(loader.load(runnable, preloaded)) as jobs:
                async for loaded in jobs:
                    if job := await self._job_of(loaded, loader):
                        unopened.remove(loaded.lease)
                        self._ready.append((loaded.lease, job))
                        self._note_ready_job()
        self._unstarted -= unopened
        for lease in unopened:
            self._writer.release(lease)
        if unopened:
            self._changed.set()

    def _note_ready_job(self) -> None:
        self._changed.set()

    async def _can_run(self, lease: Lease) -> bool:
        """Whether a claimed job is to run here. One that is to run nowhere is ended."""
        claim = lease.claim
        if poison.is_poison(claim.deaths, claim.strikes):
            logger.bind(reply_id=claim.reply_id).error("Given up: {} workers died with it", claim.deaths)
            await self._end(lease, "poison")
        elif claim.time_left_ms is not None and claim.time_left_ms <= 0:
            await self._end(lease, "expired")
        return await self._wait_until_it_may_start(lease)

    async def _wait_until_it_may_start(self, lease: Lease) -> bool:
        """Let other jobs finish before one that has to run alone. False if it cannot start here."""
        while lease.state == "open" and not (self._draining or self._paused):
            if not poison.must_run_alone(lease.claim.deaths) or self._count_all_leases() == 1:
                return True
            await asyncio.sleep(HEARTBEAT_INTERVAL)
        return False

    async def _job_of(self, loaded: Loaded, loader: Loader) -> Job | None:
        """The job to run, or `None` if it has been ended instead."""
        lease, history = loaded.lease, loaded.history
        if lease.state != "open":
            return None
        try:
            request = loader.request_of(loaded)
        except ReplyDamaged:
            await self._end(lease, "lost")
            return None
        except InvalidRequest as error:
            lease.add(ReplyState(lease.claim.reply_id, history).failure(error))
            return None
        waited = lease.claim.waited_ms / 1000
        return RedisJob(request, history, loaded.stored, waited, lease, self._writer, lambda: self._draining)

    async def _end(self, lease: Lease, verdict: Verdict) -> None:
        lease.release()
        await self._store.give_up(lease.claim, verdict)
        self._close(lease, None)

    def _close(self, lease: Lease, verdict: str | None) -> None:
        """Forget a lease that has ended in Redis. `verdict` is as `LogWriter` gives it."""
        if self._leases.pop(lease.claim.attempt, None) is None:
            return
        self._deaths.pop(lease.claim.attempt, None)
        why = _INTERRUPTIONS.get(verdict or "", Interruption.LOST)
        if verdict is not None and why is Interruption.LOST and lease.state == "open":
            logger.bind(reply_id=lease.claim.reply_id).warning("The reply is no longer this worker's")
        if verdict == "" and time.monotonic() - self._last_fault < self._store.lease:
            # If we were taken for dead, that was only because we could not reach Redis.
            self._false_deaths[lease.claim.reply_id] = lease.claim.deaths
        lease.close(why)
        self._changed.set()

    def _give_up(self) -> None:
        """Close every lease: nothing more can be stored, so no reply may go on waiting for that."""
        for lease in list(self._leases.values()):
            self._close(lease, "")
        self._connected = False
        self._changed.set()

    def _note_subscription(self) -> None:
        if self._has_subscribed:
            self._last_fault = time.monotonic()
        self._has_subscribed = True
        self._changed.set()

    def _hear(self, attempt: str, verdict: str) -> None:
        if not attempt:
            self._changed.set()
        elif lease := self._leases.get(attempt):
            self._close(lease, verdict)

    async def _keep_beating(self) -> NoReturn:
        interval, took = min(HEARTBEAT_INTERVAL, self._store.lease / 4), 0.0
        while True:
            await asyncio.sleep(max(interval - took, interval / 2))  # Claims wait for the same lock.
            started = time.monotonic()
            await self._renew()
            took = time.monotonic() - started

    async def _renew(self) -> None:
        try:
            async with self._lease_lock:
                await self._heartbeat()
            if not self._connected and self._last_fault > -math.inf:
                logger.info("Redis is back")
            self._connected = True
        except QueueUnavailable as error:
            if self._connected or self._last_fault == -math.inf:
                logger.warning("{} Replies go on, and are stored once it is back.", error)
            self._connected, self._last_fault = False, time.monotonic()

    async def _housekeeping(self) -> NoReturn:
        while True:
            await asyncio.sleep(LISTING_INTERVAL)
            with suppress(QueueUnavailable):
                await self._list_model()
            with suppress(QueueUnavailable):
                await self._store.end_overdue()
            await self._guard()

    async def _guard(self) -> None:
        if self._asking_tools:
            with suppress(QueueUnavailable):
                await self._store.guard(self._asking_tools)

    async def _heartbeat(self) -> None:
        activity = "draining" if self._draining else "paused" if self._paused else "ready"
        about = self._about | {"tokens": self._writer.tokens, "takes_jobs": self._max_deaths() is not None}
        about["backend_is_gone"] = time.monotonic() - self._paused_at > self._retry_timeout
        false_deaths = dict(self._false_deaths)
        jobs_wait, self._handed_over, self.peer_is_ready, held, expected = await self._store.heartbeat(
            activity, about, false_deaths
        )
        self._false_deaths = dict(self._false_deaths.items() - false_deaths.items())
        for attempt in held.keys() - self._leases.keys():
            # The answer to a claim never arrived, or a failover undid a finish.
            self._writer.release(self._hold(Claim(held[attempt], attempt)))
        for attempt in self._leases.keys() - held.keys():
            self._writer.schedule(self._leases[attempt])  # The answer to that write closes the lease.
        if expected:
            self._preloader.start(expected)
        elif not self._handed_over:
            self._preloader.take()  # It was a false alarm, or other workers have the jobs.
        if jobs_wait:
            self._changed.set()

    async def _flush(self, *, release: bool) -> None:
        for lease in self._leases.values() if release else ():
            self._writer.release(lease)
        for lease in list(self._leases.values()):
            await lease.wait_until(lambda: lease.state == "open" and lease.stored == lease.length)  # noqa: B023

    def _warn(self, warning: str) -> None:
        logger.warning(warning)

    async def _list_model(self) -> None:
        await Directory(self._servers).list_model(self._model, 1, LISTING_LIFETIME)

    async def _unlist_model(self) -> None:
        await Directory(self._servers).unlist_model(self._model, 1)

    async def _leave(self, *, failed: bool) -> None:
        if not await self._store.leave(failed=failed):
            await self._unlist_model()

    async def _close_servers(self) -> None:
        if self._owns_servers:
            await self._servers.close()
