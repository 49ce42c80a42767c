"""Frames on their way to one socket."""

import asyncio
import time
from collections import deque
from itertools import islice

from websockets.asyncio.client import ClientConnection

MAX_BUFFERED_BYTES = 2**20
_FRAMES_PER_WRITE = 256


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

    async def write_to(self, socket: ClientConnection) -> None:
        """Write frames in order, until cancelled or until the socket raises `ConnectionClosed`."""
        while await self._has_frames.wait():
            while self._frames:
                batch = list(islice(self._frames, _FRAMES_PER_WRITE))
                await _send_together(socket, batch)
                self._written_bytes += sum(len(self._frames.popleft()) for _ in batch)
                self._last_write = time.monotonic()
                self._progress.set()
            self._has_frames.clear()


async def _send_together(socket: ClientConnection, frames: list[str]) -> None:
    """In one system call, where `socket.send` would make one for each."""
    async with socket.send_context():
        for frame in frames:
            socket.protocol.send_text(frame.encode())
        socket.transport.write(b"".join(socket.protocol.data_to_send()))
