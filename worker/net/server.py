"""A listening socket for an aiohttp application."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from loguru import logger

from worker.errors import ConfigError

_BACKLOG = 4096


@asynccontextmanager
async def serve_http(app: web.Application, host: str, port: int, **options: Any) -> AsyncIterator[int]:
    """Serves during the block, and yields the port. `options` are `AppRunner`'s. Raises `ConfigError`."""
    log = logging.getLogger(__name__)
    log.addFilter(_is_our_fault)
    # An access log would hold the tokens in URLs.
    runner = web.AppRunner(app, access_log=None, logger=log, **options)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {host}:{port}: {error.strerror}. See --host and --port."
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filters out aiohttp's record of a malformed request, which quotes it, and so perhaps its key."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError):
        logger.debug("A request was not valid HTTP")
        return False
    return True
