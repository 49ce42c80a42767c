"""The routes of OpenAI's Responses API."""

import sys
import time
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from aiohttp import web
from pydantic import Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from worker.errors import ChatWorkerError, InvalidRequest, QueueUnavailable, ReplyFailed, ReplyNotFound
from worker.gateway.api import Api, Route
from worker.gateway.apis.responses import ids, listing
from worker.gateway.apis.responses.admission import Resumed, admit
from worker.gateway.apis.responses.render import Head, ResponseRenderer, render_error, response_object
from worker.gateway.apis.responses.request import NO_COMPACTION, NO_CONVERSATIONS, ResponseBody
from worker.gateway.apis.responses.stored import StoredResponse, StoredResponses
from worker.gateway.apis.responses.stream import ResponseStream
from worker.gateway.bodies import Json, RequestModel, Submission
from worker.gateway.context import RequestContext
from worker.gateway.errors import ErrorBody
from worker.gateway.fallback import Dispatch
from worker.gateway.intake import Intake
from worker.gateway.view import Update
from worker.queue.layout import digest


class ResponseObject(TypedDict):
    """The main fields of OpenAI's response object."""

    id: str
    object: Literal["response"]
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    model: str
    output: list[Json]
    usage: Json | None
    error: Json | None


class ResponseEvent(TypedDict):
    """What every event of a response has."""

    type: str
    sequence_number: int


class _FetchQuery(RequestModel):
    """Whether to stream a response, and from where."""

    stream: bool = Field(False, description="true for its events")
    starting_after: int = Field(-1, ge=-1, description="The last sequence number received")


class _Paused(Exception):
    """Stops a stream from following its reply, which goes on in a later response."""

    def __init__(self, frames: list[bytes]) -> None:
        self.frames = frames


async def create(context: RequestContext) -> web.StreamResponse:
    key = context.request.headers.get("Idempotency-Key")
    with Intake(context.gateway, context.request, context.caller(), may_repeat=key is not None) as intake:
        return await _create(context, intake, key)


async def _create(context: RequestContext, intake: Intake, key: str | None) -> web.StreamResponse:
    stored = _stored(context)
    admitted = await admit(context, intake, stored)
    if isinstance(admitted, Resumed):
        intake.release(keep=admitted.head.counted_bytes())
        return await _resumed(context, *admitted)
    submission, head = admitted
    del admitted
    for_model = partial(_for_model, head)
    if key is not None and head.is_background:
        # The same key on /v1/replies must not find a reply that is no response.
        submission.options["idempotency_key"] = digest("response", key)
        submission.spellings["idempotency_key"] = "Idempotency-Key"
    async with AsyncExitStack() as connection:
        try:
            if head.is_background:
                dispatch = Dispatch(
                    context.gateway, context.caller(), connection, bound=True, for_model=for_model
                )
                model, [reply_id] = await dispatch.detached(submission)
            else:
                model, [reply_id] = await context.attach(submission, intake, connection, for_model)
        except ChatWorkerError as error:
            if not isinstance(error, QueueUnavailable):  # Otherwise the turn is left to expire.
                await stored.release(head)
            raise
        head, wants_stream = _of_model(head, model), submission.stream
        del submission, for_model  # Thousands of open requests must not each keep their chat.
        intake.release(keep=head.counted_bytes())
        context.headers["X-Reply-Id"] = reply_id
        if not head.is_background:
            return await _foreground(context, head, reply_id, wants_stream)
    # From here on, the reply outlives this request.
    response = StoredResponse(reply_id, head, {"status": "queued", "output": []})
    if key is not None:
        response = await stored.get(ids.response_id(reply_id))
        if response.head.turn != head.turn:  # An earlier request has made it.
            await stored.release(head)
    if wants_stream:
        return await _stream(context, ResponseStream(response.head, reply_id), is_resumable=True)
    return context.respond(response.json())


async def _resumed(
    context: RequestContext, reply_id: str, head: Head, wants_stream: bool
) -> web.StreamResponse:
    """The response that acts on a request's decisions. It outlives the request, so that a repeat finds it."""
    context.headers["X-Reply-Id"], context.spellings = reply_id, head.spellings
    if wants_stream:
        stream = ResponseStream(head, reply_id, append_only=not head.is_background)
        return await _stream(context, stream, is_resumable=head.is_background)
    if head.is_background:
        response = await _stored(context).get(ids.response_id(reply_id, head.segment))
        return context.respond(replace(response, head=head).json())
    return context.respond(await _whole(context, head, reply_id))


def _of_model(head: Head, model: str) -> Head:
    return replace(head, fields=head.fields | {"model": model})


def _for_model(head: Head, submission: Submission, model: str) -> Submission:
    """The submission for a fallback. What is stored with the reply names its model too."""
    options = submission.options.copy()
    if "attachment" in options:
        options["attachment"] = to_json(_of_model(head, model)).decode()
    return submission._replace(model=model, options=options)


async def _foreground(
    context: RequestContext, head: Head, reply_id: str, wants_stream: bool
) -> web.StreamResponse:
    try:
        if wants_stream:
            return await _stream(context, ResponseStream(head, reply_id, append_only=True))
        return context.respond(await _whole(context, head, reply_id))
    except ReplyFailed:
        # Its caller gets an error in place of an id, and so could never delete its input.
        with suppress(QueueUnavailable):
            await _stored(context).release(head)
        raise


async def fetch(context: RequestContext) -> web.StreamResponse:
    stored, response_id = _stored(context), context.request.match_info["id"]
    query = _FetchQuery.read(dict(context.request.query))
    if not query.stream:
        return context.respond((await stored.get(response_id)).json())
    with Intake(context.gateway, context.request, context.caller()) as intake:
        reply_id, head = await stored.head(response_id)
        if size := head.counted_bytes():
            del head  # Readers that wait for room must not each hold it.
            await intake.hold(size)
            _, head = await stored.head(response_id)
        if head.segment:
            await stored.get(response_id)  # Only its log says whether the reply has paused so often.
        try:
            await context.gateway.service.info(reply_id)
        except ReplyNotFound:
            raise InvalidRequest(
                "this response's events have expired: fetch it whole", field="stream"
            ) from None
        stream = ResponseStream(head, reply_id, after=query.starting_after)
        return await _stream(context, stream, is_resumable=True)


async def cancel(context: RequestContext) -> web.Response:
    stored, response_id = _stored(context), context.request.match_info["id"]
    reply_id, head = await stored.head(response_id)
    if not (head.is_background or head.segment):
        raise InvalidRequest(
            "Only a background response can be cancelled. Any other ends with its connection."
        )
    await context.gateway.service.cancel(reply_id)
    return context.respond((await stored.get(response_id)).json())


async def delete(context: RequestContext) -> web.Response:
    response_id = context.request.match_info["id"]
    await _stored(context).delete(response_id)
    return context.respond({"id": response_id, "object": "response", "deleted": True})


async def list_input_items(context: RequestContext) -> web.Response:
    stored, query = _stored(context), listing.PageQuery.read(dict(context.request.query))
    reply_id, head = await stored.head(context.request.match_info["id"])
    with Intake(context.gateway, context.request, context.caller()) as intake:
        return context.respond(listing.page(reply_id, await stored.input_of(head, intake), query))


async def refuse(reason: str, context: RequestContext) -> web.Response:
    context.caller()
    raise InvalidRequest(f"{reason[0].upper()}{reason[1:]}.")


def _stored(context: RequestContext) -> StoredResponses:
    return StoredResponses(context.gateway, context.caller())


async def _whole(context: RequestContext, head: Head, reply_id: str) -> Json:
    """The response once it has ended. Raises the error with which it failed."""
    stream = ResponseStream(head, reply_id, after=sys.maxsize)
    async with aclosing(context.gateway.service.updates(reply_id)) as updates:
        async for update in updates:
            stream.frames(update)
            if stream.renderer.is_over:
                break
    renderer = stream.renderer
    if renderer.failure is not None:
        raise renderer.failure
    return response_object(head, reply_id, renderer.outcome(), await _ended_at(context, renderer))


async def _stream(
    context: RequestContext, stream: ResponseStream, *, is_resumable: bool = False
) -> web.StreamResponse:
    # A reader that may come back is told the response's id at once, and gets a status even if it has it all.
    opening = (stream.opening() or b":\n\n") if is_resumable else b""
    context.error_frames = partial(stream.failure, is_final=not is_resumable)

    def frames(_: int, update: Update) -> list[bytes]:
        made = stream.frames(update)
        if stream.renderer.is_over and stream.renderer.final is None:
            raise _Paused(made)
        return made

    unsent = b""
    try:
        reply_ids = [stream.renderer.reply_id]
        response = await context.stream(reply_ids, frames, is_resumable=is_resumable, opening=opening)
        if stream.renderer.final is None:
            return response
    except _Paused as pause:
        unsent = b"".join(pause.frames)
    return await context.end_stream(unsent + stream.closing(await _ended_at(context, stream.renderer)))


async def _ended_at(context: RequestContext, renderer: ResponseRenderer) -> float | None:
    """When a response ended. A stored one gets its summary on the way, and has Redis's time for it."""
    if renderer.final is None:  # It ended in a pause, for which the log has no time.
        with suppress(QueueUnavailable):
            await _stored(context).keep_input(renderer.head, renderer.timeout)
        return None
    if renderer.head.turn is None and not renderer.head.is_background:
        return time.time()
    with suppress(QueueUnavailable):  # Its next reader does it.
        return (await _stored(context).summarize(renderer))[1]
    return None


def _refused(reason: str, *methods: str) -> dict[str, Route]:
    """The routes for a part of the API that is left out."""
    handler, summary = partial(refuse, reason), f"Refused: {reason}"
    return {
        it: Route(handler, summary, RequestModel if it == "POST" else None, ErrorBody, status=400)
        for it in methods
    }


API = Api(
    {
        "/v1/responses": {
            "POST": Route(
                create,
                "Create a response",
                ResponseBody,
                ResponseObject,
                ResponseEvent,
                headers={
                    "Idempotency-Key": "Makes a repeat of a background request return the same response"
                },
            ),
            **_refused("the WebSocket is not supported: use POST, with stream", "GET"),
        },
        "/v1/responses/compact": _refused(NO_COMPACTION, "POST"),
        "/v1/responses/input_tokens": _refused(
            "this route is not supported: use /v1/messages/count_tokens", "POST"
        ),
        "/v1/responses/{id}": {
            "GET": Route(
                fetch,
                "Fetch a response, or stream its events",
                response=ResponseObject,
                events=ResponseEvent,
                query=_FetchQuery.meanings(),
            ),
            "DELETE": Route(delete, "Stop a response and remove it"),
        },
        "/v1/responses/{id}/cancel": {
            "POST": Route(cancel, "Cancel a background response", response=ResponseObject)
        },
        "/v1/responses/{id}/input_items": {
            "GET": Route(
                list_input_items,
                "List the items that a response answers",
                query=listing.PageQuery.meanings(),
            )
        },
        "/v1/conversations": _refused(NO_CONVERSATIONS, "POST"),
        "/v1/conversations/{path:.+}": _refused(NO_CONVERSATIONS, "GET", "POST", "DELETE"),
    },
    render_error=render_error,
)
