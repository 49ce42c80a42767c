"""The routes for probes and operators, and the page."""

from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.resources import files

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from worker.errors import QueueUnavailable
from worker.gateway import metrics
from worker.gateway.exchange import Exchange
from worker.gateway.failures import NoSuchRoute
from worker.telemetry.metrics import show_queues

# Not from `mimetypes`, which some systems teach that a script is plain text.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def health(exchange: Exchange) -> web.Response:
    return web.Response(text="ok\n")


async def ready(exchange: Exchange) -> web.Response:
    await exchange.gateway.catalog.names()
    return web.Response(text="ready\n")


async def fleet(exchange: Exchange) -> web.Response:
    exchange.require_operator()
    return exchange.respond({"queues": list(map(asdict, await exchange.gateway.catalog.queues()))})


async def scrape(exchange: Exchange) -> web.Response:
    exchange.require_operator()
    queues = []
    with suppress(QueueUnavailable):
        queues = await exchange.gateway.catalog.queues()
    show_queues(queues)
    return web.Response(body=generate_latest(metrics.REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def page(exchange: Exchange) -> web.Response:
    name = exchange.request.match_info.get("name", "index.html")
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
