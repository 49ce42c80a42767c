"""A worker's HTTP routes: /health, /ready and /metrics."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress

from aiohttp import web
from loguru import logger
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from worker.client import Client
from worker.errors import ChatWorkerError
from worker.launch.worker import Worker
from worker.net.server import serve_http
from worker.queue.metrics import show_queues
from worker.settings import Settings
from worker.telemetry.metrics import REGISTRY

_QUEUE_TIMEOUT = 1.0


@asynccontextmanager
async def serve_probes(
    host: str, port: int, is_ready: Callable[[], Awaitable[bool]], scrape: Callable[[], Awaitable[bytes]]
) -> AsyncIterator[None]:
    """Serve the routes during the block. `scrape` gives the page of metrics."""

    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        if await is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/ready", ready), web.get("/metrics", metrics)])
    async with serve_http(app, host, port, shutdown_timeout=1) as bound_port:
        logger.info("Probes and metrics are at http://{}:{}", host, bound_port)
        yield


@asynccontextmanager
async def serve_own_probes(
    settings: Settings, port: int, current: Callable[[], Worker | None]
) -> AsyncIterator[None]:
    """Serve the routes for this process's worker, which `current` gives once it has started.

    They answer while the model is still loading, so that a liveness probe does not end a slow start.
    """
    client = None
    if not settings.is_open_assistant:
        client = Client(settings.redis_url(), password=settings.coordinator_key, timeout=_QUEUE_TIMEOUT)

    async def is_ready() -> bool:
        worker = current()
        return worker is not None and worker.runner.is_ready

    async def scrape() -> bytes:
        worker, queues = current(), []
        if worker and client:
            with suppress(ChatWorkerError):
                queues = await client.status([worker.served_name])
        show_queues(queues)
        return generate_latest(REGISTRY)

    async with client or nullcontext(), serve_probes(settings.host, port, is_ready, scrape):
        yield
