"""Keeps text in a chat from passing for a turn marker."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import regex

from worker.interface import IMAGE_MARK
from worker.protocol import Message, ToolCall, ToolDefinition

Model = TypeVar("Model", Message, ToolCall)

MARKER_SHAPES = (
    r"<[|\uff5c][^\s<>]{1,48}[|\uff5c]>|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
    r"|<</?SYS>>|</?s>|<(?:start|end)_of_turn>|<\|turn>|<turn\|>"
)
"""What the markers of the well-known chat formats look like."""
_ZERO_WIDTH_SPACE = "\u200b"
TOKEN_BREAK = "\U000f0000"
"""transformers ends a token at this character when it encodes a chat, and leaves the character out."""
_SHOWN_OF_A_CALL = ("id", "name", "arguments", "raw_arguments")
_ESCAPE = regex.compile(rf"(?<=[<\[]){_ZERO_WIDTH_SPACE}")
_ESCAPE_IN_JSON = regex.compile(rf"(?<=[<\[]|\\u003c)(?:{_ZERO_WIDTH_SPACE}|\\u200b)", regex.IGNORECASE)
_RESERVED_CHARS = f"\U000f0000\U000f0001{IMAGE_MARK}"
_RESERVED = regex.compile(f"[{_RESERVED_CHARS}]")


class MarkerEscaper:
    """Breaks each marker in a text with an invisible character, since removing one could form another.

    With `by_shape`, the markers of the well-known chat formats are broken too. `tokens` are broken with
    `TOKEN_BREAK`, so that a model that is given ids reads their text unchanged. `removed` is what the
    template takes out of a text, such as a `/think` switch, which could join the halves of a marker.
    """

    def __init__(
        self,
        markers: Iterable[str] = (),
        *,
        by_shape: bool = False,
        tokens: Iterable[str] = (),
        removed: Sequence[str] = (),
    ) -> None:
        markers, tokens = list(markers), list(tokens)
        firsts = {
            it[:1] for it in (*markers, *tokens, *removed, *_RESERVED_CHARS, *("<[" if by_shape else ""))
        }
        self._suspect = re.compile(f"[{re.escape(''.join(firsts))}]")
        """Finds any character that could need escaping. Most short texts have none."""
        starts = ((_start_of(markers, by_shape), _ZERO_WIDTH_SPACE), (_start_of(tokens, False), TOKEN_BREAK))
        self._fillers = [(start, filler) for start, filler in starts if start]
        self._removed = removed
        self._removed_start = _start_of(removed, False)

    def text(self, text: str) -> str:
        if not self._suspect.search(text):
            return text
        # `concurrent` lets go of the interpreter's lock, which other replies are waiting for.
        text = _RESERVED.sub("\ufffd", text, concurrent=True)
        for start, filler in self._fillers:
            text = start.sub(rf"\g<0>{filler}", text, concurrent=True)
        if self._removed_start and self._hides_marker(text):
            text = self._removed_start.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text, concurrent=True)
        return text

    def _hides_marker(self, text: str) -> bool:
        rest = text
        for removed in self._removed:
            rest = rest.replace(removed, "")
        # The template may remove them in another order, so one that has formed anew is suspect too.
        starts = [start for start, _ in self._fillers]
        return rest != text and any(it.search(rest) for it in [*starts, self._removed_start] if it)

    def data(self, value: Any) -> Any:
        """A JSON value with every string escaped, keys included."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.data(item) for key, item in value.items()}
        return [self.data(item) for item in value] if isinstance(value, list) else value

    def tool(self, tool: ToolDefinition) -> ToolDefinition:
        written = tool.model_dump_json()
        if "\\" not in written and not self._suspect.search(written):  # A schema can take long to walk.
            return tool
        return ToolDefinition.model_construct(
            **{name: self.data(getattr(tool, name)) for name in ToolDefinition.model_fields}
        )

    def message(self, message: Message) -> Message:
        """The message with its markers broken.

        Server data is left alone: it may be signed, and goes to the server that made it, not to a template.
        """
        calls = [self._escaped(call, _SHOWN_OF_A_CALL) for call in message.tool_calls]
        if calls != message.tool_calls:
            message = message.model_copy(update={"tool_calls": calls})
        if message.parts:
            return self._escaped(message.map_text(self.text), ("reasoning", "tool_call_id"))
        return self._escaped(message, ("content", "reasoning", "tool_call_id"))

    def _escaped(self, model: Model, names: Sequence[str]) -> Model:
        """The model with these fields escaped. It is copied only if that changes one."""
        values = vars(model)
        changes = {name: self.data(values[name]) for name in names if values[name]}
        is_same = all(value == values[name] for name, value in changes.items())
        return model if is_same else model.model_copy(update=changes)


def has_escapes(text: str) -> bool:
    return _ZERO_WIDTH_SPACE in text and _ESCAPE.search(text) is not None


def unescaped(text: str, before: str = "") -> str:
    """A text in which a model has copied broken markers, with those whole again. `before` precedes it."""
    return _ESCAPE.sub("", before[-1:] + text)[len(before[-1:]) :]


def unescaped_json(text: str) -> str:
    return _ESCAPE_IN_JSON.sub("", text)


def _start_of(markers: Iterable[str], by_shape: bool) -> "regex.Pattern[str] | None":
    """Matches only a marker's first character, so that markers that overlap are found too."""
    markers = sorted(marker for marker in markers if len(marker) > 1)
    choices = [*map(regex.escape, markers), *([MARKER_SHAPES] if by_shape else [])]
    starts = "".join({regex.escape(marker[0]) for marker in [*markers, "<", "["]})
    return regex.compile(f"[{starts}](?<=(?={'|'.join(choices)}).)", regex.DOTALL) if choices else None
