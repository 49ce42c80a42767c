"""A response of server-sent events."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Self, cast

import pydantic_core
from aiohttp import web
from aiohttp.http import StreamWriter

from worker._util.background import Background
from worker.gateway import metrics
from worker.gateway.bodies import Json
from worker.gateway.options import GatewayOptions

# ASCII only: some clients end a line at U+2028.
to_json = json.JSONEncoder(separators=(",", ":")).encode

MAX_BYTES_BETWEEN_WAITS = 2**16
HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def frame(data: Json, *, id: str | None = None, name: str | None = None) -> bytes:
    """One server-sent event. A reader that reconnects sends the last `id` back."""
    event = b"data: %b\n\n" % pydantic_core.to_json(data, ensure_ascii=True)
    if name is not None:
        event = b"event: %b\n%b" % (name.encode(), event)
    return event if id is None else b"id: %b\n%b" % (id.encode(), event)


class FrameTemplate:
    """Makes frames that differ only in one string, for a fraction of what `frame` costs for each token.

    In `data`, that string is the last empty one.
    """

    __slots__ = ("_after", "_before")

    def __init__(self, data: Json) -> None:
        self._before, self._after = frame(data).rsplit(b'""', 1)

    def fill(self, text: str) -> bytes:
        return self._before + pydantic_core.to_json(text, ensure_ascii=True) + self._after


class Outbox:
    """Sends what all of a gateway's streams have written, at the next turn of the event loop.

    Events that arrive together then leave in one system call for each stream. Those calls also cost less
    in a row than between the renderings, since each can hand the core to the reader.
    """

    def __init__(self) -> None:
        self._streams: list[EventStream] = []
        self._sending = Background()

    def add(self, stream: "EventStream") -> None:
        if not self._streams:
            self._sending.start(self._send())
        self._streams.append(stream)

    async def _send(self) -> None:
        streams, self._streams = self._streams, []
        for stream in streams:
            await stream.flush()


class _LateHeaders(web.StreamResponse):
    """A response whose headers leave with its first event, in one packet."""

    _send_headers_immediately = False


class EventStream:
    """A response that is written event by event, inside `async with`.

    Nothing is sent until the first write, so an early failure can still be a plain error response.
    A write waits while the reader is behind, so the rest of the reply stays in Redis. Several tasks may write
    at once.
    """

    def __init__(
        self, request: web.Request, headers: Mapping[str, str], options: GatewayOptions, outbox: Outbox
    ) -> None:
        self.response: web.StreamResponse = _LateHeaders(headers={**HEADERS, **headers})
        self.has_begun = False
        self._request = request
        self._writer = cast(StreamWriter, request.writer)
        self._options = options
        self._outbox = outbox
        self._unsent = b""
        self._bytes_since_wait = 0
        self._written_at = monotonic()
        self._next_check: asyncio.TimerHandle | asyncio.Task[None]

    async def __aenter__(self) -> Self:
        metrics.OPEN_STREAMS.inc()
        self._check_in(self._options.header_delay)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        metrics.OPEN_STREAMS.dec()
        self._next_check.cancel()
        await self.flush()

    async def write(self, data: bytes) -> None:
        self._written_at = monotonic()
        if not self.has_begun:
            self.has_begun = True
            await self.response.prepare(self._request)  # This never waits, so no other write gets ahead.
            self.response.headers.clear()  # The writer has their bytes, and they take 2 kB.
        if not self._unsent:
            self._outbox.add(self)
        self._unsent += data
        self._bytes_since_wait += len(data)
        if self._bytes_since_wait > MAX_BYTES_BETWEEN_WAITS:
            self._bytes_since_wait = 0
            await self.flush()
            await self._writer.drain()

    async def flush(self) -> None:
        """Hand what was written to the connection, without waiting for the reader."""
        data, self._unsent = self._unsent, b""
        try:
            if data:
                await self._writer.write(data, drain=False)
        except ConnectionError:
            pass  # aiohttp cancels the handler of a connection that has closed.

    def disconnect(self) -> None:
        if self._request.transport is not None:
            self._request.transport.close()

    def _check_in(self, delay: float) -> None:
        # A timer, since a task for each of thousands of streams would cost megabytes.
        self._next_check = asyncio.get_running_loop().call_later(delay, self._check)

    def _check(self) -> None:
        """Send a comment, since proxies close a silent connection, or drop a reader that takes nothing."""
        transport, options = self._request.transport, self._options
        if transport is None:
            return
        silence = monotonic() - self._written_at
        is_behind = transport.get_write_buffer_size() > 0
        if is_behind and silence > options.reader_timeout:
            transport.abort()
        elif not is_behind and (not self.has_begun or silence >= options.heartbeat):
            self._next_check = asyncio.create_task(self._send_comment())
        else:
            self._check_in(options.heartbeat / 2)

    async def _send_comment(self) -> None:
        with suppress(ConnectionError):
            await self.write(b":\n\n")
            self._check_in(self._options.heartbeat / 2)
