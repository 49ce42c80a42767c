"""Shortens a chat until it fits a model's context. No I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

from worker.errors import ContextOverflow
from worker.interface import ANSWER_SHARE, Capabilities
from worker.prompting import cutting
from worker.protocol import Message

MAX_MEAN_TOKEN_CHARS = 16
"""Prose averages 4 characters a token, and deeply indented code about 7."""
_ALWAYS_READ_CHARS = 2**19
_MIN_RESULT_CHARS = 100


@dataclass(frozen=True)
class TokenLimits:
    """The most tokens in a prompt, and in a prompt with its reply. Infinite where no limit is known."""

    prompt: float
    total: float

    @classmethod
    def of(cls, capabilities: Capabilities, max_input: int | None, max_total: int | None) -> Self:
        total = min(capabilities.max_total_tokens or math.inf, max_total or math.inf)
        return cls(min(capabilities.max_input_tokens or math.inf, max_input or math.inf, total - 1), total)

    @property
    def characters(self) -> float:
        """The most text in a prompt. Runs of spaces make few tokens, and take as long as any text to read."""
        return max(MAX_MEAN_TOKEN_CHARS * self.prompt, _ALWAYS_READ_CHARS)

    def overflow(self, what: str, characters: int = 0) -> ContextOverflow:
        """The error for a part of the prompt that is too long, and has so many characters."""
        limit = f"{self.prompt:.0f} tokens"
        if characters > self.characters:
            limit += f", in at most {self.characters:.0f} characters"
        return ContextOverflow(f"{what} is too long for this model, which reads {limit}.", field="input")


class Measure(Protocol):
    """Tells how many tokens a chat has as a prompt."""

    def characters(self, chat: Sequence[Message]) -> int:
        """About how much text the chat and its tools have."""

    def ids(self, chat: Sequence[Message]) -> list[int]:
        """The chat's tokens. This takes time in proportion to all of its text."""

    def estimate(self, chat: Sequence[Message], limit: float) -> float:
        """About how many there are, or any number above `limit` if there are more than that."""

    def may_fit(self, chat: Sequence[Message], limit: float) -> bool:
        """False only if the chat surely has more tokens than `limit`."""


def fit(
    chat: Sequence[Message], measure: Measure, limits: TokenLimits, *, answer: int, cut: bool
) -> tuple[list[Message], list[int]]:
    """The chat without as many of its oldest turns as have to go, and its token ids.

    If the last turn alone is too long, it is `cut`, or else `ContextOverflow` is raised.
    """
    wanted = min(limits.prompt, limits.total - min(answer, limits.total / ANSWER_SHARE))
    by_turns = partial(last_turns, chat)
    attempts = [(by_turns, count_turns(chat), wanted), (by_turns, 1, limits.prompt)]
    if cut:
        last = by_turns(1)
        longest = max(len(message.content) for message in last)
        attempts += [(partial(keep_ends, last), longest, limit) for limit in (wanted, limits.prompt)]
    for shorten, most, limit in attempts:
        if found := _longest_that_fits(shorten, most, measure, limit):
            return found
    what = "the last message, with the system prompt and any tools,"
    raise limits.overflow(what, measure.characters(by_turns(1)))


def fit_whole(
    chat: Sequence[Message], measure: Measure, limits: TokenLimits
) -> tuple[list[Message], list[int]]:
    """The chat as it is, and its token ids. Raises `ContextOverflow` if those are too many."""
    if found := _longest_that_fits(lambda _: list(chat), 1, measure, limits.prompt):
        return found
    raise limits.overflow("the chat", measure.characters(chat))


def count_turns(chat: Sequence[Message]) -> int:
    return len(_turn_starts(chat))


def last_turns(chat: Sequence[Message], number: int) -> list[Message]:
    """The last `number` turns, each a user's message and what followed it, and every system message."""
    start = _turn_starts(chat)[-number:][0]
    return [message for index, message in enumerate(chat) if index >= start or message.role == "system"]


def keep_ends(chat: Sequence[Message], characters: int) -> list[Message]:
    """The chat with each text cut to its last characters. System messages stay whole."""
    return [
        message if message.role == "system" else message.map_text(lambda text: text[-characters:])
        for message in chat
    ]


def halve_results(chat: Sequence[Message]) -> list[Message]:
    """The chat with its tool results cut to half of the longest."""
    longest = max((len(message.content) for message in chat if message.role == "tool"), default=0)
    characters = max(longest // 2, _MIN_RESULT_CHARS)
    return [
        message.map_text(lambda text: cutting.cut(text, characters)) if message.role == "tool" else message
        for message in chat
    ]


def _turn_starts(chat: Sequence[Message]) -> list[int]:
    spoken = [index for index, message in enumerate(chat) if message.role != "system"]
    return spoken[:1] + [index for index in spoken[1:] if chat[index].role == "user"] or [0]


def _longest_that_fits(
    shorten: Callable[[int], list[Message]], most: int, measure: Measure, limit: float
) -> tuple[list[Message], list[int]] | None:
    """Searches the sizes from 1 to `most` by estimates, and counts exactly only what it would return."""
    size, target = most, limit
    if not measure.may_fit(shorten(most), limit):
        size = _largest(most - 1, lambda size: measure.estimate(shorten(size), limit) <= limit)
    while size:
        chat = shorten(size)
        if len(ids := measure.ids(chat)) <= limit:
            return chat, ids
        # Allow for how far the estimate was off.
        target = min(target, limit * measure.estimate(chat, len(ids)) / len(ids))
        size = _largest(size - 1, lambda size: measure.estimate(shorten(size), target) <= target)  # noqa: B023
    return None


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest size that fits, to within a hundredth, or 0.

    Sizes double at first, which keeps the work in proportion to what fits, however long the chat is.
    """
    fitting, too_large = 0, most + 1
    while too_large - fitting > max(fitting // 100, 1):
        size = min(max(2 * fitting, 1), (fitting + too_large) // 2)
        fitting, too_large = (size, too_large) if fits(size) else (fitting, size)
    return fitting
