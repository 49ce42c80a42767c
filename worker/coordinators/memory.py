"""A job that never meets a queue, for trying plugins."""

import asyncio
from collections.abc import Sequence
from typing import NoReturn

from worker.protocol import Event, WorkRequest


class MemoryJob:
    """A job that keeps its events in a list, and is never interrupted."""

    history: Sequence[Event] = ()
    waited = 0.0
    birth = ""
    can_reset = True

    def __init__(self, request: WorkRequest) -> None:
        self.request = request
        self.events: list[Event] = []

    async def send(self, event: Event) -> None:
        self.events.append(event)

    commit = send

    async def interrupted(self) -> NoReturn:
        while True:
            await asyncio.Event().wait()

    async def release(self, *, force: bool = False) -> bool:
        return False
