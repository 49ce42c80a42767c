"""Reads many streams together, on a beat.

Waking up for one token costs more than handling it, and handling it alone costs several times as much as in
a batch, because the processor's caches have gone cold. So each socket gets a low-water mark, below which the
kernel does not call it readable. On each beat the marks are taken away for one turn of the event loop.
"""

import asyncio
import platform
import re
import socket
import sys

from aiohttp import ClientResponse

MIN_BATCHED_STREAMS = 8
"""A stream joins the batch only if so many are open. With fewer, there is little to save."""
LOW_WATER_BYTES = 2**14
"""A stream that has this much is read at once, so that batching never limits its rate."""

_KERNEL_VERSION = [int(number) for number in re.findall(r"\d+", platform.release())[:2]]
CAN_BATCH = sys.platform == "linux" and _KERNEL_VERSION >= [4, 18]
"""Other kernels do not report the bytes that are waiting when the mark is lowered."""


class Batcher:
    """The streams of one client that are read together every `interval` seconds. Call `close` at last."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._sockets: dict[ClientResponse, socket.socket] = {}
        self._beating: asyncio.Task[None] | None = None

    def __contains__(self, response: ClientResponse) -> bool:
        return response in self._sockets

    def add(self, response: ClientResponse) -> None:
        """Batch the rest of a response's body. Call `discard` before releasing the response."""
        transport = response.connection and response.connection.transport
        if transport is None or transport.is_closing():
            return
        try:
            # A descriptor of our own, since the transport can close its one at any time.
            self._sockets[response] = transport.get_extra_info("socket").dup()
        except OSError:
            return  # The process is short of descriptors.
        _set_mark(self._sockets[response], LOW_WATER_BYTES)
        # At the body's end, aiohttp gives the connection to the next request.
        response.content.on_eof(lambda: self.discard(response))
        if self._beating is None or self._beating.done():
            self._beating = asyncio.create_task(self._keep_beating())

    def discard(self, response: ClientResponse) -> None:
        if (own := self._sockets.pop(response, None)) is not None:
            with own:
                _set_mark(own, 1)

    async def close(self) -> None:
        for response in list(self._sockets):
            self.discard(response)
        if self._beating is not None:
            self._beating.cancel()
            await asyncio.wait([self._beating])

    async def _keep_beating(self) -> None:
        loop = asyncio.get_running_loop()
        while self._sockets:
            # By the clock, so that a pool's servers give one batch, and the log's writer is ready for it.
            next_beat = (round(loop.time() / self._interval) + 1) * self._interval
            await asyncio.sleep(next_beat - loop.time())
            for each in self._sockets.values():
                _set_mark(each, 1)
            await asyncio.sleep(0)
            for each in self._sockets.values():
                _set_mark(each, LOW_WATER_BYTES)


def _set_mark(connected: socket.socket, size: int) -> None:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
