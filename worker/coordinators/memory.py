"""A job that never meets a queue, for trying plugins."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from typing import Self

from pydantic import JsonValue

from worker.coordinators.base import Interruption, Job
from worker.protocol import Event, Final, JsonObject, PausedResponse, UserRequest, WorkRequest
from worker.protocol.decisions import REQUEST_TYPES, Choice, Decision, Requests
from worker.protocol.state import ReplyState


class MemoryJob(Job):
    """A job that keeps its events in a list.

    A run of it ends when it pauses. Decide what is `pending`, and then run the job that `resumed` gives.
    Decisions are checked, and refused, as `Client` does it.
    """

    waited = 0.0
    birth = ""
    route = None
    can_reset = True

    def __init__(
        self,
        request: WorkRequest,
        history: Sequence[Event] = (),
        *,
        pause_for: Collection[str] = REQUEST_TYPES,
        decisions: Mapping[int, Decision] = {},
    ) -> None:
        self.request, self.history, self.pause_for = request, tuple(history), pause_for
        self.decisions = dict(decisions)
        self.events = list(history)
        """The whole log, `history` included."""
        self._cancelled = asyncio.Event()

    @property
    def is_paused(self) -> bool:
        return bool(self.events) and isinstance(self.events[-1], PausedResponse)

    @property
    def pending(self) -> list[UserRequest]:
        return self._requests().pending

    def approve(self, call_id: str, arguments: JsonObject | None = None) -> None:
        self._decide(call_id, Decision.read("approved", arguments=arguments))

    def deny(self, call_id: str, reason: str = "") -> None:
        self._decide(call_id, Decision.read("denied", reason=reason))

    def answer(self, call_id: str, answer: JsonValue) -> None:
        self._decide(call_id, Decision.read("answered", answer=answer))

    def cancel(self) -> None:
        """Interrupt its run, or the next one."""
        self._cancelled.set()

    def resumed(self) -> Self:
        """The job as the next worker gets it."""
        job = type(self)(self.request, self.events, pause_for=self.pause_for, decisions=self.decisions)
        job._cancelled = self._cancelled
        return job

    async def send(self, event: Event) -> None:
        self.events.append(event)

    commit = send

    async def interrupted(self) -> Interruption:
        await self._cancelled.wait()
        return Interruption.CANCELLED

    async def release(self, *, force: bool = False) -> bool:
        return self.is_paused

    def _requests(self) -> Requests:
        has_ended = any(isinstance(event, Final) for event in self.events[-1:])
        return Requests(ReplyState(self.request.id, self.events), self.decisions, has_ended=has_ended)

    def _decide(self, call_id: str, decision: Decision) -> None:
        if (asked := self._requests().accept(Choice(call_id, decision))) is not None:
            self.decisions = {**self.decisions, asked.number: decision}
