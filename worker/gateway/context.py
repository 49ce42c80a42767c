"""One request, with all that its handler can do: check the key, read the body, respond or stream."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from worker.client import Client, ReplyInfo
from worker.errors import ChatWorkerError, InvalidRequest, QueueUnavailable
from worker.gateway import errors, metrics, sse
from worker.gateway.api import Api, Renderer
from worker.gateway.auth import Caller, Keyring
from worker.gateway.bodies import Json, Submission, parse_json
from worker.gateway.catalog import Catalog
from worker.gateway.options import GatewayOptions
from worker.gateway.origins import Origins
from worker.gateway.service import ReplyService
from worker.gateway.view import Update, WholeReply

Frames = Callable[[int, Update], Iterable[bytes]]
NewRenderer = Callable[[str, list[str]], Renderer]
"""Makes a request's renderer, given the model's name and the ids of the replies."""

_MAX_TRACE_HEADER_CHARS = 512


class Gateway:
    """What all requests share."""

    def __init__(self, client: Client, options: GatewayOptions) -> None:
        self.options = options
        self.origins = Origins(options)
        self.keyring = Keyring(options.keys)
        self.service = ReplyService(client, outage_timeout=options.outage_timeout)
        self.catalog = Catalog(self.service, options)
        self.resumable: set[sse.EventStream] = set()
        """The streams whose readers can go on at another gateway."""


@dataclass
class RequestContext:
    """One request to one API. A handler raises its errors, and the server passes them to `fail`."""

    request: web.Request
    gateway: Gateway
    api: Api
    reads_only_events: bool = False
    """The client looks at neither the status nor any line that is not an event."""
    headers: dict[str, str] = field(default_factory=dict)
    """Those of the response."""
    _spellings: Mapping[str, str] | None = None
    _stream: sse.EventStream | None = None

    def caller(self) -> Caller:
        """Who sent the request. Raises `Unauthorized`."""
        return self.gateway.keyring.holder_of(self.api.read_key(self.request.headers))

    async def body(self) -> Json:
        """The request's JSON. It is read only for a caller with a key, so that strangers cost nothing."""
        self.caller()
        options = self.gateway.options
        too_large = errors.BodyTooLarge(f"The body is larger than {options.max_body} bytes.")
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
            raise errors.BodyTooSlow from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise InvalidRequest("The body does not match its Content-Encoding or its length.") from None
        return parse_json(bytes(data))

    async def admit(self, submission: Submission) -> Submission:
        """The submission as the service takes it: within the caller's rights, with its model and tenant."""
        self._spellings, caller = submission.spellings, self.caller()
        model = await self.gateway.catalog.resolve(submission.model)
        caller.check_rights(submission)
        ours = {"tenant": caller.tenant, "max_open": caller.max_open, "trace": self._trace()}
        options = {"priority": min(0, caller.max_priority), **submission.options, **ours}
        return submission._replace(model=model, options=options)

    async def answer(self, submission: Submission, new_renderer: NewRenderer) -> web.StreamResponse:
        """Respond, whole or as a stream, with replies that end with this request."""
        submission = await self.admit(submission)
        async with self.gateway.service.bound_replies(submission) as ids:
            self.headers["X-Reply-Id"] = ids[0]
            renderer = new_renderer(str(submission.model), ids)
            if submission.stream:
                return await self.stream(ids, renderer.frames)
            replies = [WholeReply(with_tokens=submission.with_tokens) for _ in ids]
            await self._follow(ids, lambda index, update: replies[index].add(update))
        return self.respond(renderer.whole(replies))

    async def stream(
        self, ids: list[str], frames: Frames, *, after: str | None = None, resumable: ReplyInfo | None = None
    ) -> web.StreamResponse:
        """Respond with server-sent events: the frames for each update past the cursor `after`.

        Give `resumable` for a reply that outlives the request. Its stream begins at once if it is open, and
        just ends when the gateway stops or loses Redis, since the reader will be back.
        """
        if self.request.method == "HEAD":
            self.headers["Allow"] = "GET"
            raise errors.WrongMethod("This route takes GET.")
        self._stream = stream = sse.EventStream(self.request, self.headers, self.gateway.options)
        if resumable:
            self.gateway.resumable.add(stream)
        try:
            async with stream:
                if resumable and resumable.state != "ended":
                    await stream.write(b"retry: 1000\n\n")
                await self._follow(ids, lambda index, update: b"".join(frames(index, update)), after)
        except QueueUnavailable:
            if not (resumable and stream.has_begun):
                raise
        finally:
            self.gateway.resumable.discard(stream)
        # This status is what stops an EventSource from coming back for more.
        return stream.response if stream.has_begun else web.Response(status=204)

    def respond(self, body: Any, status: int = 200) -> web.Response:
        return web.json_response(body, status=status, headers=self.headers, dumps=sse.to_json)

    async def fail(self, error: ChatWorkerError) -> web.StreamResponse:
        """Respond with an error, which is the last event of a stream that has begun."""
        metrics.ERRORS.labels(error.code).inc()
        failure = errors.describe(error, self._spellings)
        status, body = self.api.render_error(failure)
        event = sse.frame(body, name=self.api.error_event)
        if self._stream is not None and self._stream.has_begun:
            async with self._stream:
                await self._stream.write(event)
            return self._stream.response
        self.headers |= failure.headers
        if self.reads_only_events:
            return web.Response(body=event, status=status, headers=sse.HEADERS | self.headers)
        return self.respond(body, status)

    def _trace(self) -> dict[str, str]:
        trace = {}
        for name in ("traceparent", "tracestate"):
            value = self.request.headers.get(name, "")
            if 0 < len(value) <= _MAX_TRACE_HEADER_CHARS and value.isascii():
                trace[name] = value
        return trace if "traceparent" in trace else {}

    async def _follow(
        self, ids: list[str], take: Callable[[int, Update], bytes | None], after: str | None = None
    ) -> None:
        """Give `take` the updates of all these replies as they come, and stream whatever it returns."""

        async def follow_one(index: int) -> None:
            async with aclosing(self.gateway.service.updates(ids[index], after)) as updates:
                async for update in updates:
                    if (data := take(index, update)) and self._stream is not None:
                        await self._stream.write(data)

        try:
            async with asyncio.TaskGroup() as group:
                for index in range(len(ids)):
                    group.create_task(follow_one(index))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
