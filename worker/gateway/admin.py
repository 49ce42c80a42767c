"""The routes for probes and operators, and the page."""

from contextlib import suppress
from dataclasses import asdict
from importlib.resources import files

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from worker.errors import QueueUnavailable
from worker.gateway import metrics
from worker.gateway.api import Api, Route
from worker.gateway.context import RequestContext
from worker.gateway.errors import Forbidden, NoSuchRoute, WorkerNotFound
from worker.gateway.own_workers import Supervisor, is_from_this_machine, own_workers
from worker.queue.metrics import show_queues

# Not from `mimetypes`, which some systems teach that a script is plain text.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATIC = {file.name: file for file in (files("worker.gateway") / "static").iterdir()}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def health(context: RequestContext) -> web.Response:
    return web.Response(text="ok\n")


async def ready(context: RequestContext) -> web.Response:
    await context.gateway.catalog.names()
    return web.Response(text="ready\n")


async def fleet(context: RequestContext) -> web.Response:
    _require_operator(context)
    queues, supervisor = await context.gateway.catalog.queues(), _supervisor_for(context)
    killable = {"killable": sorted(own_workers(supervisor, queues))} if supervisor else {}
    return context.respond({"queues": list(map(asdict, queues)), **killable})


async def kill(context: RequestContext) -> web.Response:
    _require_operator(context)
    supervisor, worker_id = _supervisor_for(context), context.request.match_info["id"]
    if supervisor is None:
        raise Forbidden("Only `chat-worker up` kills workers, on loopback, for a caller on its own machine.")
    pid = own_workers(supervisor, await context.gateway.catalog.queues()).get(worker_id)
    if pid is None:
        raise WorkerNotFound
    supervisor.kill(pid)
    return context.respond({"id": worker_id, "killed": True})


async def scrape(context: RequestContext) -> web.Response:
    _require_operator(context)
    queues = []
    with suppress(QueueUnavailable):
        queues = await context.gateway.catalog.queues()
    show_queues(queues)
    return web.Response(body=generate_latest(metrics.REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def page(context: RequestContext) -> web.Response:
    name = context.request.match_info.get("name", "index.html")
    kind = _TYPES.get(name.rpartition(".")[2])
    if name not in _STATIC or kind is None:
        raise NoSuchRoute("There is no such file.")
    content = _STATIC[name].read_bytes()
    return web.Response(body=content, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)


def _require_operator(context: RequestContext) -> None:
    if not context.caller().operator:
        raise Forbidden("Only an operator's key sees the fleet.")


def _supervisor_for(context: RequestContext) -> Supervisor | None:
    """The supervisor whose workers this request may kill, if there is one."""
    is_local = is_from_this_machine(context.gateway.options.host, context.request.headers)
    return context.gateway.supervisor if is_local else None


API = Api(
    {
        "/": {"GET": Route(page, "The chat page", response="text/html", needs_key=False)},
        "/static/{name}": {"GET": Route(page, "A file of the chat page", response="text/*", needs_key=False)},
        "/v1/fleet": {"GET": Route(fleet, "List the queues and their workers, for an operator")},
        "/v1/fleet/workers/{id}": {"DELETE": Route(kill, "Kill one of `up`'s workers, to watch a takeover")},
        "/health": {"GET": Route(health, "Whether the gateway runs", response="text/plain", needs_key=False)},
        "/ready": {"GET": Route(ready, "Whether it reaches Redis", response="text/plain", needs_key=False)},
        "/metrics": {"GET": Route(scrape, "Prometheus's metrics, for an operator", response="text/plain")},
    }
)
