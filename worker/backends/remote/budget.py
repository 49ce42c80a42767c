"""Chooses how many tokens to ask a server for. No I/O.

Without a tokenizer the worker cannot know how much room a prompt leaves, so a budget may be too high. Most
servers refuse such a request, and say in the refusal what would fit.
"""

from worker.interface import ANSWER_SHARE, GenerateStreamRequest
from worker.protocol import Message

OPEN_ENDED_TOKENS = 2**20
"""No model writes this much, so a budget above it means "what the context allows"."""
GUESSED_TOKENS = 2**15
"""Stands for such a budget where the server needs a number, and does not say how long its context is."""
MIN_BYTES_PER_TOKEN = 2
"""For a guess at a prompt's length that is seldom too low."""

_MIN_HALVED_TOKENS = 16
_MIN_HALVED_TOKENS_IN_CHAT = 1024


def first_budget(wanted: int, context: int | None) -> int:
    """The budget to try first, which is within the context if that is known."""
    if context is not None:
        return max(min(wanted, context - 1), 1)
    return GUESSED_TOKENS if wanted > OPEN_ENDED_TOKENS else wanted


def smaller_budget(meant: dict[str, str], request: GenerateStreamRequest, budget: int) -> int | None:
    """The budget to try after a refusal with these `meanings`. `None` if the prompt has to shrink."""
    has_old_turns = sum(isinstance(item, Message) and item.role == "user" for item in request.inputs) > 1
    match {name: int(text) for name, text in meant.items() if text.isdecimal()}:
        case {"context": context, "prompt": prompt}:
            max_budget = context - prompt
        case {"context": context, "total": total}:
            max_budget = context - (total - budget)
        case {"max_budget": max_budget}:
            context = max_budget
        case _ if is_vague(meant):
            lowest = _MIN_HALVED_TOKENS_IN_CHAT if has_old_turns else _MIN_HALVED_TOKENS
            return budget // 2 if budget // 2 >= lowest else None
        case _:
            return None
    if has_old_turns and max_budget + len(request.generated) < context / ANSWER_SHARE:
        return None
    return max_budget if 0 < max_budget < budget else None


def is_vague(meant: dict[str, str]) -> bool:
    """Whether a refusal blames the budget, and gives no numbers to work out a better one."""
    has_numbers = "max_budget" in meant or ("context" in meant and ("prompt" in meant or "total" in meant))
    return "budget" in meant and not has_numbers
