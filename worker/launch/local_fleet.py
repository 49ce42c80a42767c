"""A client and a model to talk to: an existing fleet's, or those of a queue and worker of our own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from loguru import logger

from worker.client import Client
from worker.errors import ConfigError
from worker.launch.coordinator import reach_redis
from worker.launch.embedded_queue import embedded_queue
from worker.launch.worker import open_worker
from worker.plugins.sources import Source
from worker.queue.status import QueueStatus
from worker.settings import Settings, WorkerSettings, groups
from worker.settings.sources import flag_of


@dataclass(frozen=True)
class FleetAccess:
    """A client, with the model and the tools that its requests name."""

    client: Client
    model: str
    tools: tuple[str, ...]
    own_worker: asyncio.Task[None] | None = None

    async def unless_worker_fails(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work`, and raise if our own worker fails first, since nobody would take over from it."""
        task = asyncio.create_task(work)
        try:
            done, _ = await asyncio.wait(
                filter(None, [task, self.own_worker]), return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            task.cancel()
            await asyncio.wait([task])
        done.pop().result()


@asynccontextmanager
async def reach_fleet(settings: Settings, *, say: Callable[[str], None]) -> AsyncIterator[FleetAccess]:
    """Connect to the fleet at `--coordinator`, or else start a queue and a worker in this process."""
    async with AsyncExitStack() as stack:
        if settings.coordinator is not None:
            _warn_of_worker_settings(settings)
            await reach_redis(settings)
            client = await stack.enter_async_context(
                Client(settings.redis_url(), password=settings.coordinator_key)
            )
            yield await _existing(client, settings)
            return
        say("Starting a queue and a worker...")
        url = await stack.enter_async_context(embedded_queue())
        own = settings.model_copy(update={"coordinator": url, "coordinator_key": None, "drain_timeout": 0})
        worker = await stack.enter_async_context(open_worker(own))
        running = asyncio.create_task(worker.runner.run())
        try:
            client = await stack.enter_async_context(Client(url))
            yield FleetAccess(client, worker.served_name, worker.tool_names, running)
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)


async def _existing(client: Client, settings: Settings) -> FleetAccess:
    """Choose among a running fleet's models and tools."""
    queues = {queue.model: queue for queue in await client.status() if queue.workers}
    served = f"Served now: {', '.join(queues)}."
    if (model := settings.served_name or settings.model) is None:
        if not queues:
            raise ConfigError(
                "No worker is running on that Redis. Start one with `chat-worker run`, or leave out "
                "--coordinator, and the chat brings its own."
            )
        if len(queues) > 1:
            raise ConfigError(f"Name a model with --model. {served}")
        [model] = queues
    elif model not in queues:
        if queues:
            raise ConfigError(f"No worker serves {model}. {served}")
        logger.warning("No worker serves {} yet, so the answer waits for one", model)
    tools = [name for given in settings.tools for name in _names_in_fleet(given, queues.get(model))]
    return FleetAccess(client, model, tuple(tools))


def _names_in_fleet(given: str, queue: QueueStatus | None) -> list[str]:
    """What a fleet calls the plugin in a value of `--tools`, which may also be the name of one tool."""
    known = {*queue.tools, *queue.plugins} if queue else set()
    names = [given] if given in known else [source.name for source in Source.parse(given).expand()]
    for name in names:
        if queue and name not in known:
            loaded = ", ".join(sorted(known)) or "none"
            raise ConfigError(
                f"--tools: no worker of {queue.model} has {name}. With --coordinator, plugins run in the "
                f"fleet's workers, so give it to `chat-worker run`. They have: {loaded}."
            )
    return names


def _warn_of_worker_settings(settings: Settings) -> None:
    """Name the settings that only a worker of our own would use. A shared file may have them, so go on."""
    used = {*groups.QueueSettings.model_fields, *groups.ModelSettings.model_fields, "tools"}
    used |= groups.TelemetrySettings.model_fields.keys()
    unused = sorted(settings.model_fields_set & (WorkerSettings.model_fields.keys() - used))
    if unused:
        flags = ", ".join(map(flag_of, unused))
        logger.warning(
            "With --coordinator, the fleet's workers answer as they are set up. Not used: {}", flags
        )
