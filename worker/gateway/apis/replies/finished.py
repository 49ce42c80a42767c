"""The feed of a tenant's finished replies, for a backend that saves them."""

import asyncio
from contextlib import suppress
from time import monotonic

from aiohttp import web
from pydantic import Field

from worker.gateway.api import Route
from worker.gateway.apis.replies import render, shapes
from worker.gateway.bodies import RequestModel
from worker.gateway.context import RequestContext

MAX_PAGE_REPLIES = 100
MAX_WAIT_SECONDS = 60
POLL_INTERVAL = 0.25
MIN_SEARCH_SECONDS = 1.0
"""How long even a request that does not wait goes on looking past other tenants' replies."""


class _Query(RequestModel):
    """The query of `GET /v1/finished`."""

    after: str = Field("", description="The `cursor` of the last page that was saved.")
    limit: int = Field(MAX_PAGE_REPLIES, ge=1, le=MAX_PAGE_REPLIES, description="The most replies to give.")
    wait: float = Field(0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait while there are none.")


async def list_finished(context: RequestContext) -> web.Response:
    tenant, gateway = context.caller().tenant, context.gateway
    query = _Query.read(dict(context.request.query))
    query.refuse_unknown()  # A misspelt cursor would give the first page for ever.
    started, cursor = monotonic(), query.after
    while True:
        page = await gateway.service.finished_page(tenant, cursor, query.limit)
        cursor = page.cursor
        left = max(query.wait, MIN_SEARCH_SECONDS if page.has_more else 0) - (monotonic() - started)
        if page.replies or left <= 0 or gateway.stopping.is_set():
            data = list(map(render.finished, page.replies))
            return context.respond(
                {"object": "list", "data": data, "cursor": cursor, "has_more": page.has_more}
            )
        if not page.has_more:
            with suppress(TimeoutError):
                await asyncio.wait_for(gateway.stopping.wait(), min(left, POLL_INTERVAL))


ROUTE = Route(
    list_finished,
    "List the tenant's replies that have ended",
    response=shapes.FinishedPage,
    query=_Query.meanings(),
)
