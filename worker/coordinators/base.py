"""The interface between a worker and wherever its jobs come from."""

from collections.abc import Sequence
from enum import Enum
from typing import Protocol, Self

from worker.protocol import Event, WorkRequest


class Interruption(Enum):
    """Why a reply has to stop early."""

    CANCELLED = "cancelled"
    EXPIRED = "expired"
    LOST = "lost"
    """Released, taken over or disconnected: nothing more can be sent."""


class Job(Protocol):
    """A request that this worker has claimed, and the place where its events go."""

    request: WorkRequest
    history: Sequence[Event]
    """What earlier workers logged. Empty unless the job was taken over."""
    waited: float
    """How many seconds it spent in the queue, as far as that is known."""
    birth: str
    """What tells it from an earlier job with the same id. Empty if its id can never have been used before."""
    can_reset: bool
    """Whether its reader can be told to discard the text so far."""

    async def send(self, event: Event) -> None:
        """Queue an event, waiting only while the buffer is full.

        The event is queued before any wait, so cancelling the wait does not lose it. After the final
        event, or once the job is lost, events are discarded.
        """
        ...

    async def commit(self, event: Event) -> None:
        """Send an event, and return once it is stored upstream. Raises `JobLost` if it never will be."""
        ...

    async def interrupted(self) -> Interruption:
        """Wait until the reply should stop early."""
        ...

    async def release(self) -> bool:
        """Hand the job to another worker, which interrupts it as lost. False: it must finish here."""
        ...


class Coordinator(Protocol):
    """A source of jobs.

    Leaving its `async with` block flushes what was sent, within a bounded time, and settles any unfinished
    job as well as that kind of upstream allows.
    """

    peer_is_ready: bool = False
    """While this worker is paused, whether another one could take its jobs."""

    @property
    def connected(self) -> bool: ...

    async def claim(self) -> Job | None:
        """Wait for a job; `None` once drained. Call it only with room to start one.

        A job that cannot be parsed is answered with an error here, and is never returned. Safe to
        cancel. Raises `ConfigError` or `FatalError` when the worker has to exit.
        """
        ...

    def drain(self) -> None:
        """Wind down for good. Keep claiming until `None`: some jobs cannot be refused safely."""
        ...

    def pause(self) -> None:
        """The backend is down: let new work go to other workers until `resume`. Safe to repeat."""
        ...

    def resume(self) -> None: ...

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...
