"""One request, with all that its handler can do: check the key, submit, respond or stream."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, nullcontext
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from aiohttp import web

from worker._util.together import run_together
from worker.client import ReplyInfo
from worker.errors import ChatWorkerError, QueueUnavailable
from worker.gateway import errors, metrics, sse
from worker.gateway.api import Api, Renderer
from worker.gateway.auth import Caller, keys_in
from worker.gateway.bodies import Json, Submission
from worker.gateway.fallback import Dispatch, ForModel, Queued, rename
from worker.gateway.intake import Intake
from worker.gateway.shared import Gateway
from worker.gateway.view import Update, WholeReply

Frames = Callable[[int, Update], Iterable[bytes]]
NewRenderer = Callable[[str, list[str]], Renderer]
"""Makes a request's renderer, given the model's name and the ids of the replies."""
Parse = Callable[[Json], tuple[Submission, NewRenderer]]
_Take = Callable[[int, Update], Iterable[bytes] | None]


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
    spellings: Mapping[str, str] | None = None
    """The caller's names for our fields, once its body has been read."""
    error_frames: Callable[[ChatWorkerError], bytes] | None = None
    """Renders an error within a stream, where that is more than one event with the error's body."""
    _stream: sse.EventStream | None = None

    def caller(self) -> Caller:
        """Who sent the request. Raises `Unauthorized`."""
        return self.gateway.keyring.holder_of(*keys_in(self.request.headers))

    async def submit(self, parse: Callable[[Json], Submission], *, may_repeat: bool) -> ReplyInfo:
        """Queue the one reply that the body asks for, which outlives this request.

        Give `may_repeat` if the request has an idempotency key.
        """
        with Intake(self.gateway, self.request, self.caller(), may_repeat=may_repeat) as intake:
            submission = await intake.read(parse)
            self.spellings = submission.spellings
            submission = await intake.admit(submission)
            async with AsyncExitStack() as stack:
                queued = await Dispatch(self.gateway, self.caller(), stack, bound=False).detached(submission)
                return await self.gateway.service.info(queued.ids[0])

    async def attach(
        self, submission: Submission, intake: Intake, connection: AsyncExitStack, for_model: ForModel = rename
    ) -> Queued:
        """Queue an admitted submission, whose replies are cancelled if `connection` exits with an error."""
        dispatch = Dispatch(self.gateway, self.caller(), connection, bound=True, for_model=for_model)
        while_waiting = self._open_stream if submission.stream and self.api.names_model else nullcontext
        queued = await dispatch.attached(submission, while_waiting, may_keep=intake.is_small)
        self.headers |= {"X-Reply-Id": queued.ids[0], "X-Model": quote(queued.model, safe="/:@+ ")}
        return queued

    async def answer(self, parse: Parse) -> web.StreamResponse:
        """Respond, whole or as a stream, with the replies that the body asks for. They end with this request.

        The body is read only for a caller with a key, so that strangers cost nothing.
        """
        with Intake(self.gateway, self.request, self.caller()) as intake:
            submission, new_renderer = await intake.read(parse)
            self.spellings = submission.spellings
            submission = await intake.admit(submission)
            async with AsyncExitStack() as connection:
                model, ids = await self.attach(submission, intake, connection)
                renderer = new_renderer(model, ids)
                # A reply can take minutes, for which thousands of requests must not each keep their body.
                submission = submission._replace(inputs=(), options={})
                del new_renderer
                if not submission.echoes:
                    intake.release()
                if submission.stream:
                    return await self.stream(ids, renderer.frames)
                replies = [
                    WholeReply(with_tokens=submission.with_tokens, keeps_filtered=submission.keeps_filtered)
                    for _ in ids
                ]
                await self._follow(ids, lambda index, update: replies[index].add(update))
            return self.respond(renderer.whole(replies))

    async def stream(
        self,
        ids: list[str],
        frames: Frames,
        *,
        after: str | None = None,
        is_resumable: bool = False,
        opening: bytes = b"",
        events_only: bool = False,
    ) -> web.StreamResponse:
        """Respond with server-sent events: the frames for each update past the cursor `after`.

        An `opening` is sent at once. `is_resumable` is for a reply that outlives the request: its stream just
        ends when the gateway stops or loses Redis, since the reader will be back. `events_only` saves
        memory where `frames` reads neither the changes nor the state.
        """
        if self.request.method == "HEAD":
            self.headers["Allow"] = "GET"
            raise errors.WrongMethod("This route takes GET.")
        stream = self._open_stream()
        if is_resumable:
            self.gateway.resumable.add(stream)
        try:
            async with stream:
                if opening:
                    await stream.write(opening)
                await self._follow(ids, frames, after, events_only)
        except QueueUnavailable:
            if not (is_resumable and stream.has_begun):
                raise
        finally:
            self.gateway.resumable.discard(stream)
        # This status is what stops an EventSource from coming back for more.
        return stream.response if stream.has_begun else web.Response(status=204)

    async def end_stream(self, frames: bytes) -> web.StreamResponse:
        """Send the last frames, after `stream` has returned or raised."""
        assert self._stream is not None
        async with self._stream:
            await self._stream.write(frames)
        return self._stream.response

    def respond(self, body: Any, status: int = 200) -> web.Response:
        return web.json_response(body, status=status, headers=self.headers, dumps=sse.to_json)

    async def fail(self, error: ChatWorkerError) -> web.StreamResponse:
        """Respond with an error, which is the last event of a stream that has begun."""
        metrics.ERRORS.labels(error.code).inc()
        failure = errors.describe(error, self.spellings)
        status, body = self.api.render_error(failure)
        if self._stream is not None and self._stream.has_begun:
            event = sse.frame(body, name=self.api.error_event)
            return await self.end_stream(self.error_frames(error) if self.error_frames else event)
        self.headers |= failure.headers
        if self.reads_only_events:
            event = sse.frame(body, name=self.api.error_event)
            return web.Response(body=event, status=status, headers=sse.HEADERS | self.headers)
        return self.respond(body, status)

    def _open_stream(self) -> sse.EventStream:
        """The response's stream. Until it has begun, each call makes a new one, with the latest headers."""
        if self._stream is None or not self._stream.has_begun:
            gateway = self.gateway
            self._stream = sse.EventStream(self.request, self.headers, gateway.options, gateway.outbox)
        return self._stream

    def _follow(
        self, ids: list[str], take: _Take, after: str | None = None, events_only: bool = False
    ) -> Awaitable[None]:
        """Give `take` the updates of all these replies as they come, and stream any frames it returns."""
        service = self.gateway.service
        readings = [
            self._relay(index, service.updates(reply_id, after, events_only=events_only), take)
            for index, reply_id in enumerate(ids)
        ]
        # A task for each of thousands of streams would cost megabytes.
        return readings[0] if len(readings) == 1 else run_together(readings)

    async def _relay(self, index: int, updates: AsyncGenerator[Update, None], take: _Take) -> None:
        async with aclosing(updates):
            async for update in updates:
                if (data := b"".join(take(index, update) or ())) and self._stream is not None:
                    await self._stream.write(data)
