"""Events as the bytes that are stored."""

from typing import Any, get_args

from pydantic import (
    TypeAdapter,
)
from pydantic_core import from_json

from worker.protocol.events import Event

_ADAPTERS: dict[str, TypeAdapter[Any]] = {kind.type: TypeAdapter(kind) for kind in get_args(Event)}
_NOT_STORED = {"request_id", "cursor", "worker"}


def encode_event(event: Event) -> bytes:
    """The event's fields as JSON. Store `event.type` beside them."""
    return _ADAPTERS[event.type].dump_json(event, exclude=_NOT_STORED, exclude_defaults=True)


def decode_event(kind: str, payload: bytes, request_id: str) -> Event | None:
    """The stored event, or `None` for a kind that only a later release knows."""
    if (adapter := _ADAPTERS.get(kind)) is None:
        return None
    event: Event = adapter.validate_python({**from_json(payload), "request_id": request_id})
    return event
