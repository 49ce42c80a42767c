"""A reply's events on their way out, and the state that they add up to.

All that a worker knows of a reply's progress comes from events, so a job that was taken over is in the same
state as one that ran here from the start.
"""

from collections.abc import Awaitable

from worker.coordinators.base import Job
from worker.errors import ReplyDiverged
from worker.protocol import Event, PausedResponse, ResetResponse, TokenResponse
from worker.protocol.state import PASS_SEPARATOR, ReplyState
from worker.reply.channel import Channel
from worker.reply.open_pass import OpenPass


class Journal:
    """Sends a job's events, and keeps `state` and `open_pass` in step with its log."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.state = ReplyState(job.request.id)
        self.open_pass = OpenPass()
        self.channel = Channel(job)
        self.first_token_at: float | None = None
        """When this worker got its first token of the reply, by the monotonic clock."""
        self._last: Event | None = None
        for event in job.history:
            self.note(event)

    def send(self, event: Event) -> Awaitable[None]:
        self.note(event)
        return self.job.send(event)

    def commit(self, event: Event) -> Awaitable[None]:
        """Send an event, and wait until it is stored."""
        self.note(event)
        return self.job.commit(event)

    def note(self, event: Event) -> None:
        """Take an event into account without sending it."""
        self._last = event
        self.state.apply(event)
        self.open_pass.apply(event)

    async def pause(self, timeout: float) -> None:
        """Leave the job to wait for decisions about its pending requests. Nothing can be sent afterwards."""
        state = self.state
        if not isinstance(self._last, PausedResponse):  # Or the last worker died just as it paused.
            numbers = tuple(asked.number for asked in state.pending)
            await self.send(
                PausedResponse(request_id=state.id, timeout=timeout, usage=state.usage, waits_for=numbers)
            )
        await self.job.release(force=True)

    async def reset(self, event: ResetResponse) -> None:
        """Retract the open pass. Raises `ReplyDiverged` if the reader has its text and cannot discard it."""
        if self.state.open_text and not self.job.can_reset:
            raise ReplyDiverged
        await self.send(event)
        await self.resend_settled_text()

    async def resend_settled_text(self) -> None:
        """Give readers back the text of the finished passes, if a reset has taken it from them."""
        if text := self.state.text_to_resend:
            event = TokenResponse(request_id=self.state.id, text=text, generated=False)
            if self.job.can_reset:
                await self.send(event)
            else:
                self.note(event)  # Its reader has discarded nothing.

    async def part_passes(self, coming: str) -> None:
        """Call it before a pass's first text, which must not run into the last word of the pass before."""
        if not self.state.open_text and self.state.text[-1:].strip() and not coming[0].isspace():
            await self.send(TokenResponse(request_id=self.state.id, text=PASS_SEPARATOR, generated=False))
