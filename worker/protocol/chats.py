"""Reads the chat that a Python caller gives, whose messages may have been saved from an HTTP API. No I/O."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from worker.errors import InvalidRequest
from worker.protocol.attachments import AttachmentLoader, attachments_in, content, read_parts, with_parts
from worker.protocol.messages import Message

_ONLY_OPENAI = ("annotations", "name", "refusal", "reasoning_content", "parsed")
"""Fields of OpenAI's messages that ours lack. Any other unknown field is likely a slip, and is refused."""


def may_have_media(input: object) -> bool:
    """Whether `read_chat` may have to decode anything, which blocks."""
    return isinstance(input, list | tuple) and any(map(_parts_field, input))


def read_chat(input: object) -> object:
    """A chat in our own shapes, with its images and files checked. Raises `InvalidRequest`.

    Anything that is in no known shape is left as it is, for validation to name.
    """
    if not isinstance(input, list | tuple):
        return input
    chat = [_read_message(message, f"input.{index}") for index, message in enumerate(input)]
    if not (attachments := attachments_in(chat)):
        return chat
    loader = AttachmentLoader()
    return with_parts(chat, {attachment: loader.load(attachment) for attachment in attachments})


def _parts_field(message: object) -> str | None:
    """The name of the field that holds a message's parts, if it has any."""
    if isinstance(message, Message):
        return "parts" if message.parts else None
    if isinstance(message, Mapping):
        if message.get("parts") and isinstance(message["parts"], list | tuple):
            return "parts"
        if isinstance(message.get("content"), list | tuple):
            return "content"
    return None


def _read_message(message: object, field: str) -> object:
    holder = _parts_field(message)
    if not (holder or isinstance(message, Mapping)):
        return message
    given: dict[str, Any] = dict(message)  # type: ignore[call-overload]
    fields = {name: value for name, value in given.items() if name not in _ONLY_OPENAI and value is not None}
    if holder:
        read = content(read_parts(fields.pop(holder), field=f"{field}.{holder}"))
        if fields.get("content", read["content"]) != read["content"]:
            raise InvalidRequest("its content is not the text of its parts. Give only one", field=field)
        fields |= read
    if fields.get("role") == "developer":
        fields["role"] = "system"
    if given.get("reasoning_content"):
        fields.setdefault("reasoning", given["reasoning_content"])
    if isinstance(fields.get("tool_calls"), list | tuple):
        fields["tool_calls"] = [_read_call(call) for call in fields["tool_calls"]]
    if fields.get("role") == "assistant" and ("content" in given or fields.get("tool_calls")):
        fields.setdefault("content", given.get("refusal") or "")
    return fields


def _read_call(call: object) -> object:
    match call:
        case {"function": {"name": name, **function}, **rest}:
            kept = {key: rest[key] for key in ("id", "server_data") if rest.get(key) is not None}
            return {**kept, "name": name, **_read_arguments(function.get("arguments") or {})}
    return call


def _read_arguments(arguments: object) -> dict[str, object]:
    if not isinstance(arguments, str):
        return {"arguments": arguments}
    try:
        parsed = from_json(arguments, allow_inf_nan=False)
    except (ValueError, TypeError):
        parsed = None
    return {"arguments": parsed} if isinstance(parsed, dict) else {"raw_arguments": arguments}
