"""Frames on their way to one socket."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

MAX_BUFFERED_BYTES = 2**20


class Outbox:
    def __init__(self) -> None:
        self.closed = False
        self._frames: deque[str] = deque()
        self._queued_bytes = 0
        self._written_bytes = 0
        self._last_write = time.monotonic()
        self._has_frames = asyncio.Event()
        self._progress = asyncio.Event()

    @property
    def quiet_for(self) -> float:
        """Seconds since the last frame went out; 0 while any is waiting."""
        return 0 if self._frames else time.monotonic() - self._last_write

    def put(self, frame: str) -> None:
        self._frames.append(frame)
        self._queued_bytes += len(frame)
        self._has_frames.set()

    async def flush(self, *, leaving: int = 0) -> bool:
        """Wait until all but `leaving` bytes of what is queued now are written. False if it closed first."""
        goal = self._queued_bytes - leaving
        while self._written_bytes < goal and not self.closed:
            self._progress.clear()
            await self._progress.wait()
        return self._written_bytes >= goal

    def close(self) -> None:
        self.closed = True
        self._progress.set()

    async def write_to(self, send: Callable[[str], Awaitable[None]]) -> None:
        """Write frames in order, until cancelled or until `send` raises."""
        while await self._has_frames.wait():
            while self._frames:
                await send(self._frames[0])
                self._written_bytes += len(self._frames.popleft())
                self._last_write = time.monotonic()
                self._progress.set()
            self._has_frames.clear()
