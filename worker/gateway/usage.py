"""`GET /v1/usage`: what the caller's key, or one of its users, has used and may use."""

from collections.abc import Sequence
from typing import Literal

from aiohttp import web
from pydantic import Field
from typing_extensions import TypedDict

from worker.errors import InvalidRequest
from worker.gateway.api import Api, Route
from worker.gateway.auth import ApiKey
from worker.gateway.bodies import RequestModel, UserName
from worker.gateway.context import RequestContext
from worker.gateway.limits import Rates
from worker.queue.ledger import Slot


class WindowUse(TypedDict):
    """The requests that were taken within a window, and the tokens of the replies that ended in it."""

    requests: int
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class RecordedUse(TypedDict):
    """The last 60 seconds, the last 24 hours, and the replies that have not ended."""

    minute: WindowUse
    day: WindowUse
    open_replies: int
    reserved_tokens: int


class UsageReport(TypedDict):
    """A key's use and limits, or a user's. A gateway without keys records no `usage`."""

    object: Literal["usage"]
    tenant: str
    user: str | None
    limits: dict[str, object]
    usage: RecordedUse | None


class _Query(RequestModel):
    """The query of `GET /v1/usage`."""

    user: UserName = Field(None, description="One of the key's users, in place of the whole key.")


async def show_usage(context: RequestContext) -> web.Response:
    caller, query = context.caller(), _Query.read(dict(context.request.query))
    query.refuse_unknown()  # A misspelt `user` would give the whole key's figures.
    if query.user is None:
        limits = caller.model_dump(
            include={*Rates.model_fields, "max_open", "max_tokens", "models", "per_user"}
        )
    elif caller.per_user is None:
        raise InvalidRequest("only a key with a per_user table records each user's use", field="user")
    else:
        limits = caller.per_user.model_dump()
    report = UsageReport(object="usage", tenant=caller.tenant, user=query.user, limits=limits, usage=None)
    if isinstance(caller, ApiKey):
        balance = await context.gateway.accounts.balance(caller.key_id, query.user)
        report["usage"] = RecordedUse(
            minute=_total(balance.used["minute"]),
            day=_total(balance.used["day"]),
            open_replies=balance.open_replies,
            reserved_tokens=balance.reserved_tokens,
        )
    return context.respond(report)


def _total(slots: Sequence[Slot]) -> WindowUse:
    prompt, completion = sum(it.prompt_tokens for it in slots), sum(it.completion_tokens for it in slots)
    return WindowUse(
        requests=sum(it.requests for it in slots),
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
    )


_SHOW = Route(
    show_usage,
    "Report the key's use and limits",
    response=UsageReport,
    query=_Query.meanings(),
)
API = Api({"/v1/usage": {"GET": _SHOW}})
