"""Keeps text in a chat from passing for a turn marker."""

from collections.abc import Iterable
from typing import Any

import regex

from worker.protocol import Message, ToolDefinition

MARKER_SHAPES = (
    r"<[|\uff5c][^\s<>]{1,48}[|\uff5c]>|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
    r"|<</?SYS>>|</?s>|<(?:start|end)_of_turn>|<\|turn>|<turn\|>"
)
"""What the markers of the well-known chat formats look like."""
_ZERO_WIDTH_SPACE = "\u200b"
# transformers drops these two from a chat, which would join the text on either side of them.
_RESERVED = regex.compile("[\U000f0000\U000f0001]")


class MarkerEscaper:
    """Breaks each marker in a text with an invisible character, since removing one could form another.

    With `by_shape`, the markers of the well-known chat formats are broken too.
    """

    def __init__(self, markers: Iterable[str] = (), *, by_shape: bool = False) -> None:
        markers = sorted(marker for marker in markers if len(marker) > 1)
        choices = [*map(regex.escape, markers), *([MARKER_SHAPES] if by_shape else [])] or ["(?!)"]
        starts = "".join({regex.escape(marker[0]) for marker in [*markers, "<", "["]})
        # Only a marker's first character is consumed, so markers that overlap are found too.
        self._marker_start = regex.compile(f"[{starts}](?<=(?={'|'.join(choices)}).)", regex.DOTALL)

    def text(self, text: str) -> str:
        # `concurrent` lets go of the interpreter's lock, which other replies are waiting for.
        text = _RESERVED.sub("\ufffd", text, concurrent=True)
        return self._marker_start.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text, concurrent=True)

    def data(self, value: Any) -> Any:
        """A JSON value with every string escaped, keys included."""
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

    def message(self, message: Message, prose: "MarkerEscaper | None" = None) -> Message:
        """The message with its markers broken. `prose` is another escaper for its text and reasoning.

        Server data is left alone: it may be signed, and goes to the server that made it, not to a template.
        """
        calls = [
            call.model_copy(update=self.data({"id": call.id, "name": call.name, "arguments": call.arguments}))
            for call in message.tool_calls
        ]
        escape = (prose or self).text
        changes = {"reasoning": escape(message.reasoning), "tool_call_id": self.data(message.tool_call_id)}
        return message.map_text(escape).model_copy(update={**changes, "tool_calls": calls})
