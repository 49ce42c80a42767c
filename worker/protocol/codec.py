"""Events as the bytes that are stored.

Every release skips an event's unknown fields, but the first refuses a message or a call that has one. So
those are stored as that release knows them and, if that leaves something out, whole under `full` too.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, get_args

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from worker.protocol.events import (
    Event,
    GeneratedTextResponse,
    RewrittenPromptResponse,
    TokenResponse,
    ToolCallResponse,
)
from worker.protocol.messages import Message, ToolCall
from worker.protocol.values import Trait, fields_with

_KINDS = {kind.type: kind for kind in get_args(Event)}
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


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    """Made on first use, since that is slow and most processes meet only a few kinds."""
    return TypeAdapter(_KINDS[kind])


@cache
def _token_reader(top_tokens: bool) -> Callable[[bytes], dict[str, Any]]:
    """What checks the fields that a stored token has. Filling in the rest is cheaper in its constructor."""
    skipped = _NOT_STORED if top_tokens else {*_NOT_STORED, "top_tokens"}
    types = {
        field.name: field.type for field in dataclasses.fields(TokenResponse) if field.name not in skipped
    }
    shape = TypedDict("StoredToken", types, total=False)  # type: ignore[misc]
    return TypeAdapter(shape).validator.validate_json


_USUAL_FIELDS = {*_NOT_STORED, "text", "log_prob", "token_id"}
_rare_values = attrgetter(*{field.name for field in dataclasses.fields(TokenResponse)} - _USUAL_FIELDS)
_RARE_DEFAULTS = _rare_values(TokenResponse(request_id="", text=""))


def encode_event(event: Event) -> bytes:
    """The event's fields as JSON. Store `event.type` beside them."""
    if type(event) is TokenResponse and _rare_values(event) == _RARE_DEFAULTS:
        return _encode_plain_token(event)
    adapter = _adapter(event.type)
    if not isinstance(event, _HOLDS_MESSAGES):
        return adapter.dump_json(event, exclude=_NOT_STORED, exclude_defaults=True)
    whole = adapter.dump_python(event, exclude=_NOT_STORED, exclude_defaults=True)
    older = adapter.dump_python(event, include=set(_ADDED), exclude=_ADDED, exclude_defaults=True)
    full = {name: whole[name] for name in older if older[name] != whole[name]}
    return to_json({**whole, **older, "full": full} if full else whole)


def decode_event(kind: str, payload: bytes, request_id: str, *, top_tokens: bool = True) -> Event | None:
    """The stored event, or `None` for a kind that only a later release knows.

    Without `top_tokens` a token's are skipped. They can be most of a log, and add nothing to its state.
    """
    if kind == TokenResponse.type:
        fields = _token_reader(top_tokens)(payload if top_tokens else _cut_top_tokens(payload))
        return TokenResponse(request_id=request_id, **fields)
    if kind not in _KINDS:
        return None
    fields = {**from_json(payload), "request_id": request_id}
    if "full" in fields:
        fields |= fields["full"]
    event: Event = _adapter(kind).validate_python(fields)
    return event


def _encode_plain_token(token: TokenResponse) -> bytes:
    """Nearly every event is a token with only these fields, and this takes a third of the adapter's time."""
    fields: dict[str, object] = {"text": token.text}
    if token.log_prob is not None:
        fields["log_prob"] = token.log_prob
    if token.token_id != -1:
        fields["token_id"] = token.token_id
    return to_json(fields, inf_nan_mode="null")


def _cut_top_tokens(payload: bytes) -> bytes:
    """A stored token without its `top_tokens`, if those are plainly its last field, to spare parsing."""
    start = payload.find(b',"top_tokens":[')
    if start < 0 or payload.rfind(b"{", 0, start) > 0 or payload.find(b"]", start) != len(payload) - 2:
        return payload
    return payload[:start] + b"}"
