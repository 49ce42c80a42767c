"""Compares what a backend generates again with what is in the log already. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from worker.interface import Token


class Diverged(Exception):
    """The backend wrote something other than the log has."""


class Replay:
    """Passes over the tokens that repeat the log, and raises `Diverged` at one that contradicts it.

    Texts are compared, not tokens, since a server need not split a text the same way twice. Once the answer
    has begun, only the answer is compared: a model that thinks differently can still say the same.
    A special token counts as text only if it is one of the `markers` that the worker reads.
    """

    def __init__(self, logged: Sequence[Token], markers: Collection[str] = ()) -> None:
        self._markers = markers
        self.seen: list[Token] = []
        answer = "".join(token.text for token in logged if not (token.reasoning or self._is_blank(token)))
        self._is_thinking = not answer
        self._expected = answer or "".join(token.text for token in logged if not self._is_blank(token))
        self._blanks = sum(1 for _ in takewhile(self._is_blank, reversed(logged)))

    @property
    def is_behind(self) -> bool:
        """Some logged text has not come again yet."""
        return bool(self._expected)

    def absorb(self, token: Token) -> Token | None:
        """What the token adds to the log. Once that is not `None`, the replay is over."""
        self.seen.append(token)
        if not self.is_behind:
            if self._blanks and self._is_blank(token):
                self._blanks -= 1
                return None
            return token
        if self._is_blank(token) or (token.reasoning and not self._is_thinking):
            return None
        if token.reasoning != self._is_thinking:
            raise Diverged
        expected, self._expected = self._expected, self._expected[len(token.text) :]
        if expected.startswith(token.text):
            return None
        if token.text.startswith(expected):
            return replace(token, text=token.text[len(expected) :], id=-1)
        raise Diverged

    def _is_blank(self, token: Token) -> bool:
        return not token.text or (token.special and token.text not in self._markers)
