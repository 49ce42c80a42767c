"""Events as the bytes that are stored.

Every release skips an event's unknown fields, but the first refuses a message or a call that has one. So
those are stored as that release knows them and, if that leaves something out, whole under `full` too.
"""

from typing import Any, get_args

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from worker.protocol.events import (
    Event,
    GeneratedTextResponse,
    RewrittenPromptResponse,
    TokenResponse,
    ToolCallResponse,
)
from worker.protocol.messages import Message, ToolCall
from worker.protocol.values import Trait, fields_with

_ADAPTERS: dict[str, TypeAdapter[Any]] = {kind.type: TypeAdapter(kind) for kind in get_args(Event)}
_validate_token = _ADAPTERS[TokenResponse.type].validator.validate_json
_NOT_STORED = {"request_id", "cursor", "worker"}
_HOLDS_MESSAGES = (GeneratedTextResponse, RewrittenPromptResponse, ToolCallResponse)
_IN_CALL = dict.fromkeys(fields_with(Trait.ADDED, ToolCall), True)
_IN_MESSAGE = dict.fromkeys(fields_with(Trait.ADDED, Message), True) | {"tool_calls": {"__all__": _IN_CALL}}
_ADDED: dict[str, Any] = {
    "call": _IN_CALL,
    "tool_calls": {"__all__": _IN_CALL},
    "input": {"__all__": _IN_MESSAGE},
    "steps": {"__all__": _IN_MESSAGE},
}


def encode_event(event: Event) -> bytes:
    """The event's fields as JSON. Store `event.type` beside them."""
    adapter = _ADAPTERS[event.type]
    if not isinstance(event, _HOLDS_MESSAGES):
        return adapter.dump_json(event, exclude=_NOT_STORED, exclude_defaults=True)
    whole = adapter.dump_python(event, exclude=_NOT_STORED, exclude_defaults=True)
    older = adapter.dump_python(event, include=set(_ADDED), exclude=_ADDED, exclude_defaults=True)
    full = {name: whole[name] for name in older if older[name] != whole[name]}
    return to_json({**whole, **older, "full": full} if full else whole)


def decode_event(kind: str, payload: bytes, request_id: str) -> Event | None:
    """The stored event, or `None` for a kind that only a later release knows."""
    if kind == TokenResponse.type:  # Nearly every event is one, and a single step takes a third less time.
        token: TokenResponse = _validate_token(payload.replace(b"{", b'{"request_id":"",', 1))
        token.request_id = request_id
        return token
    if (adapter := _ADAPTERS.get(kind)) is None:
        return None
    fields = {**from_json(payload), "request_id": request_id}
    if "full" in fields:
        fields |= fields["full"]
    event: Event = adapter.validate_python(fields)
    return event
