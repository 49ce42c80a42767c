"""Messages and calls in OpenAI's JSON, which chat templates, model servers and callers all read."""

import json
from typing import Any

from worker.protocol.messages import Message, ToolCall


def call_json(call: ToolCall, *, for_template: bool = False) -> dict[str, Any]:
    """A template takes the arguments as an object. On the wire they are a string."""
    written = call.raw_arguments or json.dumps(call.arguments, ensure_ascii=False)
    arguments = call.arguments if for_template else written
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def message_json(message: Message, *, for_template: bool = False) -> dict[str, Any]:
    """On the wire, a turn that only calls tools has null as its content."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        fields["content"] = message.content if for_template else message.content or None
        fields["tool_calls"] = [call_json(call, for_template=for_template) for call in message.tool_calls]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    return fields
