"""One request, with what its handler needs of the gateway."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from worker.client import Client, Reply
from worker.errors import ChatWorkerError, InvalidRequest
from worker.gateway import errors, metrics, sse
from worker.gateway.auth import ANYONE, Caller, Keyring
from worker.gateway.bodies import Json, Submission, parse_json
from worker.gateway.catalog import Catalog
from worker.gateway.errors import BodyTooLarge, BodyTooSlow, Forbidden, Unauthorized
from worker.gateway.limiter import CallLimiter
from worker.gateway.options import GatewayOptions
from worker.gateway.origins import Origins
from worker.gateway.service import ReplyService
from worker.gateway.sse import EventStream

_MAX_TRACE_HEADER_CHARS = 512


class Gateway:
    """What all requests share."""

    def __init__(self, client: Client, options: GatewayOptions) -> None:
        self.client = client
        self.options = options
        self.origins = Origins(options)
        self.keyring = Keyring(options.keys)
        self.limiter = CallLimiter()
        self.catalog = Catalog(client, self.limiter, options)
        self.service = ReplyService(client, self.limiter, outage_timeout=options.outage_timeout)
        self.resumable: set[asyncio.BaseTransport] = set()
        """Connections whose readers can go on at another gateway."""


@dataclass
class RequestContext:
    request: web.Request
    gateway: Gateway
    for_tgi: bool = False
    """Errors take TGI's shape."""
    reads_only_events: bool = False
    """The client looks at neither the status nor any line that is not an event."""
    submission: Submission | None = None
    headers: dict[str, str] = field(default_factory=dict)
    events: EventStream | None = None

    def caller(self) -> Caller:
        """Raises `Unauthorized`."""
        if not self.gateway.options.keys:
            return ANYONE
        scheme, _, secret = self.request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (key := self.gateway.keyring.holder_of(secret.strip())) is None:
            raise Unauthorized
        return key

    def require_operator(self) -> None:
        if not self.caller().operator:
            raise Forbidden("Only an operator's key sees the fleet.")

    @property
    def trace(self) -> dict[str, str]:
        given = {name: self.request.headers.get(name, "") for name in ("traceparent", "tracestate")}
        usable = {
            name: value
            for name, value in given.items()
            if 0 < len(value) <= _MAX_TRACE_HEADER_CHARS and value.isascii()
        }
        return usable if "traceparent" in usable else {}

    async def body(self) -> Json:
        """Read only for a caller with a key, so that strangers cost nothing."""
        self.caller()
        options = self.gateway.options
        too_large = BodyTooLarge(f"The body is larger than {options.max_body} bytes.")
        if (self.request.content_length or 0) > options.max_body:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(options.body_timeout):
                # Not `request.read()`, which keeps the bytes for as long as a stream is open.
                async for chunk in self.request.content.iter_any():
                    data += chunk
                    if len(data) > options.max_body:
                        raise too_large
        except TimeoutError:
            raise BodyTooSlow from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise InvalidRequest("The body does not match its Content-Encoding or its length.") from None
        return parse_json(bytes(data))

    @asynccontextmanager
    async def bound_replies(self, submission: Submission) -> AsyncIterator[tuple[str, list[Reply]]]:
        """The model, and replies that end with this request."""
        self.submission = submission
        model = await self.gateway.catalog.resolve(submission.model)
        async with self.gateway.service.bound_replies(
            submission, self.caller(), model, self.trace
        ) as replies:
            self.headers["X-Reply-Id"] = replies[0].id
            yield model, replies

    def open_stream(self) -> EventStream:
        self.events = EventStream(self.request, self.headers, self.gateway.options)
        return self.events

    def respond(self, body: Any, status: int = 200) -> web.Response:
        return web.json_response(body, status=status, headers=self.headers, dumps=sse.to_json)

    async def fail(self, error: ChatWorkerError) -> web.StreamResponse:
        metrics.ERRORS.labels(error.code).inc()
        if self.submission is not None:
            error.args = (self.submission.respell(str(error)),)
        failure = errors.describe(error, for_tgi=self.for_tgi)
        if self.events is not None and self.events.has_begun:
            async with self.events:
                await self.events.write(sse.frame(failure.body))
            return self.events.response
        self.headers |= failure.headers
        if self.reads_only_events:
            headers = {**sse.HEADERS, **self.headers}
            return web.Response(body=sse.frame(failure.body), status=failure.status, headers=headers)
        return self.respond(failure.body, failure.status)
