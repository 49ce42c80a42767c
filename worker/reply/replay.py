"""Compares what a backend generates again with what is in the log already. No I/O."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from worker.interface import Token


class Diverged(Exception):
    """The backend wrote something other than the log has."""


class Replay:
    """Texts are compared, not tokens, since a server need not split a text the same way twice."""

    def __init__(self, logged: Sequence[Token]) -> None:
        self.seen: list[Token] = []
        self._expected = {
            reasoning: "".join(t.text for t in logged if t.reasoning == reasoning and not t.special)
            for reasoning in (False, True)
        }
        self._blanks = sum(1 for _ in takewhile(_is_blank, reversed(logged)))

    @property
    def is_behind(self) -> bool:
        """Some logged text has not come again yet."""
        return any(self._expected.values())

    def absorb(self, token: Token) -> Token | None:
        """What the token adds to the log. Once that is not `None`, the replay is over."""
        self.seen.append(token)
        if not self.is_behind:
            if self._blanks and _is_blank(token):
                self._blanks -= 1
                return None
            return token
        if token.special:
            return None
        expected = self._expected[token.reasoning]
        if expected.startswith(token.text):
            self._expected[token.reasoning] = expected[len(token.text) :]
            return None
        if token.text.startswith(expected) and not self._expected[not token.reasoning]:
            self._expected[token.reasoning] = ""
            return replace(token, text=token.text[len(expected) :], id=-1)
        raise Diverged


def _is_blank(token: Token) -> bool:
    return token.special or not token.text


def without_half_made_character(tokens: Sequence[Token]) -> Sequence[Token]:
    """Those tokens have no text yet, so a backend that continues from text has to make them again."""
    end = len(tokens)
    while end and not tokens[end - 1].text:
        end -= 1
    return tokens[:end]
