"""Lets the gateway's calls to Redis go a few at a time, in order.

A call's timeout then measures Redis and not a burst of requests, and open streams still get their turn.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import closing
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from worker.errors import QueueUnavailable

T = TypeVar("T")


class _Line:
    """The calls for one queue."""

    def __init__(self, size: int) -> None:
        self.places = asyncio.Semaphore(size)
        self.outages = 0


class CallLines:
    """A line of `size` places for each queue, so that a shard that is down holds up only its own calls."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lines: WeakValueDictionary[str, _Line] = WeakValueDictionary()
        """Those with a call in them. Callers make up ids, so no other may be kept."""

    async def run(
        self, call: Coroutine[Any, Any, T], places: asyncio.Semaphore | None = None, *, on: str = ""
    ) -> T:
        """Run a call in its turn. If one finds Redis away, all that wait in its line fail with it.

        `on` is a queue's tag or an id that starts with one, unless the call can use any shard. With `places`,
        the call waits for one of those and not for its line's.
        """
        tag = on.partition("-")[0]
        line = self._lines.get(tag)
        if line is None:
            line = self._lines[tag] = _Line(self._size)
        outages_before = line.outages
        with closing(call):
            async with places or line.places:
                if line.outages != outages_before:
                    raise QueueUnavailable("Redis did not answer in time.")
                try:
                    return await call
                except QueueUnavailable:
                    line.outages += 1
                    raise
