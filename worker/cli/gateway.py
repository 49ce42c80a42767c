"""`chat-worker gateway`: the HTTP API in front of a queue."""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loguru import logger

from worker.cli.flags import with_settings
from worker.client import Client
from worker.errors import ConfigError, QueueUnavailable
from worker.gateway.auth import ApiKey, parse_keys
from worker.gateway.options import GatewayOptions
from worker.gateway.server import Listening, listen
from worker.launch.process import on_signals, run_async, until_signal
from worker.settings import Settings, groups
from worker.settings.gateway import GatewaySettings, HttpSettings
from worker.settings.sources import read_toml

QUEUE_TIMEOUT = 3.0
"""How long a request waits for a Redis that is away, before it gets 503."""


@with_settings(
    groups.QueueSettings, groups.ModelSettings, HttpSettings, GatewaySettings, groups.TelemetrySettings
)
def gateway(settings: Settings) -> None:
    """Serve the HTTP API and the page. Requests that name no model get --model, or the only one served."""
    run_async(until_signal(_serve(settings, gateway_options(settings))), settings)


async def _serve(settings: Settings, options: GatewayOptions) -> None:
    async with gateway_client(settings) as client, listen(client, options) as listening:
        with reloading_keys(settings, listening):
            try:
                await client.models()  # A wrong password ends the process here.
            except QueueUnavailable as error:
                logger.warning("{} Requests get 503 until it answers.", error)
            logger.info("The API and the page are at {}", listening.url)
            await asyncio.Event().wait()


@contextmanager
def reloading_keys(settings: Settings, listening: Listening) -> Iterator[None]:
    """During the block, read the keys file again at each SIGHUP, if there is one."""
    path = settings.keys_file
    if path is None or sys.platform == "win32":
        yield
        return

    def reload() -> None:
        try:
            keys = _read_keys(path)
        except ConfigError as error:
            logger.error("{} The keys that were read before stay in force.", error)
        else:
            listening.use_keys(keys)
            logger.info("Read {} again. Keys in force: {}.", path, len(keys))

    with on_signals(reload, signal.SIGHUP):
        yield


def _read_keys(path: str) -> list[ApiKey]:
    return parse_keys(read_toml(Path(path)), path)


def gateway_options(settings: Settings) -> GatewayOptions:
    """The gateway's share of the settings, with its keys. Raises `ConfigError` for a bad keys file."""
    values = settings.model_dump(include=set(GatewayOptions.model_fields), exclude_none=True)
    values["model"] = settings.served_name or settings.model
    if settings.keys_file is not None:
        values["keys"] = _read_keys(settings.keys_file)
    return GatewayOptions(**values)


def gateway_client(settings: Settings) -> Client:
    return Client(
        settings.redis_url(),
        password=settings.coordinator_key,
        timeout=QUEUE_TIMEOUT,
        max_waiting=settings.max_waiting,
    )
