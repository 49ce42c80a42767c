"""The interface between a worker and wherever its jobs come from."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import Protocol, Self

from worker.interface import Route
from worker.protocol import Event, WorkRequest
from worker.protocol.decisions import Decision


class Interruption(Enum):
    """Why a reply has to stop early."""

    CANCELLED = "cancelled"
    EXPIRED = "expired"
    LOST = "lost"
    """Released, taken over or disconnected: nothing more can be sent."""


class Slots:
    """A worker's room for replies. It may pass `size` by `margin`, but only to take another worker's."""

    def __init__(self, size: int, margin: int = 0) -> None:
        self.size = size
        self.margin = margin
        self.used = 0
        self.on_release: Callable[[], None] = lambda: None
        self._released = asyncio.Event()

    def release(self) -> None:
        self.used -= 1
        self._released.set()
        self.on_release()

    async def wait_until_fewer_than(self, count: int) -> None:
        """Wait until fewer slots than that are in use."""
        while self.used >= count:
            self._released.clear()
            await self._released.wait()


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
    pause_for: Collection[str]
    """The types of the requests that its user can be asked. Empty where a reply cannot pause."""
    decisions: Mapping[int, Decision]
    """What had been decided when it was claimed, by the numbers of the requests."""

    @property
    def route(self) -> Route | None:
        """Where its conversation last ran, if the coordinator keeps track of that."""
        ...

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

    async def release(self, *, force: bool = False) -> bool:
        """Hand the job to another worker, which interrupts it as lost. False if it stays here for now.

        While the worker drains, a job leaves only for a peer that has room, so ask again later.
        With `force` it goes back to the queue even then. If its last event is `paused`, it waits there
        until one of its pending requests is decided.
        """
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

    async def claim_within(self, slots: Slots) -> Job | None:
        """As `claim`, but it also waits for room. A coordinator may override it to claim several at once."""
        await slots.wait_until_fewer_than(slots.size)
        return await self.claim()

    def drain(self) -> None:
        """Wind down for good. Keep claiming until `None`: some jobs cannot be refused safely."""
        ...

    def pause(self) -> None:
        """The backend is down: let new work go to other workers until `resume`. Safe to repeat."""
        ...

    def resume(self) -> None: ...

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...
