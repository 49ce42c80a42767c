"""A claimed job, as the reply pipeline sees it."""

from collections.abc import Sequence

from worker.coordinators.base import Interruption, Job
from worker.coordinators.redis.writer import Lease, LogWriter
from worker.errors import JobLost
from worker.protocol import (
    Event,
    Final,
    ReasoningResponse,
    TokenResponse,
    WorkRequest,
)

MAX_UNSTORED_EVENTS = 1024


class RedisJob(Job):
    can_reset = True
    birth = ""

    def __init__(
        self, request: WorkRequest, history: Sequence[Event], lease: Lease, writer: LogWriter
    ) -> None:
        self.waited = lease.waited
        self.request = request
        self.history = history
        self._lease = lease
        self._writer = writer
        self._kinds_shown: set[str] = set()

    async def send(self, event: Event) -> None:
        lease = self._lease
        if not lease.is_open:
            return
        lease.add(event)
        if isinstance(event, TokenResponse):
            self._writer.tokens += event.generated
        self._writer.schedule(lease, urgent=self._is_awaited(event))
        if lease.length - lease.stored > MAX_UNSTORED_EVENTS:
            await lease.wait_until(lambda: lease.length - lease.stored <= MAX_UNSTORED_EVENTS)

    def _is_awaited(self, event: Event) -> bool:
        """The first reasoning, the first text and the end go out without waiting for other writes."""
        if event.type in self._kinds_shown:
            return False
        if isinstance(event, TokenResponse | ReasoningResponse) and event.text:
            self._kinds_shown.add(event.type)
            return True
        return isinstance(event, Final)

    async def commit(self, event: Event) -> None:
        lease = self._lease
        if lease.is_open:
            lease.add(event)
            number = lease.committed = lease.length
            self._writer.schedule(lease, urgent=True)
            await lease.wait_until(lambda: lease.stored >= number)
            if lease.stored >= number:
                return
        raise JobLost("This worker no longer holds the job.")

    async def interrupted(self) -> Interruption:
        await self._lease.interrupted.wait()
        return self._lease.interruption or Interruption.LOST

    async def release(self) -> bool:
        self._writer.release(self._lease)
        self._lease.interrupt(Interruption.LOST)
        return True
