"""The routes for replies that outlive their connection."""

from functools import partial

from aiohttp import web

from worker.client import ReplyInfo
from worker.errors import InvalidRequest, ReplyNotFound
from worker.gateway.api import Api, Route
from worker.gateway.apis.openai.request import ChatBody
from worker.gateway.apis.replies import finished, render, shapes
from worker.gateway.apis.replies.decisions import DecisionBody
from worker.gateway.auth import ANYONE, ApiKey, Caller
from worker.gateway.bodies import Json, Submission
from worker.gateway.context import RequestContext
from worker.gateway.intake import Intake
from worker.protocol.decisions import REQUEST_TYPES
from worker.queue.log import Cursor


async def create(context: RequestContext) -> web.Response:
    key = context.request.headers.get("Idempotency-Key")
    dropped: list[str] = []

    def parse(given: Json) -> Submission:
        body = ChatBody.read(given)
        body.refuse_unknown()
        dropped.extend(body.dropped_options)
        if body.n > 1:
            raise InvalidRequest("create each reply by itself", field="n")
        submission = body.submission()
        submission.options["idempotency_key"] = key
        submission.options["pause_for"] = REQUEST_TYPES
        submission.spellings["idempotency_key"] = "Idempotency-Key"
        return submission

    info = await context.submit(parse, may_repeat=key is not None)
    context.headers |= {"X-Reply-Id": info.id, "Location": f"/v1/replies/{info.id}"}
    notice = {"dropped_options": dropped} if dropped else {}
    return context.respond(_summary(context.caller(), info) | notice, 201)


async def fetch(context: RequestContext) -> web.Response:
    caller, info = await _own_reply(context, reading=True)
    last, state = await context.gateway.service.progress(info.id)
    pending = await context.gateway.service.undecided(state)
    return context.respond(_summary(caller, info) | render.progress(info, last, state, pending))


async def decide(context: RequestContext) -> web.Response:
    caller, info = await _own_reply(context)
    with Intake(context.gateway, context.request, caller, may_repeat=True) as intake:
        choice = await intake.read(partial(DecisionBody.choice, context.request.match_info["call_id"]))
        await context.gateway.service.decide(info.id, [choice], caller)
    return await fetch(context)


async def cancel(context: RequestContext) -> web.Response:
    _, info = await _own_reply(context)
    await context.gateway.service.cancel(info.id)
    return await fetch(context)


async def delete(context: RequestContext) -> web.Response:
    _, info = await _own_reply(context)
    await context.gateway.service.delete(info.id)
    return context.respond({"id": info.id, "object": "reply", "deleted": True})


async def follow(context: RequestContext) -> web.StreamResponse:
    _, info = await _own_reply(context, reading=True)
    last_id = context.request.headers.get("Last-Event-ID")
    after = last_id or context.request.query.get("after")
    try:
        Cursor.parse(after)
    except InvalidRequest:
        field = "Last-Event-ID" if last_id else "after"
        raise InvalidRequest("that is not the id of an event", field=field) from None
    opening = b"" if info.state == "ended" else b"retry: 1000\n\n"
    return await context.stream(
        [info.id], render.frames, after=after, is_resumable=True, opening=opening, events_only=True
    )


async def _own_reply(context: RequestContext, *, reading: bool = False) -> tuple[Caller, ReplyInfo]:
    """The caller, and the reply in the path. With `reading`, the reply's token will do in place of a key."""
    reply_id, token = context.request.match_info["id"], context.request.query.get("token", "")
    issuer = context.gateway.keyring.issuer_of(token, reply_id) if reading else None
    caller = issuer or context.caller()
    info = await context.gateway.service.info(reply_id)
    if caller is not ANYONE and info.tenant != caller.tenant:
        raise ReplyNotFound  # Not even its existence is another tenant's business.
    if issuer and token != _token(issuer, info):
        raise ReplyNotFound  # The token was for an earlier reply of this id.
    return caller, info


def _token(key: ApiKey, info: ReplyInfo) -> str:
    return key.read_token(info.id, birth=f"{round(info.submitted_at * 1000):x}")


def _summary(caller: Caller, info: ReplyInfo) -> Json:
    query = f"?token={_token(caller, info)}" if isinstance(caller, ApiKey) else ""
    events_url = f"/v1/replies/{info.id}/events{query}"
    return {"id": info.id, "object": "reply", "model": info.model, "events_url": events_url}


_TOKEN = {"token": "In place of a key, the token in the reply's `events_url`."}
_CREATE = Route(
    create,
    "Create a reply that outlives this request",
    body=ChatBody,
    response=shapes.CreatedReply,
    headers={"Idempotency-Key": "A repeat with the same key gets the same reply."},
    status=201,
)
_FOLLOW = Route(
    follow,
    "Follow a reply's events",
    response=None,
    events=shapes.ReplyEvent,
    query={"after": "The id of the last event that was read.", **_TOKEN},
    headers={"Last-Event-ID": "As `after`, which it overrides."},
)
API = Api(
    {
        "/v1/replies": {"POST": _CREATE},
        "/v1/replies/{id}": {
            "GET": Route(fetch, "Fetch a reply", response=shapes.Reply, query=_TOKEN),
            "DELETE": Route(delete, "Stop a reply, and delete it", response=shapes.DeletedReply),
        },
        "/v1/replies/{id}/events": {"GET": _FOLLOW},
        "/v1/replies/{id}/calls/{call_id}": {
            "POST": Route(decide, "Approve, deny or answer a call", body=DecisionBody, response=shapes.Reply)
        },
        "/v1/replies/{id}/cancel": {"POST": Route(cancel, "Stop a reply", response=shapes.Reply)},
        "/v1/finished": {"GET": finished.ROUTE},
    }
)
