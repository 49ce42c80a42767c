"""Writes a chat as the messages of a request, with what the server once attached to them. No I/O."""

import json
from collections.abc import Sequence
from hashlib import sha256

from worker.backends.remote.openai import server_data
from worker.backends.remote.openai.media import content_of
from worker.backends.remote.values import Json
from worker.protocol import Message, ToolCall

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The names that servers have for reasoning. `thinking` is no field, but a type of part in `content`."""

_SHORT_ID_CHARS = 9  # Mistral's templates take no other length.


class History:
    """A chat's messages, and in `attached` the names of the fields that a server might refuse."""

    def __init__(
        self,
        chat: Sequence[Message],
        *,
        reasoning_fields: Sequence[str],
        left_out: frozenset[str],
        short_ids: bool,
        pads_reasoning: bool,
    ) -> None:
        """Write the chat. With `pads_reasoning`, a turn that has no reasoning is sent an empty one."""
        self.attached: set[str] = set()
        self._left_out = left_out
        self._short_ids = short_ids
        self._ids: dict[str, str] = {}
        self.messages = [self._write(message) for message in chat]
        for message, fields in zip(chat, self.messages, strict=True):
            if message.role == "assistant" and (message.reasoning or pads_reasoning):
                named = message.server_data.get("reasoning_field")
                names = [str(named)] if reasoning_fields and named in REASONING_FIELDS else reasoning_fields
                self._add_reasoning(fields, self._kept(dict.fromkeys(names, message.reasoning)))

    def _write(self, message: Message) -> Json:
        fields: Json = {"role": message.role, "content": content_of(message)}
        if message.role == "assistant":
            fields |= self._kept(server_data.of_turn(message.server_data))
        if message.tool_calls:
            fields["content"] = message.content or None
            fields["tool_calls"] = [self._write_call(call) for call in message.tool_calls]
        if message.tool_call_id:
            fields["tool_call_id"] = self._id(message.tool_call_id)
        return fields

    def _write_call(self, call: ToolCall) -> Json:
        self._ids[call.id] = server_data.call_id(call.server_data) or call.id
        arguments = call.raw_arguments or json.dumps(call.arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        attached = self._kept(server_data.of_call(call.server_data))
        return {"id": self._id(call.id), "type": "function", "function": function} | attached

    def _id(self, ours: str) -> str:
        """The id by which the server knows a call."""
        theirs = self._ids.get(ours, ours)
        if self._short_ids and not (len(theirs) == _SHORT_ID_CHARS and theirs.isalnum()):
            return sha256(ours.encode()).hexdigest()[:_SHORT_ID_CHARS]
        return theirs

    def _kept(self, fields: Json) -> Json:
        self.attached.update(fields)
        return {name: value for name, value in fields.items() if name not in self._left_out}

    @staticmethod
    def _add_reasoning(fields: Json, reasoning: Json) -> None:
        if thought := reasoning.pop("thinking", None):
            parts: list[Json] = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}]
            if fields["content"]:
                parts.append({"type": "text", "text": fields["content"]})
            fields["content"] = parts
        fields |= reasoning
