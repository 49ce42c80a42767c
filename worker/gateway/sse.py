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


def frame(data: Json, event_id: str | None = None) -> bytes:
    start = "" if event_id is None else f"id: {event_id}\n"
    return f"{start}data: {to_json(data)}\n\n".encode()


class EventStream:
    """Nothing is sent until the first write, so an early failure can still be a plain error response.

    A write waits while the reader is behind, so the rest of the reply stays in Redis.
    """

    def __init__(self, request: web.Request, headers: Mapping[str, str], options: GatewayOptions) -> None:
        self.response = web.StreamResponse(headers={**HEADERS, **headers})
        self.has_begun = False
        self._request = request
        self._options = options
        self._turn = asyncio.Lock()
        self._written_at = monotonic()

    async def __aenter__(self) -> Self:
        metrics.OPEN_STREAMS.inc()
        self._keeper = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        metrics.OPEN_STREAMS.dec()
        self._keeper.cancel()

    async def write(self, data: bytes) -> None:
        async with self._turn:
            self._written_at = monotonic()
            if not self.has_begun:
                self.has_begun = True
                await self.response.prepare(self._request)
            await self.response.write(data)

    async def _keep_alive(self) -> None:
        """Proxies close a silent connection, and a reader that takes nothing would hold one for good."""
        options = self._options
        await asyncio.sleep(options.header_delay)
        with suppress(ConnectionError):
            while (transport := self._request.transport) is not None:
                silence = monotonic() - self._written_at
                if self._turn.locked() or transport.get_write_buffer_size():
                    if silence > options.reader_timeout:
                        transport.abort()
                elif not self.has_begun or silence >= options.heartbeat:
                    await self.write(b":\n\n")
                await asyncio.sleep(options.heartbeat / 2)
