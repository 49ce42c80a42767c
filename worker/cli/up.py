"""`chat-worker up`: a queue and a gateway in this process, and workers as its children."""

import asyncio
from contextlib import AsyncExitStack, suppress

from loguru import logger

from worker._util.host import usable_cores
from worker.cli.flags import with_settings
from worker.cli.gateway import gateway_client, gateway_options, reloading_keys
from worker.client import Client
from worker.errors import QueueUnavailable
from worker.gateway.options import GatewayOptions
from worker.gateway.own_workers import own_workers
from worker.gateway.server import Listening, listen
from worker.launch.children import Children
from worker.launch.embedded_queue import embedded_queue
from worker.launch.process import run_async, until_signal
from worker.settings import Settings, WorkerSettings
from worker.settings.gateway import FleetSettings, GatewaySettings, HttpSettings

_POLL_INTERVAL = 0.1


@with_settings(FleetSettings, HttpSettings, GatewaySettings, WorkerSettings)
def up(settings: Settings) -> None:
    """Run a queue, workers and a gateway on this machine. With --coordinator it uses that Redis."""
    # The workers stop with the gateway, so open requests have nothing to wait for.
    settings = settings.with_defaults(shutdown_timeout=0.2)
    run_async(until_signal(_serve(settings, gateway_options(settings))), settings)


async def _serve(settings: Settings, options: GatewayOptions) -> None:
    async with AsyncExitStack() as stack:
        if has_own_queue := settings.coordinator is None:
            url = await stack.enter_async_context(embedded_queue())
            settings = settings.model_copy(update={"coordinator": url, "coordinator_key": None})
        client = await stack.enter_async_context(gateway_client(settings))
        threads = settings.threads or max(1, usable_cores() // settings.workers)
        for_workers = settings.model_copy(update={"port": None, "threads": threads})
        children = Children(for_workers, [{}] * settings.workers)
        listening = await stack.enter_async_context(listen(client, options, children))
        stack.enter_context(reloading_keys(settings, listening))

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
    while True:
        with suppress(QueueUnavailable):
            for queue in await client.status(await client.models()):
                pids = sorted(own_workers(children, [queue]).values())
                if len(pids) == count:
                    # From now on its jobs wait, even while all of its workers are being replaced.
                    listening.catalog.default = queue.model
                    advice = f" To watch a takeover, kill a busy worker: {pids}." if count > 1 else ""
                    logger.info("{} is ready.{}", queue.model, advice)
                    print(f"The API and the page are at {listening.url}", flush=True)
                    return
        await asyncio.sleep(_POLL_INTERVAL)
