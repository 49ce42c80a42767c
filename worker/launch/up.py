"""A gateway as a process's whole job: by itself, or with a queue and workers of its own."""

import asyncio
import socket
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

from loguru import logger

from worker.client import Client
from worker.errors import QueueUnavailable
from worker.gateway.options import GatewayOptions
from worker.gateway.server import Listening, listen
from worker.host import usable_cores
from worker.launch.children import Children
from worker.launch.embedded_queue import embedded_queue
from worker.launch.process import on_signals
from worker.settings import Settings

QUEUE_TIMEOUT = 3.0
"""How long a request waits for a Redis that is away, before it gets 503."""
_POLL_INTERVAL = 0.1
_OWN_QUEUE_SHUTDOWN = 0.2


async def serve_gateway(settings: Settings, options: GatewayOptions) -> None:
    async def serve() -> None:
        async with _client(settings) as client, listen(client, options) as listening:
            try:
                await client.models()  # A wrong password ends the process here.
            except QueueUnavailable as error:
                logger.warning("{} Requests get 503 until it answers.", error)
            logger.info("The API and the page are at {}", listening.url)
            await asyncio.Event().wait()

    await _until_signal(serve())


async def serve_all(settings: Settings, options: GatewayOptions) -> None:
    await _until_signal(_serve_all(settings, options))


async def _serve_all(settings: Settings, options: GatewayOptions) -> None:
    async with AsyncExitStack() as stack:
        if has_own_queue := settings.coordinator is None:
            url = await stack.enter_async_context(embedded_queue())
            settings = settings.model_copy(update={"coordinator": url, "coordinator_key": None})
        client = await stack.enter_async_context(_client(settings))
        if "shutdown_timeout" not in settings.model_fields_set:
            # The workers stop with the gateway, so open requests have nothing to wait for.
            options = replace(options, shutdown_timeout=_OWN_QUEUE_SHUTDOWN)
        listening = await stack.enter_async_context(listen(client, options))

        threads = settings.threads or max(1, usable_cores() // settings.workers)
        children = Children(
            settings.model_copy(update={"port": None, "threads": threads}), [{}] * settings.workers
        )
        running = asyncio.create_task(children.run())
        announcing = asyncio.create_task(_announce(client, children, settings.workers, listening))
        try:
            await asyncio.shield(running)
        finally:
            announcing.cancel()
            if has_own_queue:
                running.cancel()  # There is nobody to hand a reply to.
            else:
                children.drain()
            await asyncio.gather(running, announcing, return_exceptions=True)


async def _announce(client: Client, children: Children, count: int, listening: Listening) -> None:
    """Print the URL once every worker takes jobs."""
    host = socket.gethostname()
    while True:
        with suppress(QueueUnavailable):
            for queue in await client.status(await client.models()):
                pids = sorted(children.pids & {worker.pid for worker in queue.workers if worker.host == host})
                if len(pids) == count:
                    # From now on its jobs wait, even while all of its workers are being replaced.
                    listening.catalog.default = queue.model
                    advice = f" To watch a takeover, `kill -9` a busy worker: {pids}." if count > 1 else ""
                    logger.info("{} is ready.{}", queue.model, advice)
                    print(f"The API and the page are at {listening.url}", flush=True)
                    return
        await asyncio.sleep(_POLL_INTERVAL)


def _client(settings: Settings) -> Client:
    return Client(
        settings.redis_url(),
        password=settings.coordinator_key,
        timeout=QUEUE_TIMEOUT,
        max_waiting=settings.max_waiting,
    )


async def _until_signal(work: Coroutine[Any, Any, None]) -> None:
    """The first signal starts its clean-up, and a second cuts that short."""
    task = asyncio.create_task(work)
    with on_signals(task.cancel), suppress(asyncio.CancelledError):
        await task
