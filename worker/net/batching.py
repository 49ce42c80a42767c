"""Reads many streams together, on a beat.

Waking up for one token costs more than handling it, and handling it alone costs several times as much as in
a batch, because the processor's caches have gone cold. So the event loop stops watching a batched stream.
On each beat, one system call finds the sockets that have something, and that is passed on to aiohttp.
"""

import asyncio
import selectors
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, thread_time
from typing import cast

from aiohttp import ClientResponse

MIN_BATCHED_STREAMS = 8
"""A stream joins the batch only if so many are open. With fewer, there is little to save."""
MAX_READ_BYTES = 2**16
"""For one stream and beat. That is hundreds of tokens, so batching does not limit a model's rate."""
STOP_AT_LOAD, RESUME_AT_LOAD = 0.55, 0.45
"""Shares of a core. A busy loop finds many streams ready at each turn anyway, so a beat only delays them."""
LOAD_PERIOD = 0.5
CAN_BATCH = sys.platform != "win32"
"""There, pausing a transport leaves a read under way."""


@dataclass(slots=True)
class _Stream:
    """A batched response's connection."""

    response: ClientResponse
    transport: asyncio.Transport
    socket: socket.socket
    """A descriptor of our own, since the transport can close its one at any time."""
    paused_after: int = -1
    """How many bytes of the body had come when we paused the transport."""

    @property
    def is_held(self) -> bool:
        """Whether the pause is ours. Once more has come, it can be aiohttp's, for a reader that is behind."""
        return self.response.content.total_bytes == self.paused_after


class Batcher:
    """The streams of one client that are read together every `interval` seconds. Call `close` at last."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._streams: dict[ClientResponse, _Stream] = {}
        self._selector: selectors.BaseSelector | None = None
        self._beating: asyncio.Task[None] | None = None
        self._is_busy = False
        self._measured_at, self._cpu_time = monotonic(), thread_time()

    def defer(self, response: ClientResponse) -> None:
        """Leave a response's next read to the beat. Call `discard` before releasing the response."""
        if (now := monotonic()) > self._measured_at + LOAD_PERIOD:
            self._measure_load(now)
        if self._is_busy:
            return
        if (stream := self._streams.get(response) or self._add(response)) and stream.transport.is_reading():
            stream.transport.pause_reading()
            stream.paused_after = response.content.total_bytes

    def discard(self, response: ClientResponse) -> None:
        """Give a response back to the event loop."""
        if (stream := self._streams.pop(response, None)) and self._selector:
            self._selector.unregister(stream.socket)
            stream.socket.close()
            if stream.is_held:
                stream.transport.resume_reading()

    async def close(self) -> None:
        self._discard_all()
        if self._selector is not None:
            self._selector.close()
            self._selector = None
        if self._beating is not None:
            self._beating.cancel()
            await asyncio.wait([self._beating])

    def _measure_load(self, now: float) -> None:
        before, self._cpu_time = self._cpu_time, thread_time()
        load, self._measured_at = (self._cpu_time - before) / (now - self._measured_at), now
        self._is_busy = load > (RESUME_AT_LOAD if self._is_busy else STOP_AT_LOAD)
        if self._is_busy:
            self._discard_all()

    def _discard_all(self) -> None:
        for response in list(self._streams):
            self.discard(response)

    def _add(self, response: ClientResponse) -> _Stream | None:
        transport = response.connection and response.connection.transport
        # Only its own transport can decrypt a stream.
        if transport is None or transport.is_closing() or transport.get_extra_info("sslcontext"):
            return None
        try:
            self._selector = self._selector or selectors.DefaultSelector()
            stream = _Stream(response, transport, transport.get_extra_info("socket").dup())
            self._selector.register(stream.socket, selectors.EVENT_READ, stream)
        except OSError:
            return None  # The process is short of descriptors.
        stream.socket.setblocking(False)
        self._streams[response] = stream
        # At the body's end, aiohttp gives the connection to the next request.
        response.content.on_eof(lambda: self.discard(response))
        if self._beating is None or self._beating.done():
            self._beating = asyncio.create_task(self._keep_beating(self._selector))
        return self._streams.get(response)

    async def _keep_beating(self, selector: selectors.BaseSelector) -> None:
        loop = asyncio.get_running_loop()
        while self._streams:
            # By the clock, so that a pool's servers give one batch, and the log's writer is ready for it.
            next_beat = (round(loop.time() / self._interval) + 1) * self._interval
            await asyncio.sleep(next_beat - loop.time())
            for key, _ in selector.select(0):
                self._read(key.data)

    def _read(self, stream: _Stream) -> None:
        """The event loop deals with anything unusual: an end, an error, or a reader that is behind."""
        data = b""
        if stream.is_held and not stream.transport.is_closing():
            with suppress(OSError):
                data = stream.socket.recv(MAX_READ_BYTES)
        if data:
            stream.transport.resume_reading()
            cast(asyncio.Protocol, stream.transport.get_protocol()).data_received(data)
        else:
            self.discard(stream.response)
