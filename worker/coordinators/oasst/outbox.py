"""The send buffer of a socket to the server."""

import asyncio
import time
from contextlib import suppress

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

MAX_BUFFERED_BYTES = 2**20


class Outbox:
    """Frames that wait to be sent, in order. Queueing never waits, and `flush` gives back-pressure."""

    def __init__(self) -> None:
        self.closed = False
        self._frames: list[str] = []
        self._queued_bytes = 0
        self._written_bytes = 0
        self._last_write = time.monotonic()
        self._has_frames = asyncio.Event()
        self._progress = asyncio.Event()

    @property
    def quiet_for(self) -> float:
        """Seconds since the last frame went out; 0 while any is waiting."""
        return 0 if self._written_bytes < self._queued_bytes else time.monotonic() - self._last_write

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
        """Write frames in order, until cancelled or until the socket closes, which its reader reports."""
        with suppress(ConnectionClosed):
            while await self._has_frames.wait():
                self._has_frames.clear()
                batch, self._frames = self._frames, []
                await _send_together(socket, batch)
                self._written_bytes += sum(map(len, batch))
                self._last_write = time.monotonic()
                self._progress.set()


async def _send_together(socket: ClientConnection, frames: list[str]) -> None:
    """Sends frames in one system call, where `socket.send` would make one for each.

    This takes the low-level API of websockets. The relay benchmark shows that it pays: flat out, the whole
    worker spends less on a token than a bare loop that only forwards with `socket.send`.
    """
    async with socket.send_context():
        for frame in frames:
            socket.protocol.send_text(frame.encode())
        socket.transport.write(b"".join(socket.protocol.data_to_send()))
