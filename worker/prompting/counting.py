"""Estimates how many tokens a text has, at a cost that depends on the limit and not on the text."""

import re
from collections.abc import Iterable, Iterator

from worker.prompting.cancellation import checkpoint
from worker.prompting.escaping import TOKEN_BREAK
from worker.prompting.template import ChatTemplate

MAX_TOKEN_CHARS = 64
"""No text averages this many characters a token, so anything longer need not be tokenized to be refused."""
_PIECE_CHARS = 8192


class TokenCounter:
    """Counts for one prompt. Texts are tokenized in pieces, and no piece twice, so a search is cheap.

    A piece's edge may cost a token or two that the whole text does not have. Methods block.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._counts: dict[str, int] = {}

    def count(self, texts: Iterable[str], limit: float) -> int:
        """The tokens of these texts together. Counting stops once there are more than `limit`."""
        total = 0
        for piece in (piece for text in texts for piece in _from_end(text)):
            total += self._count(piece)
            if total > limit:
                break
        return total

    def count_chat(self, text: str, limit: float) -> int:
        """Like `count`, for a rendered chat. Its turns are the same pieces in every shortening of it."""
        markers = [re.escape(marker) for marker in self._template.boundaries]
        return self.count(reversed(re.split(f"(?={'|'.join(markers) or '(?!)'})", text)), limit)

    def ending(self, text: str, tokens: float) -> str:
        """An end of the text that has more than so many tokens, or all of the text."""
        total = length = 0
        for piece in _from_end(text):
            if total > tokens:
                break
            total, length = total + self._count(piece) - 2, length + len(piece)
        return text[len(text) - length :]

    def _count(self, piece: str) -> int:
        if piece not in self._counts:
            checkpoint()
            self._counts[piece] = len(self._template.encode(piece.replace(TOKEN_BREAK, " "), as_prompt=False))
        return self._counts[piece]


def _from_end(text: str) -> Iterator[str]:
    """Pieces that stay the same when a text loses its start."""
    return (text[max(end - _PIECE_CHARS, 0) : end] for end in range(len(text), 0, -_PIECE_CHARS))
