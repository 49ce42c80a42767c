"""The routes for replies that outlive their connection."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import asdict, replace

from aiohttp import web

from worker.client import ReplyInfo
from worker.errors import InvalidRequest, QueueUnavailable, ReplyNotFound
from worker.gateway.apis.openai.render import tool_call
from worker.gateway.apis.openai.request import ChatBody
from worker.gateway.auth import ANYONE, ApiKey, Caller
from worker.gateway.bodies import Json
from worker.gateway.context import RequestContext
from worker.gateway.sse import frame
from worker.gateway.tokens import TokenRedactor, as_number
from worker.protocol import (
    ErrorResponse,
    Event,
    Final,
    GeneratedTextResponse,
    ReasoningResponse,
    ResetResponse,
    RewrittenPromptResponse,
    TokenResponse,
    ToolCallResponse,
    ToolResultResponse,
)
from worker.protocol.state import ReplyState


async def create(context: RequestContext) -> web.Response:
    body, gateway = ChatBody.read(await context.body()), context.gateway
    if body.n > 1:
        raise InvalidRequest("create each reply by itself", field="n")
    caller, submission = context.caller(), body.submission()
    context.submission = replace(
        submission, spellings={**submission.spellings, "idempotency_key": "Idempotency-Key"}
    )
    model = await gateway.catalog.resolve(submission.model)
    key = context.request.headers.get("Idempotency-Key")
    reply = await gateway.service.submit(submission, caller, model, context.trace, idempotency_key=key)
    context.headers |= {"X-Reply-Id": reply.id, "Location": f"/v1/replies/{reply.id}"}
    token = _token(caller, await gateway.limiter.through(reply.info())) if gateway.options.keys else None
    return context.respond(_summary(reply.id, model, token), 201)


async def fetch(context: RequestContext) -> web.Response:
    caller, info = await _own_reply(context, reading=True)
    return await _whole(context, caller, info)


async def cancel(context: RequestContext) -> web.Response:
    caller, info = await _own_reply(context)
    await context.gateway.limiter.through(context.gateway.client.cancel(info.id))
    return await _whole(context, caller, info)


async def delete(context: RequestContext) -> web.Response:
    _, info = await _own_reply(context)
    await context.gateway.limiter.through(context.gateway.client.delete(info.id))
    return context.respond({"id": info.id, "object": "reply", "deleted": True})


async def follow(context: RequestContext) -> web.StreamResponse:
    request, gateway = context.request, context.gateway
    _, info = await _own_reply(context, reading=True)
    after = request.headers.get("Last-Event-ID") or request.query.get("after")
    try:
        gateway.client.follow(info.id, after=after)
    except InvalidRequest:
        field = "Last-Event-ID" if request.headers.get("Last-Event-ID") else "after"
        raise InvalidRequest("that is not the id of an event", field=field) from None
    if (connection := request.transport) is None:
        raise ConnectionResetError

    redactor = TokenRedactor()
    gateway.resumable.add(connection)
    try:
        async with (
            context.open_stream() as stream,
            aclosing(gateway.service.events(info.id, after)) as events,
        ):
            if info.state != "ended":
                await stream.write(b"retry: 1000\n\n")
            async for event in events:
                if (shown := public_form(event, redactor)) is not None:
                    await stream.write(frame(shown, event.cursor))
    except QueueUnavailable:
        if not stream.has_begun:  # Otherwise the reader just connects again.
            raise
    finally:
        gateway.resumable.discard(connection)
    # This status is what stops an EventSource from coming back for more.
    return stream.response if stream.has_begun else web.Response(status=204)


def public_form(event: Event, redactor: TokenRedactor) -> Json | None:
    """Fields are listed one by one, because events also hold what only the next worker may see."""
    fields: Json
    match event:
        case TokenResponse():
            if not (tokens := redactor.show(event)):
                return None
            token = tokens[-1]
            fields = {"text": event.text, "token_id": token.id, "log_prob": token.logprob}
            if token.top:
                fields["top_tokens"] = [
                    asdict(top) | {"log_prob": as_number(top.log_prob)} for top in token.top
                ]
        case ReasoningResponse():
            fields = {"text": event.text}
        case ToolCallResponse():
            fields = {"call": event.call.model_dump(), "refusal": event.refusal}
        case ToolResultResponse():
            fields = {"call_id": event.call_id, "content": event.content, "failed": event.failed}
        case RewrittenPromptResponse():
            fields = {"hook": event.hook}  # Its details can quote the new prompt.
        case ResetResponse():
            fields = {}
        case GeneratedTextResponse() | ErrorResponse():
            fields = _ending(event)
        case _:
            return None
    return {"type": event.type, **fields, "worker": event.worker}


def _ending(final: Final) -> Json:
    fields: Json = {"text": final.text, "usage": asdict(final.usage), "seed": final.seed}
    if isinstance(final, ErrorResponse):
        return fields | {"error": {"message": final.error, "code": final.code, "retryable": final.retryable}}
    return fields | {
        "finish_reason": final.finish_reason,
        "reasoning": final.reasoning,
        "tool_calls": list(map(tool_call, final.tool_calls)),
        "messages": _messages(final),
        "dropped_options": final.dropped_options,
    }


def _messages(final: GeneratedTextResponse) -> list[Json]:
    """What the reply adds to the chat, in the form that the next request takes."""
    calls = [*(step.tool_calls for step in final.steps), final.tool_calls]
    return [
        message | {"tool_calls": list(map(tool_call, made))} if made else message
        for message, made in zip(final.messages, calls, strict=True)
    ]


async def _own_reply(context: RequestContext, *, reading: bool = False) -> tuple[Caller, ReplyInfo]:
    """With `reading`, the reply's token will do in place of a key."""
    reply_id, token = context.request.match_info["id"], context.request.query.get("token", "")
    issuer = context.gateway.keyring.issuer_of(token, reply_id) if reading else None
    caller = issuer or context.caller()
    info = await context.gateway.limiter.through(context.gateway.client.follow(reply_id).info())
    if caller is not ANYONE and info.tenant != caller.tenant:
        raise ReplyNotFound  # Not even its existence is another tenant's business.
    if issuer and token != _token(issuer, info):
        raise ReplyNotFound  # It was for an earlier reply of this id.
    return caller, info


def _token(caller: Caller, info: ReplyInfo) -> str | None:
    birth = f"{round(info.submitted_at * 1000):x}"
    return caller.read_token(info.id, birth) if isinstance(caller, ApiKey) else None


def _summary(reply_id: str, model: str, token: str | None) -> Json:
    query = f"?token={token}" if token else ""
    events_url = f"/v1/replies/{reply_id}/events{query}"
    return {"id": reply_id, "object": "reply", "model": model, "events_url": events_url}


async def _whole(context: RequestContext, caller: Caller, info: ReplyInfo) -> web.Response:
    events = await context.gateway.limiter.through(context.gateway.client.follow(info.id).snapshot())
    about = _summary(info.id, info.model, _token(caller, info)) | {
        "created": int(info.submitted_at),
        "last_event_id": events[-1].cursor if events else None,
    }
    return context.respond(about | _progress(info, events))


def _progress(info: ReplyInfo, events: Sequence[Event]) -> Json:
    if events and isinstance(final := events[-1], Final):
        if isinstance(final, ErrorResponse):
            return {"status": "failed", **_ending(final)}
        return {
            "status": "cancelled" if final.finish_reason == "cancelled" else "completed",
            **_ending(final),
        }
    so_far = ReplyState(info.id, events).success("cancelled")
    return {
        "status": info.state,
        "position": info.position,
        "text": so_far.text,
        "reasoning": so_far.reasoning,
    }
