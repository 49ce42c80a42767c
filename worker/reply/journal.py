"""A reply's events, on their way out, and where they have got to.

All that the pipeline knows of its progress is in here and comes from events, so a job that was taken
over is in the same state as one that ran here from the start.
"""

from collections.abc import Awaitable
from typing import Any

from worker.coordinators.base import Job
from worker.errors import ReplyDiverged
from worker.interface import Token
from worker.protocol import (
    AttemptStarted,
    Event,
    PromptTokensResponse,
    ReasoningResponse,
    ResetResponse,
    RewrittenPromptResponse,
    TokenResponse,
)
from worker.protocol.state import ReplyState


class Journal:
    """A reply is made in passes of the model: one, or more if it calls tools."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.id = job.request.id
        self.state = ReplyState(self.id)
        self.rewrite: RewrittenPromptResponse | None = None
        self.has_prompt_tokens = False
        self.ending: TokenResponse | None = None
        """The event that ended the last whole pass."""
        self.last_turn_spoke = False
        self.rounds = 0
        """How many passes ended in calls."""
        self.open_tokens = 0
        """How many the pass under way has."""
        # Their texts, ids and kinds. An object for each token would bring long garbage collections.
        self._raw: list[Any] = []
        self.reasoning_events = 0
        """Since the last whole pass."""
        self.first_token_at: float | None = None
        """On this worker."""
        self._settled_text = ""
        self._ids_are_foreign = False
        for event in job.history:
            self.note(event)

    def send(self, event: Event) -> Awaitable[None]:
        self.note(event)
        return self.job.send(event)

    def commit(self, event: Event) -> Awaitable[None]:
        self.note(event)
        return self.job.commit(event)

    def note(self, event: Event) -> None:
        """Take an event into account without sending it."""
        earlier_attempt = self.state.attempt
        self.state.add(event)
        match event:
            case TokenResponse(finish_reason=None):
                if event.generated:
                    text = event.text if event.raw_text is None else event.raw_text
                    self._raw += (text, event.token_id, event.special, event.reasoning)
                    self.open_tokens += 1
            case TokenResponse():
                self.last_turn_spoke = bool(self.state.text[len(self._settled_text) :].strip())
                self.ending, self._settled_text = event, self.state.text
                self.rounds += bool(event.calls)
                self._open_new_pass()
            case ResetResponse():
                self._open_new_pass()
            case ReasoningResponse():
                self.reasoning_events += 1
            case AttemptStarted() if earlier_attempt and self.open_tokens:
                self._ids_are_foreign |= event.fingerprint != earlier_attempt.fingerprint
            case RewrittenPromptResponse():
                self.rewrite = event
            case PromptTokensResponse():
                self.has_prompt_tokens = True

    def raw_tokens(self) -> list[Token]:
        """The open pass, as the backend gave it."""
        return [
            Token(
                text=text, id=-1 if self._ids_are_foreign else token_id, special=special, reasoning=reasoning
            )
            for text, token_id, special, reasoning in zip(
                *(self._raw[field::4] for field in range(4)), strict=True
            )
        ]

    async def restart_pass(self) -> None:
        """Raises `ReplyDiverged` if its reader has text of this pass, and cannot be told to discard it."""
        if not self.job.can_reset and self.state.text != self._settled_text:
            raise ReplyDiverged
        await self.send(ResetResponse(request_id=self.id))
        await self.restore_settled_text()

    async def restore_settled_text(self) -> None:
        """A reset makes readers discard all text, but what came before a tool call stands."""
        if self._settled_text and not self.state.text:
            event = TokenResponse(request_id=self.id, text=self._settled_text, generated=False)
            if self.job.can_reset:
                await self.send(event)
            else:
                self.note(event)  # Its reader has discarded nothing.

    def _open_new_pass(self) -> None:
        self._raw, self._ids_are_foreign = [], False
        self.open_tokens = self.reasoning_events = 0
