"""A worker's HTTP routes: /health, /ready and /metrics."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aiohttp import web
from loguru import logger
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from worker.client import Client
from worker.errors import ChatWorkerError, ConfigError
from worker.launch.assembly import Worker
from worker.settings import Settings
from worker.telemetry import metrics

_QUEUE_TIMEOUT = 1.0


@asynccontextmanager
async def serve_probes(settings: Settings, current: Callable[[], Worker | None]) -> AsyncIterator[None]:
    """Listens while the model is still loading, so that a liveness probe does not end a slow start."""
    client: Client | None = None
    engine = metrics.EngineMetrics()

    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        is_ready = (worker := current()) is not None and worker.runner.is_ready
        return web.Response(text="ready\n" if is_ready else "not ready\n", status=200 if is_ready else 503)

    async def scrape(request: web.Request) -> web.Response:
        if (worker := current()) is not None:
            engine.update(getattr(worker.backend, "statistics", dict)())
            queues = []
            with suppress(ChatWorkerError):
                queues = await client.status([worker.served_name]) if client else []
            metrics.show_queues(queues)
        return web.Response(
            body=generate_latest(metrics.REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/ready", ready), web.get("/metrics", scrape)])
    server = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    async with AsyncExitStack() as stack:
        if not settings.is_open_assistant:
            client = await stack.enter_async_context(
                Client(settings.redis_url(), password=settings.coordinator_key, timeout=_QUEUE_TIMEOUT)
            )
        await server.setup()
        stack.push_async_callback(server.cleanup)
        try:
            await web.TCPSite(server, settings.host, settings.port).start()
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. See --host and --port."
            ) from None
        logger.info("Probes and metrics are at http://{}:{}", settings.host, server.addresses[0][1])
        yield
