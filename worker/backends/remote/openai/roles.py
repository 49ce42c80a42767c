"""Rearranges a chat's turns for a server whose template takes only some orders of roles. No I/O."""

from functools import reduce
from itertools import groupby

from worker.backends.remote.openai.dialect import Dialect
from worker.protocol import Message


def _merged(run: list[Message]) -> Message:
    return reduce(lambda whole, more: whole.joined(more, "\n\n"), run)


def _system_as_user(chat: list[Message], start: int) -> list[Message]:
    rewritten = chat[:start]
    for is_input, group in groupby(chat[start:], lambda message: message.role in ("system", "user")):
        run = list(group)
        if is_input and any(message.role == "system" for message in run):
            run = [_merged(run).model_copy(update={"role": "user"})]
        rewritten += run
    return rewritten


def join_system(chat: list[Message]) -> list[Message]:
    runs = groupby(chat, lambda message: message.role == "system")
    return [it for is_system, run in runs for it in ([_merged(list(run))] if is_system else run)]


def no_later_system(chat: list[Message]) -> list[Message]:
    return _system_as_user(chat, 1)


def no_system(chat: list[Message]) -> list[Message]:
    return _system_as_user(chat, 0)


def end_with_input(chat: list[Message]) -> list[Message]:
    return chat if chat[-1].role in ("user", "tool") else [*chat, Message(role="user", content="Continue.")]


def alternate(chat: list[Message]) -> list[Message]:
    turns: list[Message] = []
    last = "assistant"
    for role, group in groupby(chat, lambda it: "calls" if it.tool_calls else it.role):
        run = list(group)
        if role in ("assistant", "calls") and last == "assistant":
            turns.append(Message(role="user", content="Continue."))
        elif role == "user" and last in ("calls", "tool"):
            turns.append(Message(role="assistant", content="Noted."))
        turns += [_merged(run)] if role in ("user", "assistant") else run
        last = last if role == "system" else role
    return turns


# By strictness. Each is tried when the server has refused the one before.
_REPAIRS = (
    (),
    (join_system, no_later_system),
    (join_system, no_later_system, alternate, end_with_input),
    (no_system, alternate, end_with_input),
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
