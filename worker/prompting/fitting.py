"""Shortens a chat until it fits a model's context. No I/O."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from worker.errors import ContextOverflow
from worker.interface import ANSWER_SHARE, Capabilities
from worker.protocol import Message

_CUT_MARK = "\n[The rest was cut.]"
_MIN_RESULT_CHARS = 100

TokenCounter = Callable[[Sequence[Message]], float]


@dataclass(frozen=True)
class TokenLimits:
    """In tokens, and infinite where no limit is known."""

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
    chat: Sequence[Message], count: TokenCounter, room: TokenLimits, *, answer: int, cut: bool
) -> list[Message]:
    """Drop the oldest whole turns. If the last alone is too long, `cut` it or raise `ContextOverflow`."""
    wanted = min(room.prompt, room.total - min(answer, room.total / ANSWER_SHARE))
    if count(chat) <= wanted:
        return list(chat)
    turns = count_turns(chat)
    # Doubling first keeps the work in proportion to what fits, however long the thread is.
    ceiling = 1
    while ceiling < turns and count(last_turns(chat, ceiling)) <= wanted:
        ceiling *= 2
    kept = _most_that_fit(min(ceiling, turns), lambda number: count(last_turns(chat, number)) <= wanted)
    if kept:
        return last_turns(chat, kept)

    last = last_turns(chat, 1)
    if count(last) <= room.prompt:
        return last
    if cut:
        longest = max(len(message.content) for message in last)
        for limit in (wanted, room.prompt):
            if size := _most_that_fit(longest, lambda size: count(keep_ends(last, size)) <= limit):  # noqa: B023
                return keep_ends(last, size)
    raise room.overflow("the last message, with the system prompt and any tools,")


def count_turns(chat: Sequence[Message]) -> int:
    return len(_turn_starts(chat))


def last_turns(chat: Sequence[Message], number: int) -> list[Message]:
    """So many turns, each a user's message and what followed it, and every system message."""
    start = _turn_starts(chat)[-number:][0]
    return [message for index, message in enumerate(chat) if index >= start or message.role == "system"]


def keep_ends(chat: Sequence[Message], characters: int) -> list[Message]:
    return [
        message if message.role == "system" else message.map_text(lambda text: text[-characters:])
        for message in chat
    ]


def marked_cut(text: str, characters: int) -> str:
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


def _most_that_fit(most: int, fits: Callable[[int], bool]) -> int:
    return bisect_left(range(1, most + 1), True, key=lambda number: not fits(number))
