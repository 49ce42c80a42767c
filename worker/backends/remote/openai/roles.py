"""Rearranges a chat's turns for a server whose template takes only some orders of roles. No I/O."""

from worker.backends.remote.openai.dialect import Dialect
from worker.prompting.roles import (
    alternate,
    end_with_input,
    join_system,
    no_later_system,
    no_system,
    pair_results,
)
from worker.protocol import Message

# By strictness. Each is tried when the server has refused the one before.
_REPAIRS = (
    (),
    (join_system, no_later_system),
    (pair_results, join_system, no_later_system, alternate, end_with_input),
    (pair_results, no_system, alternate, end_with_input),
)
MAX_STRICTNESS = len(_REPAIRS) - 1


def arranged(chat: list[Message], strictness: int, dialect: Dialect) -> list[Message]:
    """The chat in an order that a template of this strictness takes. No message's text is lost."""
    for repair in _REPAIRS[strictness]:
        chat = repair(chat)
    # As on OpenAI's API, the reply to a chat that ends with the assistant is a turn of its own.
    if dialect.misreads_last_assistant and chat[-1].role == "assistant":
        return end_with_input(chat)
    return list(chat)
