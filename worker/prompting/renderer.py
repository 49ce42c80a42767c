"""Hands messages and tools to a chat template, in the shape that templates expect."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worker.prompting import media
from worker.prompting.sandbox import Program
from worker.protocol import JsonObject, Message, ToolCall, ToolDefinition

# Each family of templates reads a turn's reasoning under a name of its own.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_ID_CHARS = 9
_FIT_FOR_ANY_TEMPLATE = re.compile(f"[A-Za-z0-9]{{{_ID_CHARS}}}")


@dataclass(frozen=True, kw_only=True)
class Renderer:
    """A model's template, and the shape in which it wants a turn with calls."""

    program: Program
    tool_program: Program
    """Some models have a second template, for chats with tools."""
    special_tokens: Mapping[str, Any]
    content_parts: bool = False
    """A message's content is a list of typed parts, as templates for models that see images want it."""
    image_parts: bool = False
    """A message's image marks become parts of the type `image`, for the template to write in its own way."""
    lists_no_tools: bool = False
    """Without tools it is given an empty list of them, not `None`."""
    null_content: bool = False
    """A turn with calls and no text has `None` for its content."""
    text_arguments: bool = False
    """A call's arguments are JSON text, not an object."""
    call_id: str = ""
    """See `CallSyntax.call_id`."""

    def render(
        self,
        chat: Sequence[Message],
        tools: Sequence[ToolDefinition] = (),
        arguments: JsonObject | None = None,
        *,
        generation_prompt: bool = True,
    ) -> str:
        """The chat as it is given. Blocks, and raises `RenderError`."""
        variables = {**(arguments or {}), **self.special_tokens, "messages": self._messages(chat)}
        variables |= {
            "tools": as_functions(tools) if tools or self.lists_no_tools else None,
            "documents": None,
        }
        program = self.tool_program if tools or any(message.tool_calls for message in chat) else self.program
        return program.render({**variables, "add_generation_prompt": generation_prompt})

    def _messages(self, chat: Sequence[Message]) -> list[dict[str, Any]]:
        calls: dict[str | None, dict[str, Any]] = {}
        messages, count = [], 0
        for message in chat:
            fields: dict[str, Any] = {"role": message.role, "content": message.content}
            if message.reasoning:
                fields |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
            if message.tool_calls:
                written = [self._call(call, index) for index, call in enumerate(message.tool_calls, count)]
                calls |= {call.id: it for call, it in zip(message.tool_calls, written, strict=True)}
                count += len(written)
                fields["tool_calls"] = written
                fields["content"] = message.content or (None if self.null_content else "")
            if self.content_parts and fields["content"] is not None:
                fields["content"] = [{"type": "text", "text": message.content}]
            if self.image_parts and media.numbers_in(message.content):
                fields["content"] = media.as_parts(message.content)
            if message.tool_call_id in calls:
                call = calls[message.tool_call_id]
                fields |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            elif message.role == "tool":
                fields["tool_call_id"] = _short_id(message.tool_call_id or "")
            messages.append(fields)
        return messages

    def _call(self, call: ToolCall, index: int) -> dict[str, Any]:
        arguments: str | JsonObject = shown_arguments(call)
        if self.text_arguments:
            arguments = call.raw_arguments or json.dumps(arguments, ensure_ascii=False)
        call_id = self.call_id.format(name=call.name, index=index) or _short_id(call.id)
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def shown_arguments(call: ToolCall) -> JsonObject:
    """A call's arguments as an object, also where they were no JSON object when the call was made."""
    return {"invalid_arguments": call.raw_arguments} if call.raw_arguments else call.arguments


def as_functions(tools: Sequence[ToolDefinition]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": described(tool)} for tool in tools]


def described(tool: ToolDefinition) -> dict[str, Any]:
    """What a model is told of a tool."""
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _short_id(call_id: str) -> str:
    """An id of nine letters and digits, which Mistral's templates demand and all others take."""
    if _FIT_FOR_ANY_TEMPLATE.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_CHARS]
