"""The unfinished pass of a reply, as its backend wrote it. No I/O."""

from collections.abc import Iterator
from typing import Any

from worker.interface import Token
from worker.protocol import AttemptStarted, Event, ReasoningResponse, ResetResponse, TokenResponse

_FIELDS_PER_TOKEN = 4


class OpenPass:
    """What a worker needs to continue a pass. Readers never need it, so it is no part of `ReplyState`."""

    def __init__(self) -> None:
        self._fingerprint: str | None = None
        self.markup = ""
        """How the last attempt read its tokens."""
        self._begin()

    def _begin(self) -> None:
        self.thought: str | None = None
        """What the model wrote before its constraint came into force. `tokens` are those after that."""
        self.thought_tokens = 0
        self._forget_tokens()

    def _forget_tokens(self) -> None:
        self.reasoning_events = 0
        # Text, id, `special` and `reasoning` in turn. An object for each token brings garbage collections.
        self._fields: list[Any] = []
        self._ids_are_foreign = False

    def __len__(self) -> int:
        return len(self._fields) // _FIELDS_PER_TOKEN

    @property
    def text(self) -> str:
        """The pass's tokens as they were written, markup included."""
        return "".join(text for text, _, _, is_reasoning in self._rows() if not is_reasoning)

    def apply(self, event: Event) -> None:
        if isinstance(event, TokenResponse):
            if event.finish_reason:
                self._begin()
            elif event.generated:
                text = event.text if event.raw_text is None else event.raw_text
                self._fields += (text, event.token_id, event.special, event.reasoning)
        elif isinstance(event, ReasoningResponse):
            self.reasoning_events += 1
        elif isinstance(event, ResetResponse):
            self._begin()
        elif isinstance(event, AttemptStarted):
            self.markup = event.markup
            if event.constrained and self.thought is None:
                self.thought, self.thought_tokens = self.text, len(self)
                self._forget_tokens()
            self._ids_are_foreign |= bool(self._fields) and event.fingerprint != self._fingerprint
            self._fingerprint = event.fingerprint

    def tokens(self) -> list[Token]:
        """The pass's tokens. They have no ids if a model with another vocabulary wrote some of them."""
        return [
            Token(text=text, id=-1 if self._ids_are_foreign else token_id, special=special, reasoning=thought)
            for text, token_id, special, thought in self._rows()
        ]

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        columns = (self._fields[start::_FIELDS_PER_TOKEN] for start in range(_FIELDS_PER_TOKEN))
        return zip(*columns, strict=True)
