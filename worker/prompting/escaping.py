"""Keeps text in a chat from passing for a turn marker."""

import re
from collections.abc import Iterable
from typing import Any

from worker.protocol import Message, ToolDefinition

MARKER_SHAPES = (
    r"<[|\uff5c][^\s<>]{1,48}[|\uff5c]>|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
    r"|<</?SYS>>|</?s>|<(?:start|end)_of_turn>|<\|turn>|<turn\|>"
)
"""What the markers of the well-known chat formats look like."""
_ZERO_WIDTH_SPACE = "\u200b"
# transformers drops these two from a chat, which would join the text on either side of them.
_RESERVED = re.compile("[\U000f0000\U000f0001]")


class Defuser:
    """Breaks each marker with an invisible character. Removing a marker could form another."""

    def __init__(self, markers: Iterable[str] = (), *, shapes: str = "") -> None:
        choices = [re.escape(marker) for marker in sorted(markers) if len(marker) > 1]
        # A lookahead also finds the markers that overlap one another.
        self._first_character = re.compile(
            f"(?={'|'.join(filter(None, [*choices, shapes])) or '(?!)'}).", re.S
        )

    def text(self, text: str) -> str:
        return self._first_character.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", _RESERVED.sub("\ufffd", text))

    def data(self, value: Any) -> Any:
        """Every string in a JSON value, keys included."""
        match value:
            case str():
                return self.text(value)
            case list():
                return [self.data(item) for item in value]
            case dict():
                return {self.text(key): self.data(item) for key, item in value.items()}
        return value

    def tool(self, tool: ToolDefinition) -> ToolDefinition:
        return ToolDefinition.model_construct(
            **{name: self.data(getattr(tool, name)) for name in ToolDefinition.model_fields}
        )

    def message(self, message: Message, *, content: bool = True) -> Message:
        """With `content` false, only its tool calls and ids."""
        changes = {
            "content": self.text(message.content) if content else message.content,
            "tool_calls": [call.model_copy(update=self.data(dict(call))) for call in message.tool_calls],
            "tool_call_id": self.data(message.tool_call_id),
        }
        return message.model_copy(update=changes)
