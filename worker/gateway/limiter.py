"""Lets a burst of requests at Redis a few at a time."""

import asyncio
from collections.abc import Coroutine
from contextlib import closing
from typing import Any, TypeVar

from worker.errors import QueueUnavailable

T = TypeVar("T")

CALLS_AT_ONCE = 12


class CallLimiter:
    """A call's timeout then measures Redis and not the crowd, and open streams still get their turn."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(CALLS_AT_ONCE)
        self._failures = 0

    async def through(self, call: Coroutine[Any, Any, T]) -> T:
        """Those in line when a call finds Redis away fail with it, so that none waits much longer."""
        failures_before = self._failures
        with closing(call):
            async with self._places:
                if self._failures != failures_before:
                    raise QueueUnavailable("Redis did not answer in time.")
                try:
                    return await call
                except QueueUnavailable:
                    self._failures += 1
                    raise
