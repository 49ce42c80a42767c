"""A worker's side of the Redis queue: claiming jobs, and keeping its lease on them."""

import asyncio
import math
import time
from collections.abc import Collection
from contextlib import suppress
from os import getpid
from socket import gethostname
from typing import NoReturn, Self

from loguru import logger
from pydantic import ValidationError

from worker._util.background import Background
from worker.coordinators.base import Coordinator, Interruption, Job
from worker.coordinators.redis import poison
from worker.coordinators.redis.job import RedisJob
from worker.coordinators.redis.lease import Lease
from worker.coordinators.redis.writer import LogWriter
from worker.errors import ConfigError, InvalidRequest, QueueUnavailable, ReplyDamaged
from worker.protocol import WorkRequest, requirements
from worker.protocol.state import ReplyState
from worker.queue import layout, routing
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.servers import Servers, persistently
from worker.queue.layout import Queue
from worker.queue.log import events_of
from worker.queue.store import Claim, Verdict, WorkerStore

DEFAULT_LEASE = 5.0
HEARTBEAT_INTERVAL = 0.15
LISTING_INTERVAL = 1.0
LISTING_LIFETIME = 5.0
CONNECT_TIMEOUT = 5.0
FLUSH_TIMEOUT = 10.0
LEAVE_TIMEOUT = 1.0
_INTERRUPTIONS = {"cancelled": Interruption.CANCELLED, "expired": Interruption.EXPIRED}


async def check_redis(servers: Servers, queue: Queue, timeout: float = CONNECT_TIMEOUT) -> dict[str, str]:
    """The INFO of the queue's master. Raises `ConfigError` if it cannot be reached."""
    try:
        return (await persistently(lambda: servers.master(queue), timeout)).info
    except QueueUnavailable as error:
        raise ConfigError(f"Cannot reach Redis at {servers.address}. {error}") from error


class RedisCoordinator(Coordinator):
    """Claims one model's jobs from Redis, and holds them for as long as this worker's heartbeat goes on.

    The worker is given only jobs whose requirements it meets with `tools`, and a backend that takes `media`.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str,
        key: str | None = None,
        concurrency: int = 1,
        lease: float = DEFAULT_LEASE,
        retention: float = layout.DEFAULT_RETENTION,
        tools: Collection[str] = (),
        media: Collection[str] = (),
    ) -> None:
        self.worker_id = layout.new_worker_id()
        self._servers = Servers(RedisAddress.parse(url, key))
        offers = routing.encode(requirements.met_by_worker(tools, media))
        self._store = WorkerStore(self._servers, model, self.worker_id, offers, lease, retention)
        self._about = {"host": gethostname(), "pid": getpid(), "slots": concurrency, "tools": sorted(tools)}
        self._writer = LogWriter(self._store, on_end=self._close)
        self._leases: dict[str, Lease] = {}
        # A claim between Redis's list of our jobs and ours would look like a job that we forgot.
        self._lease_lock = asyncio.Lock()
        self._changed = asyncio.Event()
        self._background = Background(on_failure=self._give_up)
        self._draining = self._paused = self._connected = False
        self._has_subscribed = False
        self._last_fault = -math.inf
        self._pardons: dict[str, int] = {}
        """The jobs that were lost for want of Redis, with the deaths that they had before."""

    @property
    def connected(self) -> bool:
        return self._connected

    async def __aenter__(self) -> Self:
        try:
            if warning := eviction_warning(await check_redis(self._servers, self._store.queue)):
                logger.warning(warning)
            self._background.start(self._store.listen_for_work(self._note_subscription, self._hear))
            # With the subscription in place first, even a death during the first job is noticed at once.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), CONNECT_TIMEOUT)
            self._background.raise_failure()
            await self._renew()
            with suppress(QueueUnavailable):
                await self._store.list_model(LISTING_LIFETIME)
        except BaseException:
            await self._background.stop()
            await self._servers.close()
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
                await persistently(lambda: self._store.leave(failed=failed), LEAVE_TIMEOUT)
            await self._servers.close()

    async def claim(self) -> Job | None:
        while not self._draining:
            self._background.raise_failure()
            self._changed.clear()
            # After a fault, the next renewal finds the waiting jobs and wakes us.
            with suppress(QueueUnavailable):
                if lease := await self._take():
                    if job := await self._open(lease):
                        return job
                    continue
            await self._changed.wait()
        return None

    def drain(self) -> None:
        self._draining = True
        self._changed.set()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self._changed.set()

    async def _take(self) -> Lease | None:
        """A lease on the next job, if this worker may take one."""
        async with self._lease_lock:
            max_deaths = poison.max_deaths_to_claim([lease.claim.deaths for lease in self._leases.values()])
            if self._paused or self._draining or max_deaths is None:
                return None
            claim = await self._store.claim(max_deaths)
            return self._hold(claim) if claim else None

    def _hold(self, claim: Claim) -> Lease:
        self._leases[claim.attempt] = Lease(claim)
        return self._leases[claim.attempt]

    async def _open(self, lease: Lease) -> Job | None:
        """The lease's job, ready to run. If there is none, the lease is let go."""
        claim, job = lease.claim, None
        try:
            if poison.is_poison(claim.deaths, claim.strikes):
                logger.bind(reply_id=claim.reply_id).error("Given up: {} workers died with it", claim.deaths)
                await self._end(lease, "poison")
            elif claim.time_left_ms is not None and claim.time_left_ms <= 0:
                await self._end(lease, "expired")
            elif await self._make_way(lease):
                job = await self._load(lease)
        finally:
            if job is None:
                self._writer.release(lease)
        return job

    async def _make_way(self, lease: Lease) -> bool:
        """Let other jobs finish before one that has to run alone. False if it cannot start here."""
        while lease.state == "open" and not (self._draining or self._paused):
            if len(self._leases) == 1 or not poison.must_run_alone(lease.claim.deaths):
                return True
            self._background.raise_failure()
            self._changed.clear()
            await self._changed.wait()
        return False

    async def _load(self, lease: Lease) -> Job | None:
        claim = lease.claim
        stored = await self._store.read(claim.reply_id)
        if lease.state != "open":
            return None
        lease.resume_after(stored.log)
        try:
            if stored.request is None:
                raise ReplyDamaged
            history = events_of(stored.log, claim.reply_id)
            request = WorkRequest.model_validate_json(stored.request)
            return RedisJob(request, history, stored.birth, claim.waited_ms / 1000, lease, self._writer)
        except ReplyDamaged:
            await self._end(lease, "lost")
        except ValidationError as error:
            lease.add(ReplyState(claim.reply_id, history).failure(InvalidRequest.from_validation(error)))
        return None

    async def _end(self, lease: Lease, verdict: Verdict) -> None:
        lease.release()
        await self._store.end(lease.claim.reply_id, verdict, durable=False)
        self._close(lease)

    def _close(self, lease: Lease, why: Interruption = Interruption.LOST) -> None:
        """Forget a lease that has ended in Redis."""
        if self._leases.pop(lease.claim.attempt, None) is None:
            return
        if why is Interruption.LOST and lease.state == "open":
            logger.bind(reply_id=lease.claim.reply_id).warning("The reply is no longer this worker's")
        if lease.state != "releasing" and time.monotonic() - self._last_fault < self._store.lease:
            # If we were taken for dead, that was only because we could not reach Redis.
            self._pardons[lease.claim.reply_id] = lease.claim.deaths
        lease.close(why)
        self._changed.set()

    def _give_up(self) -> None:
        """Close every lease: nothing more can be stored, so no reply may go on waiting for that."""
        for lease in list(self._leases.values()):
            self._close(lease)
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
            self._close(lease, _INTERRUPTIONS.get(verdict, Interruption.LOST))

    async def _keep_beating(self) -> NoReturn:
        while True:
            await asyncio.sleep(min(HEARTBEAT_INTERVAL, self._store.lease / 4))
            await self._renew()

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
                await self._store.list_model(LISTING_LIFETIME)
            with suppress(QueueUnavailable):
                await self._store.end_overdue()

    async def _heartbeat(self) -> None:
        activity = "draining" if self._draining else "paused" if self._paused else "ready"
        about, pardons = self._about | {"tokens": self._writer.tokens}, dict(self._pardons)
        jobs_wait, self.peer_is_ready, held = await self._store.heartbeat(activity, about, pardons)
        self._pardons = dict(self._pardons.items() - pardons.items())
        for attempt in held.keys() - self._leases.keys():
            # The answer to a claim never arrived, or a failover undid a finish.
            self._writer.release(self._hold(Claim(held[attempt], attempt)))
        for attempt in self._leases.keys() - held.keys():
            self._writer.schedule(self._leases[attempt])  # The answer to that write closes the lease.
        if jobs_wait:
            self._changed.set()

    async def _flush(self, *, release: bool) -> None:
        for lease in self._leases.values() if release else ():
            self._writer.release(lease)
        for lease in list(self._leases.values()):
            await lease.wait_until(lambda: lease.state == "open" and lease.stored == lease.length)  # noqa: B023


def eviction_warning(info: dict[str, str]) -> str | None:
    """What to tell the operator of a server with this INFO, if it can drop our keys."""
    policy = info.get("maxmemory_policy", "noeviction")
    if policy == "noeviction" or info.get("maxmemory") == "0":
        return None
    at_risk = "jobs and replies" if policy.startswith("allkeys") else "finished replies"
    return f"Redis has maxmemory-policy {policy}, so it may drop {at_risk} when full. Set it to noeviction."
