"""The routes for replies that outlive their connection."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import asdict, replace

from aiohttp import web

from worker.client import ReplyInfo
from worker.errors import InvalidRequest, QueueUnavailable, ReplyNotFound
from worker.gateway.bodies import Json
from worker.gateway.exchange import Exchange
from worker.gateway.keys import ANYONE, ApiKey, Caller
from worker.gateway.openai_bodies import ChatBody
from worker.gateway.openai_shapes import tool_call
from worker.gateway.stream import frame
from worker.gateway.tokens import Screen, as_number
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
from worker.tally import Tally


async def create(exchange: Exchange) -> web.Response:
    body, gateway = ChatBody.read(await exchange.body()), exchange.gateway
    if body.n > 1:
        raise InvalidRequest("n: create each reply by itself")
    caller, order = exchange.caller(), body.order()
    exchange.order = replace(order, spellings={**order.spellings, "idempotency_key": "Idempotency-Key"})
    model = await gateway.catalog.resolve(order.model)
    key = exchange.request.headers.get("Idempotency-Key")
    reply = await gateway.desk.submit(order, caller, model, exchange.trace, idempotency_key=key)
    exchange.headers |= {"X-Reply-Id": reply.id, "Location": f"/v1/replies/{reply.id}"}
    token = _token(caller, await gateway.turnstile.through(reply.info())) if gateway.options.keys else None
    return exchange.respond(_summary(reply.id, model, token), 201)


async def fetch(exchange: Exchange) -> web.Response:
    caller, info = await _own_reply(exchange, reading=True)
    return await _whole(exchange, caller, info)


async def cancel(exchange: Exchange) -> web.Response:
    caller, info = await _own_reply(exchange)
    await exchange.gateway.turnstile.through(exchange.gateway.client.cancel(info.id))
    return await _whole(exchange, caller, info)


async def delete(exchange: Exchange) -> web.Response:
    _, info = await _own_reply(exchange)
    await exchange.gateway.turnstile.through(exchange.gateway.client.delete(info.id))
    return exchange.respond({"id": info.id, "object": "reply", "deleted": True})


async def follow(exchange: Exchange) -> web.StreamResponse:
    request, gateway = exchange.request, exchange.gateway
    _, info = await _own_reply(exchange, reading=True)
    after = request.headers.get("Last-Event-ID") or request.query.get("after")
    try:
        gateway.client.follow(info.id, after=after)
    except InvalidRequest:
        field = "Last-Event-ID" if request.headers.get("Last-Event-ID") else "after"
        raise InvalidRequest(f"{field}: that is not the id of an event") from None
    if (connection := request.transport) is None:
        raise ConnectionResetError

    screen = Screen()
    gateway.resumable.add(connection)
    try:
        async with exchange.open_stream() as stream, aclosing(gateway.desk.events(info.id, after)) as events:
            if info.state != "ended":
                await stream.write(b"retry: 1000\n\n")
            async for event in events:
                if (shown := public_form(event, screen)) is not None:
                    await stream.write(frame(shown, event.cursor))
    except QueueUnavailable:
        if not stream.has_begun:  # Otherwise the reader just connects again.
            raise
    finally:
        gateway.resumable.discard(connection)
    # This status is what stops an EventSource from coming back for more.
    return stream.response if stream.has_begun else web.Response(status=204)


def public_form(event: Event, screen: Screen) -> Json | None:
    """Fields are listed one by one, because events also hold what only the next worker may see."""
    fields: Json
    match event:
        case TokenResponse():
            if not (tokens := screen.show(event)):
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


async def _own_reply(exchange: Exchange, *, reading: bool = False) -> tuple[Caller, ReplyInfo]:
    """With `reading`, the reply's token will do in place of a key."""
    reply_id, token = exchange.request.match_info["id"], exchange.request.query.get("token", "")
    issuer = exchange.gateway.keyring.issuer_of(token, reply_id) if reading else None
    caller = issuer or exchange.caller()
    info = await exchange.gateway.turnstile.through(exchange.gateway.client.follow(reply_id).info())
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


async def _whole(exchange: Exchange, caller: Caller, info: ReplyInfo) -> web.Response:
    events = await exchange.gateway.turnstile.through(exchange.gateway.client.follow(info.id).snapshot())
    about = _summary(info.id, info.model, _token(caller, info)) | {
        "created": int(info.submitted_at),
        "last_event_id": events[-1].cursor if events else None,
    }
    return exchange.respond(about | _progress(info, events))


def _progress(info: ReplyInfo, events: Sequence[Event]) -> Json:
    if events and isinstance(final := events[-1], Final):
        if isinstance(final, ErrorResponse):
            return {"status": "failed", **_ending(final)}
        return {
            "status": "cancelled" if final.finish_reason == "cancelled" else "completed",
            **_ending(final),
        }
    so_far = Tally(info.id, events).success("cancelled")
    return {
        "status": info.state,
        "position": info.position,
        "text": so_far.text,
        "reasoning": so_far.reasoning,
    }
