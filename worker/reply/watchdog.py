"""Ends a wait for a backend that has gone silent, without setting a timer for every token."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic

from worker.errors import BackendTimeout


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """How long a reply waits for its backend, in seconds."""

    first_token: float = 120.0
    stall: float = 60.0
    retry: float = 30.0
    """How long a backend may keep failing without a new token."""
    first_retry: float = 0.05


class Watchdog:
    """Times the waits of one stream: `first_token` seconds until it `has_begun`, and `stall` after that."""

    def __init__(self, first_token: float, stall: float) -> None:
        self.waiting_since: float | None = monotonic()
        """Set it to `None` while busy with anything but the backend."""
        self.has_begun = False
        self._first_token = first_token
        self._stall = stall

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Raises `BackendTimeout` out of its block."""
        try:
            async with asyncio.timeout(None) as alarm:
                self._look_after(self._first_token, alarm)
                try:
                    yield
                finally:
                    self._timer.cancel()
        except TimeoutError:
            if not alarm.expired():
                raise BackendTimeout("The backend timed out.") from None
            if self.has_begun:
                raise BackendTimeout(f"The backend sent nothing for {self._stall:g} s.") from None
            raise BackendTimeout(f"The backend sent no first token within {self._first_token:g} s.") from None

    # Not closures: one that names itself is a cycle, which only the garbage collector can free.

    def _look_after(self, seconds: float, alarm: asyncio.Timeout) -> None:
        self._timer = asyncio.get_running_loop().call_later(min(seconds, self._stall), self._look, alarm)

    def _look(self, alarm: asyncio.Timeout) -> None:
        waited = 0 if self.waiting_since is None else monotonic() - self.waiting_since
        left = (self._stall if self.has_begun else self._first_token) - waited
        if left > 0:
            self._look_after(left, alarm)
        else:
            alarm.reschedule(asyncio.get_running_loop().time())
