"""Finds the point at which a pass's grammar, or its forced call, has to begin. No I/O.

A grammar from the first token would forbid thinking, and calling a tool. So such a pass has two requests.
The first is free, and is given up once the model turns to its answer. The second is constrained, and has the
thought at the end of its prompt. That needs nothing of a backend but a prompt and a grammar.
"""

from worker.interface import Token
from worker.prompting.formats.responses import ResponseReader

MAX_PREAMBLE_CHARS = 300
"""How much prose a model may write on its way to a call."""


class Gate:
    """Lets a free request's thought through, and with `may_call` its calls, but none of its answer."""

    def __init__(self, reader: ResponseReader, *, may_call: bool) -> None:
        self.is_shut = False
        """The model has turned to what has to be constrained."""
        self._reader = reader
        self._may_call = may_call
        self._answer = ""
        self._waiting: list[Token] = []

    @property
    def is_thinking(self) -> bool:
        return self._reader.is_thinking

    @property
    def is_open(self) -> bool:
        """The model is making calls, which the grammar is not meant for. Every later token may pass."""
        return self._may_call and self._reader.is_calling

    def admit(self, token: Token) -> list[Token]:
        """The tokens that belong in the log now. Those of an answer never do, so they cost no budget."""
        if token.reasoning:
            return [token]
        reader, was_thinking = self._reader, self._reader.is_thinking
        answer, reasoning = reader.feed(token.text, special=token.special)
        self._answer = (self._answer + answer).lstrip()
        if not self._may_call:
            self.is_shut = (
                bool(self._answer) or reader.is_calling or (reader.has_thought and not self.is_thinking)
            )
        elif not reader.is_calling:
            self.is_shut = len(self._answer) > MAX_PREAMBLE_CHARS or self._answer.startswith(("{", "[", "`"))
        self._waiting.append(token)
        if not (was_thinking or reasoning or self.is_thinking or self.is_open):
            return []
        admitted, self._waiting = self._waiting, []
        return admitted

    def resume(self, logged: list[Token]) -> None:
        """Take up a pass whose first tokens are in the log already."""
        for token in logged:
            self.admit(token)
        self._waiting = []
