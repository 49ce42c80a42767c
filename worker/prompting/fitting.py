"""Shortens a chat until it fits a model's context. No I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from worker.errors import ContextOverflow
from worker.interface import ANSWER_SHARE, Capabilities
from worker.protocol import Message

_CUT_MARK = "\n[The rest was cut.]"
_MIN_RESULT_CHARS = 100

Encoder = Callable[[Sequence[Message]], list[int] | None]
"""Gives a chat's token ids, or `None` for a chat that is plainly too long."""


@dataclass(frozen=True)
class TokenLimits:
    """The most tokens in a prompt, and in a prompt with its reply. Infinite where no limit is known."""

    prompt: float
    total: float

    @classmethod
    def of(cls, capabilities: Capabilities, max_input: int | None, max_total: int | None) -> Self:
        total = min(capabilities.max_total_tokens or math.inf, max_total or math.inf)
        return cls(min(capabilities.max_input_tokens or math.inf, max_input or math.inf, total - 1), total)

    def overflow(self, what: str) -> ContextOverflow:
        return ContextOverflow(
            f"{what} is too long for this model, which reads {self.prompt:.0f} tokens.", field="input"
        )


def fit(
    chat: Sequence[Message], encode: Encoder, limits: TokenLimits, *, answer: int, cut: bool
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
        if found := _longest_that_fits(shorten, most, encode, limit):
            return found
    raise limits.overflow("the last message, with the system prompt and any tools,")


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


def marked_cut(text: str, characters: int) -> str:
    """The text's first characters, and a note to the model if there were more."""
    return text if len(text) <= characters else text[: characters - len(_CUT_MARK)] + _CUT_MARK


def halve_results(chat: Sequence[Message]) -> list[Message]:
    """The chat with its tool results cut to half of the longest."""
    longest = max((len(message.content) for message in chat if message.role == "tool"), default=0)
    characters = max(longest // 2, _MIN_RESULT_CHARS)
    return [
        message.map_text(lambda text: marked_cut(text, characters)) if message.role == "tool" else message
        for message in chat
    ]


def _turn_starts(chat: Sequence[Message]) -> list[int]:
    spoken = [index for index, message in enumerate(chat) if message.role != "system"]
    return spoken[:1] + [index for index in spoken[1:] if chat[index].role == "user"] or [0]


def _longest_that_fits(
    shorten: Callable[[int], list[Message]], most: int, encode: Encoder, limit: float
) -> tuple[list[Message], list[int]] | None:
    """Searches the sizes from 1 to `most`.

    Most chats fit whole, so that is tried first. Then sizes double, which keeps the work in proportion to
    what fits, however long the chat is.
    """
    found, fits, too_long, size = None, 0, most + 1, most
    while fits < size < too_long:
        chat = shorten(size)
        if (ids := encode(chat)) is not None and len(ids) <= limit:
            found, fits = (chat, ids), size
        else:
            too_long = size
        size = min(max(2 * fits, 1), (fits + too_long) // 2)
    return found
