"""Keeps track of whether a worker's backend is up, and still serves the model that it began with."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from time import monotonic

from loguru import logger

from worker.backends.base import Backend
from worker.errors import BackendError, BackendUnavailable, ConfigError
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse

PROBE_TIMEOUT = 15.0
_MIN_PROBE_INTERVAL_SECONDS = 0.05
_OTHER_MODEL = "The model server now runs another model."


class BackendMonitor:
    """A backend, with what its last probe showed.

    A worker's template, tokenizer and queue were chosen for the model at its start. So a backend that comes
    back with another model counts as down, and is asked for nothing.
    """

    def __init__(self, backend: Backend, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.is_up = True
        self.on_probe: Callable[[], None] = lambda: None
        self._backend = backend
        self._has_other_model = False
        self._probing = asyncio.Lock()
        self._probed_at = -math.inf

    def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        if self._has_other_model:
            raise BackendUnavailable(_OTHER_MODEL)
        return self._backend.stream(request)

    async def probe(self) -> None:
        """Check the backend now. Callers that come together share one check. Raises `FatalError`."""
        asked_at = monotonic()
        async with self._probing:
            if self._probed_at < asked_at - _MIN_PROBE_INTERVAL_SECONDS:
                await self._check()
                self._probed_at = monotonic()
        self.on_probe()

    async def _check(self) -> None:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                capabilities = await self._backend.ready()
        except (BackendError, ConfigError, TimeoutError) as error:
            if self.is_up:
                logger.warning("{} Taking no jobs until it is back.", str(error) or "The backend is silent.")
            self.is_up = False
            return
        if capabilities.fingerprint != self.capabilities.fingerprint:
            if not self._has_other_model:
                advice = "Taking no jobs until the first is back. To serve this one, restart the worker."
                logger.error("{} {}", _OTHER_MODEL, advice)
            self.is_up, self._has_other_model = False, True
            return
        if not self.is_up:
            logger.info("The backend is back")
        self.capabilities, self.is_up, self._has_other_model = capabilities, True, False
