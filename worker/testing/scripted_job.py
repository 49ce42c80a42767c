"""A job in memory whose user cancels, or whose worker dies, at a chosen event."""

import asyncio
from dataclasses import dataclass
from typing import get_args

from worker.coordinators.memory import MemoryJob
from worker.protocol import Event, Final, PausedResponse
from worker.protocol.state import ReplyState
from worker.reply.run import ReplyRun, ReplyServices


@dataclass
class Mishaps:
    """The types of the events at which something goes wrong. Each is cleared once it has happened."""

    cancel_after: str | None
    takeover_before: str | None

    def __post_init__(self) -> None:
        types = [kind.type for kind in get_args(Event)]
        for name, given in vars(self).items():
            if given not in (None, *types):
                raise ValueError(f"{name} takes the type of an event: {', '.join(types)}")


class ScriptedJob(MemoryJob):
    """One worker's hold on a job. Like Redis, it stores nothing more once that hold has ended."""

    def __init__(self, earlier: MemoryJob, mishaps: Mishaps) -> None:
        super().__init__(earlier.request, earlier.events, decisions=earlier.decisions)
        self.has_died = False
        self._is_cancelled = False
        self._mishaps = mishaps
        self._worker: asyncio.Task[None] | None = None

    async def run(self, services: ReplyServices) -> None:
        """Run the reply until it ends or pauses, or its worker dies."""
        async with asyncio.TaskGroup() as tasks:
            self._worker = tasks.create_task(ReplyRun(services, self).run())
        if self._is_cancelled:  # Readers make the final event from what was stored by then.
            self.events.append(ReplyState(self.request.id, self.events).success("cancelled"))

    async def send(self, event: Event) -> None:
        if not (self.has_died or self._is_cancelled):
            self._store(event)
        if self.has_died or (self._is_cancelled and not isinstance(event, Final | PausedResponse)):
            await asyncio.Event().wait()  # The reply is about to be stopped, and must start nothing more.

    commit = send

    def _store(self, event: Event) -> None:
        mishaps = self._mishaps
        if event.type == mishaps.takeover_before and self._worker is not None:
            mishaps.takeover_before, self.has_died = None, True
            self._worker.cancel()
            return
        self.events.append(event)
        if event.type == mishaps.cancel_after and not isinstance(event, Final):
            mishaps.cancel_after, self._is_cancelled = None, True
            if not self.is_paused:  # A paused reply has no worker to tell.
                self.cancel()
