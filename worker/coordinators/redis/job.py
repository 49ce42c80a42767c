"""A claimed job, as the reply pipeline sees it."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field

from worker.coordinators.base import Interruption, Job
from worker.coordinators.redis.lease import Lease
from worker.coordinators.redis.writer import LogWriter
from worker.errors import JobLost
from worker.interface import Route
from worker.protocol import (
    AttemptStarted,
    Event,
    Final,
    PausedResponse,
    ReasoningResponse,
    TokenResponse,
    WorkRequest,
)
from worker.queue.records import StoredRequest, parse_decisions

MAX_UNSTORED_EVENTS = 1024


@dataclass(eq=False)
class RedisJob(Job):
    """A job whose events go to its log in Redis, through its lease and the worker's writer."""

    request: WorkRequest
    history: Sequence[Event]
    _stored: InitVar[StoredRequest]
    waited: float
    _lease: Lease
    _writer: LogWriter
    _is_draining: Callable[[], bool]
    _kinds_shown: set[str] = field(default_factory=set)
    can_reset = True

    def __post_init__(self, stored: StoredRequest) -> None:
        self.birth, self.pause_for = stored.birth, stored.pause_for
        self.decisions = parse_decisions(stored.decisions)

    @property
    def route(self) -> Route | None:
        return self._lease.turn.route if self._lease.turn else None

    async def send(self, event: Event) -> None:
        lease = self._lease
        if lease.state != "open":
            return
        lease.add(event, commit=type(event) is PausedResponse)  # A failover is not to undo a pause.
        if isinstance(event, TokenResponse):
            self._writer.tokens += event.generated
        elif isinstance(event, AttemptStarted):
            self._writer.schedule_later(lease)  # No reader is shown it.
            return
        self._writer.schedule(lease, urgent=self._is_awaited(event))
        if lease.length - lease.stored > MAX_UNSTORED_EVENTS:
            await lease.wait_until(lambda: lease.length - lease.stored <= MAX_UNSTORED_EVENTS)

    def _is_awaited(self, event: Event) -> bool:
        """Whether to write at once, as for the first reasoning, the first text and the final."""
        if event.type in self._kinds_shown:
            return False
        if isinstance(event, TokenResponse | ReasoningResponse) and event.text:
            self._kinds_shown.add(event.type)
            return True
        return isinstance(event, Final)

    async def commit(self, event: Event) -> None:
        lease = self._lease
        if lease.state == "open":
            lease.add(event, commit=True)
            number = lease.length
            self._writer.schedule(lease, urgent=True)
            await lease.wait_until(lambda: lease.stored >= number)
            if lease.stored >= number:
                return
        raise JobLost("This worker no longer holds the job.")

    async def interrupted(self) -> Interruption:
        return await self._lease.interrupted()

    async def release(self, *, force: bool = False) -> bool:
        if force or not self._is_draining():
            self._writer.release(self._lease)
            return True
        await self._writer.offer(self._lease)
        return self._lease.state == "closed"
