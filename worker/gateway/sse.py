"""A response of server-sent events."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Self

from aiohttp import web

from worker.gateway import metrics
from worker.gateway.bodies import Json
from worker.gateway.options import GatewayOptions

# ASCII only: some clients end a line at U+2028.
to_json = json.JSONEncoder(separators=(",", ":")).encode

HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def frame(data: Json, *, id: str | None = None, name: str | None = None) -> bytes:
    """One server-sent event. A reader that reconnects sends the last `id` back."""
    start = "" if id is None else f"id: {id}\n"
    if name is not None:
        start += f"event: {name}\n"
    return f"{start}data: {to_json(data)}\n\n".encode()


class EventStream:
    """A response that is written event by event, inside `async with`.

    Nothing is sent until the first write, so an early failure can still be a plain error response.
    A write waits while the reader is behind, so the rest of the reply stays in Redis.
    """

    def __init__(self, request: web.Request, headers: Mapping[str, str], options: GatewayOptions) -> None:
        self.response = web.StreamResponse(headers={**HEADERS, **headers})
        self.has_begun = False
        self._request = request
        self._options = options
        self._writing = asyncio.Lock()
        self._written_at = monotonic()

    async def __aenter__(self) -> Self:
        metrics.OPEN_STREAMS.inc()
        self._keeping_alive = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        metrics.OPEN_STREAMS.dec()
        self._keeping_alive.cancel()

    async def write(self, data: bytes) -> None:
        async with self._writing:
            self._written_at = monotonic()
            if not self.has_begun:
                self.has_begun = True
                await self.response.prepare(self._request)
            await self.response.write(data)

    def disconnect(self) -> None:
        if self._request.transport is not None:
            self._request.transport.close()

    async def _keep_alive(self) -> None:
        """Send comments, since proxies close a silent connection, and drop a reader that takes nothing."""
        options = self._options
        await asyncio.sleep(options.header_delay)
        with suppress(ConnectionError):
            while (transport := self._request.transport) is not None:
                silence = monotonic() - self._written_at
                if self._writing.locked() or transport.get_write_buffer_size():
                    if silence > options.reader_timeout:
                        transport.abort()
                elif not self.has_begun or silence >= options.heartbeat:
                    await self.write(b":\n\n")
                await asyncio.sleep(options.heartbeat / 2)
