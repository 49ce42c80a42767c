"""From settings to the coordinator that hands out jobs."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from worker.coordinators.base import Coordinator
from worker.coordinators.redis.partitioned import PartitionedCoordinator
from worker.errors import ConfigError
from worker.launch.model import runs_locally
from worker.queue.checks import RedisReport, check_redis
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.servers import Servers, ShardDown
from worker.queue.layout import Queue
from worker.queue.partitions import spread
from worker.settings import Settings

if TYPE_CHECKING:
    from worker.coordinators.oasst import ModelConfig


def model_config_of(settings: Settings) -> "ModelConfig | None":
    """The Open-Assistant model configuration, or `None` if the coordinator is Redis."""
    if not settings.is_open_assistant:
        return None
    from worker.coordinators.oasst import MODEL_CONFIGS

    if (config := MODEL_CONFIGS.get(settings.model_config_name or "")) is None:
        names = ", ".join(MODEL_CONFIGS)
        raise ConfigError(f"--model-config-name (MODEL_CONFIG_NAME) must be one of {names}.")
    return config


def with_model_config(settings: Settings) -> Settings:
    """The settings, with what an Open-Assistant model configuration implies."""
    if (config := model_config_of(settings)) is None:
        return settings
    if config.model_id == "_lorem":
        return settings.model_copy(update={"backend": "lorem", "backend_url": []})
    quantize = settings.quantize or ("int8" if config.quantized and runs_locally(settings) else None)
    context = min(settings.max_context or config.max_total_length, config.max_total_length)
    return settings.model_copy(
        update={"model": settings.model or config.model_id, "quantize": quantize, "max_context": context}
    )


async def reach_redis(settings: Settings) -> RedisReport:
    """Check Redis before a model is loaded. Raises `ConfigError`."""
    servers = Servers(RedisAddress.parse(settings.redis_url(), settings.coordinator_key))
    first = Queue.of_model(settings.served_name or settings.model or "")
    try:
        *others, last = spread(first, settings.partitions)
        for queue in others:  # A worker can start while some of its partitions' shards are down.
            with suppress(ShardDown):
                async with servers.while_up(queue):
                    return await check_redis(servers, queue)
        return await check_redis(servers, last)
    finally:
        await servers.close()


def create_coordinator(
    settings: Settings,
    served_name: str,
    plugins: Mapping[str, Sequence[str]],
    media: Collection[str],
    markers: Sequence[str],
    asking_tools: Collection[str] = (),
) -> Coordinator:
    """The coordinator, not yet entered. `plugins` has the names of each one's tools.

    `markers` are the turn markers of the chat format, and `asking_tools` the tools that ask for approval.
    """
    if (config := model_config_of(settings)) is None:
        return PartitionedCoordinator(
            settings.redis_url(),
            model=served_name,
            partitions=settings.partitions,
            key=settings.coordinator_key,
            concurrency=settings.concurrency,
            lease=settings.lease,
            retention=settings.retention,
            tools={tool for tools in plugins.values() for tool in tools},
            asking_tools=asking_tools,
            plugins=plugins,
            media=media,
            retry_timeout=settings.retry_timeout,
        )
    from worker.coordinators.oasst import OasstCoordinator

    return OasstCoordinator(
        settings.coordinator or "",
        key=settings.coordinator_key or "",
        model_config=config,
        concurrency=settings.concurrency,
        reconnect=settings.reconnect,
        stop=markers if settings.stop_at_markers else (),
        startup_timeout=settings.startup_timeout,
    )
