"""The routes for probes and operators, and the page."""

from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.resources import files

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from worker.errors import QueueUnavailable
from worker.gateway import metrics
from worker.gateway.context import RequestContext
from worker.gateway.errors import NoSuchRoute
from worker.queue.metrics import show_queues

# Not from `mimetypes`, which some systems teach that a script is plain text.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def health(context: RequestContext) -> web.Response:
    return web.Response(text="ok\n")


async def ready(context: RequestContext) -> web.Response:
    await context.gateway.catalog.names()
    return web.Response(text="ready\n")


async def fleet(context: RequestContext) -> web.Response:
    context.require_operator()
    return context.respond({"queues": list(map(asdict, await context.gateway.catalog.queues()))})


async def scrape(context: RequestContext) -> web.Response:
    context.require_operator()
    queues = []
    with suppress(QueueUnavailable):
        queues = await context.gateway.catalog.queues()
    show_queues(queues)
    return web.Response(body=generate_latest(metrics.REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def page(context: RequestContext) -> web.Response:
    name = context.request.match_info.get("name", "index.html")
    if (content := _static_files().get(name)) is None:
        raise NoSuchRoute("There is no such file.")
    kind = _TYPES[name.rpartition(".")[2]]
    return web.Response(body=content, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)


@cache
def _static_files() -> dict[str, bytes]:
    folder = files("worker.gateway") / "static"
    return {
        file.name: file.read_bytes() for file in folder.iterdir() if file.name.rpartition(".")[2] in _TYPES
    }
