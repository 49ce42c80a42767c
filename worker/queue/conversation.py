"""The keys by which the queue recognises the next turn of a conversation. No I/O.

A caller can name a conversation. Otherwise a turn is recognised by the messages that it repeats: a key is a
digest of the tenant, the user and the chat up to some message. So chats that open alike part as soon as
they differ. lua/homes.lua keeps, for each key, the worker and the model server that last served it.
"""

import hashlib
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from worker.protocol import Message, WorkRequest
from worker.queue.layout import NAMED, digest

MAX_ANSWERS_BACK = 8
"""A reply that ran tools comes back as several of the assistant's messages, so the last is not enough."""
_KEY_BYTES = 10

ConversationName = Annotated[str, Field(max_length=4096)]


class Conversation(NamedTuple):
    """One turn's keys."""

    key: str
    """Where this turn runs is remembered under this key."""
    earlier: list[str]
    """The keys that the turn before may have had, the likeliest first. Empty for a first turn."""

    @property
    def is_named(self) -> bool:
        return self.key.startswith(NAMED)


def conversation_of(request: WorkRequest, name: str | None) -> Conversation | None:
    """The keys of a request that its caller gave this name. `None` for a raw prompt without one."""
    if request.parameters.count_only:
        return None
    if name:
        key = NAMED + _extended(digest(request.tenant), name)
        return Conversation(key, [key])
    if isinstance(request.input, str):
        return None
    return _of_chat(digest(request.tenant, request.user or ""), request.input)


def key_after(key: str, answer: str) -> str:
    """The key of a chat once it has this answer too. A conversation with a name keeps its key."""
    return key if key.startswith(NAMED) else _with_text(key, "assistant", answer)


def _of_chat(key: str, chat: Sequence[Message]) -> Conversation:
    earlier = []
    for message in chat:
        before, key = key, _with_message(key, message)
        if message.role == "assistant":
            # A client may send an answer back changed, so the key of the chat before it counts too.
            earlier += [before, key]
    return Conversation(key, earlier[::-1][: 2 * MAX_ANSWERS_BACK])


def _with_message(key: str, message: Message) -> str:
    for part in message.media:
        key = _extended(key, str(part.size))  # This tells images apart well enough, without reading them.
    return _with_text(key, message.role, message.content)


def _with_text(key: str, role: str, text: str) -> str:
    return _extended(key, f"{role} {text.strip()}")


def _extended(key: str, text: str) -> str:
    return hashlib.sha256(f"{key} {text}".encode()).digest()[:_KEY_BYTES].hex()
