"""A worker's side of the Redis queue: claiming jobs, and keeping its lease on them."""

import asyncio
import json
import math
import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn, Self

from loguru import logger
from pydantic import ValidationError

from worker._util.background import Background
from worker.coordinators.base import Coordinator, Interruption, Job
from worker.coordinators.redis import poison
from worker.coordinators.redis.job import RedisJob
from worker.coordinators.redis.writer import Lease, LogWriter
from worker.errors import ConfigError, InvalidRequest, QueueUnavailable, ReplyDamaged
from worker.protocol import WorkRequest
from worker.protocol.state import ReplyState
from worker.queue import layout, scripts
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.node import Command
from worker.queue.connection.servers import Servers, persistently
from worker.queue.layout import ATTEMPT_ID_LENGTH, DIRECTORY, Queue, milliseconds
from worker.queue.log import Entry, events_of
from worker.queue.reader import end_overdue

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
    ) -> None:
        self.worker_id = layout.new_worker_id()
        self._model = model
        self._lease = lease
        self._retention = retention
        self._tools = layout.tool_set(tools)
        self._about = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "slots": concurrency,
            "tools": sorted(tools),
        }
        self._queue = Queue.of_model(model)
        self._servers = Servers(RedisAddress.parse(url, key))
        self._writer = LogWriter(self._servers, self._queue, retention=retention, on_closed=self._close)
        self._leases: dict[str, Lease] = {}
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        # A claim between Redis's list of our jobs and ours would look like a job that we forgot.
        self._lease_lock = asyncio.Lock()
        self._changed = asyncio.Event()
        self._background = Background(on_failure=self._give_up)
        self._draining = self._paused = self._connected = False
        self._has_subscribed = False
        self._last_fault = -math.inf
        self._pardons: list[str] = []

    @property
    def connected(self) -> bool:
        return self._connected

    async def __aenter__(self) -> Self:
        channels = [self._queue.channel("work"), self._queue.channel(f"worker:{self.worker_id}")]
        try:
            if warning := eviction_warning(await check_redis(self._servers, self._queue)):
                logger.warning(warning)
            self._background.start(
                self._servers.listen(self._queue, channels, self._note_subscription, self._hear)
            )
            # With the subscription in place first, even a death during the first job is noticed at once.
            with suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    await self._changed.wait()
            self._background.raise_failure()
            await self._renew()
            await self._list_model()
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
                async with asyncio.timeout(FLUSH_TIMEOUT):
                    await self._flush(release=not failed)
        finally:
            await self._background.stop()
            self._give_up()
            with suppress(QueueUnavailable, ConfigError):
                await persistently(lambda: self._leave(failed), LEAVE_TIMEOUT)
            await self._servers.close()

    async def claim(self) -> Job | None:
        while not self._draining:
            self._background.raise_failure()
            self._changed.clear()
            # After a fault, the next renewal finds the waiting jobs and wakes us.
            with suppress(QueueUnavailable):
                if (claimed := await self._take()) is not None:
                    if (job := await self._open(*claimed)) is not None:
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

    async def _take(self) -> tuple[Lease, bool] | None:
        """A lease on the next job, and whether that job is poison."""
        async with self._lease_lock:
            max_deaths = poison.max_deaths_to_claim([lease.deaths for lease in self._leases.values()])
            if self._paused or self._draining or max_deaths is None:
                return None
            attempt = layout.new_attempt_id(self.worker_id)
            arguments = (attempt, milliseconds(self._lease), max_deaths, self._tools)
            claimed = await self._servers.run(scripts.CLAIM, self._queue, arguments, timeout=self._lease / 2)
            if not claimed:
                return None
            reply_id, deaths, strikes, waited = claimed
            lease = self._leases[attempt] = Lease(reply_id.decode(), attempt, deaths, waited / 1000)
            return lease, poison.is_poison(deaths, strikes)

    async def _open(self, lease: Lease, poison: bool) -> Job | None:
        job = None
        try:
            if poison:
                logger.bind(reply_id=lease.reply_id).error("Given up: {} workers died with it", lease.deaths)
                await self._end(lease, "poison")
            elif await self._make_way(lease):
                job = await self._load(lease)
        finally:
            if job is None:
                self._writer.release(lease)
        return job

    async def _make_way(self, lease: Lease) -> bool:
        """Let other jobs finish before one that has to run alone. False if it cannot start here."""
        while lease.is_open and not (self._draining or self._paused):
            if len(self._leases) == 1 or not poison.must_run_alone(lease.deaths):
                return True
            self._background.raise_failure()
            self._changed.clear()
            await self._changed.wait()
        return False

    async def _load(self, lease: Lease) -> Job | None:
        reply_key, log_key = self._queue.reply_keys(lease.reply_id)
        (payload, deadline), items, (seconds, microseconds) = await self._servers.execute(
            self._queue, ("HMGET", reply_key, "request", "deadline"), ("XRANGE", log_key, "-", "+"), ("TIME",)
        )
        time_left = int(deadline) / 1e3 - int(seconds) - int(microseconds) / 1e6 if deadline else math.inf
        if payload is None or time_left <= 0:
            await self._end(lease, "lost" if payload is None else "expired")
            return None
        lease.resume_after(log := [Entry.from_stream(item) for item in items])
        try:
            history = events_of(log, lease.reply_id)
            request = WorkRequest.model_validate_json(payload)
        except ReplyDamaged:
            await self._end(lease, "lost")
            return None
        except ValidationError as error:
            lease.add(ReplyState(lease.reply_id, history).failure(InvalidRequest.from_validation(error)))
            self._writer.schedule(lease, urgent=True)
            return None
        if lease.closed:
            return None
        if deadline:
            self._deadlines[lease.attempt] = asyncio.get_running_loop().call_later(
                time_left, lease.interrupt, Interruption.EXPIRED
            )
        return RedisJob(request, history, lease, self._writer)

    async def _end(self, lease: Lease, verdict: str) -> None:
        arguments = (lease.reply_id, verdict, milliseconds(self._retention))
        await self._servers.run(scripts.END, self._queue, arguments, replies=[lease.reply_id])
        self._close(lease, None)

    def _close(self, lease: Lease, why: Interruption | None) -> None:
        if self._leases.pop(lease.attempt, None) is None:
            return
        if why is Interruption.LOST and lease.afterwards == "keep":
            logger.bind(reply_id=lease.reply_id).warning("The reply is no longer this worker's")
        if why is Interruption.LOST and time.monotonic() - self._last_fault < self._lease:
            # We were taken for dead only because we could not reach Redis.
            self._pardons.append(lease.reply_id)
        if timer := self._deadlines.pop(lease.attempt, None):
            timer.cancel()
        lease.closed = True
        lease.progress.set()
        if why is not None:
            lease.interrupt(why)
        self._changed.set()

    def _give_up(self) -> None:
        """Nothing more can be stored, so no reply may go on waiting for that."""
        for lease in list(self._leases.values()):
            self._close(lease, Interruption.LOST)
        self._connected = False
        self._changed.set()

    def _note_subscription(self) -> None:
        if self._has_subscribed:
            self._last_fault = time.monotonic()
        self._has_subscribed = True
        self._changed.set()

    def _hear(self, message: bytes) -> None:
        attempt, verdict = message[:ATTEMPT_ID_LENGTH].decode(), message[ATTEMPT_ID_LENGTH:].decode()
        if not message:
            self._changed.set()
        elif lease := self._leases.get(attempt):
            self._close(lease, _INTERRUPTIONS.get(verdict, Interruption.LOST))

    async def _keep_beating(self) -> NoReturn:
        while True:
            await asyncio.sleep(min(HEARTBEAT_INTERVAL, self._lease / 4))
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
            await self._list_model()
            with suppress(QueueUnavailable):
                await end_overdue(self._servers, self._queue)

    async def _list_model(self) -> None:
        with suppress(QueueUnavailable):
            await self._servers.run(
                scripts.DIRECTORY, DIRECTORY, (self._model, milliseconds(LISTING_LIFETIME))
            )

    async def _leave(self, failed: bool) -> None:
        if not await self._servers.run(scripts.LEAVE, self._queue, (self.worker_id, int(failed))):
            await self._servers.execute(DIRECTORY, ("ZREM", *DIRECTORY.keys, self._model))

    async def _heartbeat(self) -> None:
        server = (await self._servers.master(self._queue)).info.get("run_id", "")
        activity = "draining" if self._draining else "paused" if self._paused else "ready"
        pardons, self._pardons = self._pardons, []
        arguments: Command = (
            *(self.worker_id, milliseconds(self._lease), milliseconds(self._retention), server),
            *(
                self._model,
                activity,
                self._tools,
                json.dumps(self._about | {"tokens": self._writer.tokens}),
                *pardons,
            ),
        )
        jobs_wait, peer_is_ready, members = await self._servers.run(
            scripts.HEARTBEAT, self._queue, arguments, timeout=self._lease / 2
        )
        self.peer_is_ready = bool(peer_is_ready)
        held = {member[:ATTEMPT_ID_LENGTH].decode(): member[ATTEMPT_ID_LENGTH:] for member in members}
        for attempt in held.keys() - self._leases.keys():
            # The answer to a claim never arrived, or a failover undid a finish.
            forgotten = self._leases[attempt] = Lease(held[attempt].decode(), attempt)
            self._writer.release(forgotten)
        for lease in [lease for lease in self._leases.values() if lease.is_open]:
            if lease.attempt not in held:
                self._close(lease, Interruption.LOST)
        if jobs_wait:
            self._changed.set()

    async def _flush(self, *, release: bool) -> None:
        for lease in list(self._leases.values()):
            if release:
                self._writer.release(lease)
        for lease in list(self._leases.values()):
            await lease.wait_until(lambda: lease.is_open and lease.stored == lease.length)  # noqa: B023


def eviction_warning(info: dict[str, str]) -> str | None:
    """What to tell the operator of a server with this INFO, if it can drop our keys."""
    policy = info.get("maxmemory_policy", "noeviction")
    if policy == "noeviction" or info.get("maxmemory") == "0":
        return None
    at_risk = "jobs and replies" if policy.startswith("allkeys") else "finished replies"
    return f"Redis has maxmemory-policy {policy}, so it may drop {at_risk} when full. Set it to noeviction."
