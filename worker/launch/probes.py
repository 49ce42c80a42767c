"""A worker's HTTP routes: /health, /ready and /metrics."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Protocol

from aiohttp import web
from loguru import logger
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from worker.client import Client
from worker.errors import ChatWorkerError
from worker.launch.worker import Worker
from worker.net.server import serve_http
from worker.settings import Settings
from worker.telemetry import metrics

_QUEUE_TIMEOUT = 1.0


class Subject(Protocol):
    async def is_ready(self) -> bool: ...

    async def scrape(self) -> bytes: ...


@asynccontextmanager
async def serve_probes(subject: Subject, host: str, port: int) -> AsyncIterator[None]:
    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        is_ready = await subject.is_ready()
        return web.Response(text="ready\n" if is_ready else "not ready\n", status=200 if is_ready else 503)

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=await subject.scrape(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/ready", ready), web.get("/metrics", scrape)])
    async with serve_http(app, host, port, shutdown_timeout=1) as bound_port:
        logger.info("Probes and metrics are at http://{}:{}", host, bound_port)
        yield


@asynccontextmanager
async def serve_own_probes(
    settings: Settings, port: int, current: Callable[[], Worker | None]
) -> AsyncIterator[None]:
    """Listens while the model is still loading, so that a liveness probe does not end a slow start."""
    async with AsyncExitStack() as stack:
        client = None
        if not settings.is_open_assistant:
            client = await stack.enter_async_context(
                Client(settings.redis_url(), password=settings.coordinator_key, timeout=_QUEUE_TIMEOUT)
            )
        await stack.enter_async_context(serve_probes(_OwnWorker(current, client), settings.host, port))
        yield


class _OwnWorker:
    def __init__(self, current: Callable[[], Worker | None], client: Client | None) -> None:
        self._current = current
        self._client = client
        self._engine = metrics.EngineMetrics()

    async def is_ready(self) -> bool:
        return (worker := self._current()) is not None and worker.runner.is_ready

    async def scrape(self) -> bytes:
        if (worker := self._current()) is not None:
            self._engine.update(getattr(worker.backend, "statistics", dict)())
            queues = []
            with suppress(ChatWorkerError):
                queues = await self._client.status([worker.served_name]) if self._client else []
            metrics.show_queues(queues)
        return generate_latest(metrics.REGISTRY)
