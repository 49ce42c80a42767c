"""Keeps a worker's slots full while its backend is up, and winds down without losing a reply."""

import asyncio
from typing import NoReturn

from loguru import logger

from worker._util.background import Background
from worker.coordinators.base import Coordinator, Slots
from worker.reply.run import ReplyRun, ReplyServices
from worker.telemetry import metrics

GRACE_PERIOD = 3.0
HANDOVER_INTERVAL = 0.025
"""A drain offers one reply at a time, so that none pauses while its successor reads all the others' logs."""
PROBE_INTERVAL = 1.0
MAX_FAILED_PROBES = 3
"""Replies that still stream stay until so many probes in a row have failed. One may only mean load."""


class Runner:
    """A worker's main loop: claims jobs while it has free slots, and runs a reply for each.

    It runs up to `margin` more, to take the replies of a worker that is gone.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        services: ReplyServices,
        *,
        concurrency: int,
        drain_timeout: float,
        grace: float = GRACE_PERIOD,
        margin: int = 0,
    ) -> None:
        self._coordinator = coordinator
        self._services = services
        self._monitor = services.monitor
        self._monitor.on_probe = self._follow_backend
        self._drain_timeout = drain_timeout
        self._grace = min(grace, drain_timeout)
        self._slots = Slots(concurrency, margin)
        self._replies: set[ReplyRun] = set()
        self._failed_probes = 0
        self._draining = False
        self._over = asyncio.Event()
        self._background = Background(on_failure=self._over.set)

    @property
    def is_ready(self) -> bool:
        """Whether it takes jobs, once it has a free slot."""
        return self._coordinator.connected and self._monitor.is_up and not self._draining

    async def run(self) -> None:
        """Serve until drained. Raises `ConfigError` or `FatalError` when the worker has to exit."""
        metrics.SLOTS.set(self._slots.size)
        metrics.BACKEND_UP.set_function(lambda: self._monitor.is_up)
        metrics.CONNECTED.set_function(lambda: self._coordinator.connected)
        self._background.start(self._serve())
        self._background.start(self._keep_probing())
        try:
            await self._over.wait()
        finally:
            self._over.set()
            await self._background.stop()
        self._background.raise_failure()

    def drain(self) -> None:
        """Stop claiming, and end `run` once no reply is left here. A second call ends it at once."""
        if self._draining or self._over.is_set():
            self._over.set()
            return
        logger.info("Draining {} replies", len(self._replies))
        self._draining = True
        self._coordinator.drain()
        self._background.start(self._wind_down())

    async def _serve(self) -> None:
        while (job := await self._coordinator.claim_within(self._slots)) is not None:
            self._slots.used += 1
            reply = ReplyRun(self._services, job)
            self._replies.add(reply)
            self._background.start(self._run_reply(reply))
        if not self._draining:  # The coordinator was told to stop.
            self.drain()
        await self._slots.wait_until_fewer_than(1)
        self._over.set()

    async def _run_reply(self, reply: ReplyRun) -> None:
        await reply.run()
        self._replies.remove(reply)
        self._slots.release()

    async def _wind_down(self) -> None:
        await asyncio.sleep(self._grace)
        self._background.start(self._keep_offering())
        await asyncio.sleep(self._drain_timeout - self._grace)
        logger.warning("Stopping with {} replies unfinished: --drain-timeout has passed", len(self._replies))
        self._over.set()

    async def _keep_offering(self) -> None:
        """Offer each reply to the other workers in turn. One that none has room for goes on streaming."""
        offers: dict[ReplyRun, asyncio.Task[None]] = {}
        while True:
            for reply in list(self._replies):
                # An offer lasts until the reply's running tools have answered.
                if reply in self._replies and (reply not in offers or offers[reply].done()):
                    offers[reply] = self._background.start(reply.hand_over())
                    await asyncio.sleep(HANDOVER_INTERVAL)
            await asyncio.sleep(HANDOVER_INTERVAL)

    async def _keep_probing(self) -> NoReturn:
        while True:
            await asyncio.sleep(PROBE_INTERVAL)
            self._failed_probes += 1  # `_follow_backend` takes that back unless the probe fails.
            await self._monitor.probe()

    def _follow_backend(self) -> None:
        """Take jobs only while the backend is up. While it is down, move replies to a peer that is ready."""
        if self._monitor.is_up:
            self._failed_probes = 0
            self._coordinator.resume()
            return
        self._coordinator.pause()
        for reply in self._replies if self._coordinator.peer_is_ready else ():
            if reply.is_retrying or (self._failed_probes >= MAX_FAILED_PROBES and not reply.is_calling):
                self._background.start(reply.hand_over(force=True))
