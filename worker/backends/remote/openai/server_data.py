"""What a server attaches to its turn or to a call, and expects back with it. No I/O.

Such data travels in `server_data`, which a caller can write too. So on the way back it may only fill in the
message or the call that it belongs to, and never a field that the worker sets.
"""

import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from worker.backends.remote.values import Json, malformed
from worker.protocol import JsonObject

# Servers give other fields of a message a meaning, such as `prefix` and `audio`, so only these go back.
_OF_A_TURN = re.compile(
    r"reasoning_(details|items)|thinking_blocks|extra_content|provider_specific_fields"
    r"|[a-z_]{0,32}(signature|encrypted|opaque)[a-z_]{0,32}"
)
_OF_A_CALL = re.compile(r"(?!(id|index|type|function|custom|name|arguments)$)[a-z][a-z0-9_]{0,63}")
# Templates print an id as it is, so it must not be able to spell their markup.
_CALL_ID = re.compile(r"[\w.:+/=-]{1,16384}", re.ASCII)
_STREAMED_TEXTS = ("text", "summary", "thinking")
_STORABLE = TypeAdapter(JsonObject)


def of_turn(fields: Json) -> Json:
    """The opaque fields of a delta, or of a message's `server_data`."""
    return {name: value for name, value in fields.items() if value and _OF_A_TURN.fullmatch(name)}


def of_call(fields: Json) -> Json:
    """The opaque fields of a piece of a call, or of a call's `server_data`."""
    return {name: value for name, value in fields.items() if value and _OF_A_CALL.fullmatch(name)}


def call_id(fields: Json) -> str | None:
    """The server's own id for a call."""
    value = fields.get("id")
    return value if isinstance(value, str) and _CALL_ID.fullmatch(value) else None


def assemble(pieces: list[Json]) -> Json:
    """The fields that a stream brought piece by piece. Raises `BackendError` if they cannot be stored."""
    whole: Json = {}
    for piece in pieces:
        for name, value in piece.items():
            if isinstance(value, list) and isinstance(whole.get(name), list):
                whole[name] += value
            elif isinstance(value, dict) and isinstance(whole.get(name), dict):
                whole[name] |= value
            else:
                whole[name] = value
    try:
        return _STORABLE.validate_python(
            {name: _joined(value) if isinstance(value, list) else value for name, value in whole.items()}
        )
    except ValidationError:
        raise malformed() from None


def _joined(entries: list[Any]) -> list[Any]:
    """The blocks of a list such as `reasoning_details`, in which a text comes as many entries."""
    blocks: list[list[Any]] = []
    for entry in entries:
        if blocks and _goes_on(blocks[-1][-1], entry):
            blocks[-1].append(entry)
        else:
            blocks.append([entry])
    return [block[0] if len(block) == 1 else _merged(block) for block in blocks]


def _goes_on(before: object, entry: object) -> bool:
    """Whether an entry belongs to the block of the one before. A signature ends a block."""
    if not (isinstance(before, dict) and isinstance(entry, dict)):
        return False
    is_open_text = any(name in before for name in _STREAMED_TEXTS) and not before.get("signature")
    return is_open_text and all(before.get(name) == entry.get(name) for name in ("type", "index"))


def _merged(block: list[Json]) -> Json:
    merged = block[0] | {name: value for entry in block for name, value in entry.items() if value}
    for name in _STREAMED_TEXTS:
        if texts := [entry[name] for entry in block if isinstance(entry.get(name), str)]:
            merged[name] = "".join(texts)
    return merged
