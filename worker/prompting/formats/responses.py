"""Tells a model's answer from its reasoning and its tool calls, as they stream. No I/O."""

import json
from collections.abc import Sequence
from typing import Any, Protocol

from worker.prompting.template import as_functions
from worker.protocol import ToolDefinition, UncheckedCall

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


class ResponseReader(Protocol):
    """Reads one pass of a model, token by token."""

    calls: list[UncheckedCall]
    done: bool
    """The model has made its calls, and whatever else it writes is of no use."""

    def feed(self, text: str, *, special: bool) -> tuple[str, str]:
        """The answer and the reasoning that a token adds."""

    def finish(self) -> tuple[str, str]:
        """The answer and the reasoning that were held back."""


class MarkupReader:
    """Reads a response template's markup with transformers' parser. The first use imports that."""

    def __init__(
        self, template: dict[str, Any], *, prefix: str, tools: Sequence[ToolDefinition], one_call: bool
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.calls: list[UncheckedCall] = []
        self.done = False
        self._parser = ResponseParser(template, prefix=prefix, tools=[*as_functions(tools)])
        self._markup = json.dumps(template, ensure_ascii=False).replace("\\", "")
        self._one_call = one_call

    def feed(self, text: str, *, special: bool) -> tuple[str, str]:
        if self.done or (special and text not in self._markup):
            return "", ""
        try:
            answer, reasoning = self._read(self._parser.feed(text))
        except ValueError:
            return self._give_up()
        # Markup that stands where the template does not expect it is still not for showing.
        return (answer.replace(text, ""), reasoning.replace(text, "")) if special else (answer, reasoning)

    def finish(self) -> tuple[str, str]:
        try:
            return ("", "") if self.done else self._read(self._parser.finalize()[1])
        except ValueError as error:
            return ("", "") if "fields missing" in str(error) else self._give_up()

    def _give_up(self) -> tuple[str, str]:
        """End with an unreadable call, since only a call has a structure that can be malformed."""
        self.calls.append(UncheckedCall(name="", arguments=""))
        self.done = True
        return "", ""

    def _read(self, events: list[dict[str, Any]]) -> tuple[str, str]:
        answer = reasoning = ""
        for event in events:
            match event:
                case _ if self.done:
                    break
                case {"type": "region_close", "field": "tool_calls", "value": value}:
                    self.calls += map(_read_call, value if isinstance(value, list) else [value])
                    self.done = self._one_call
                case {"type": "region_chunk", "field": field, "text": text} if field != "tool_calls":
                    if self.calls:
                        self.done = not text.isspace()
                    elif field == "content":
                        answer += text
                    elif field in _REASONING_FIELDS:
                        reasoning += text
        return answer, reasoning


class BareCallReader:
    """Reads a response that a grammar has made one call and nothing else."""

    done = False

    def __init__(self) -> None:
        self.calls: list[UncheckedCall] = []
        self._parts: list[str] = []

    def feed(self, text: str, *, special: bool) -> tuple[str, str]:
        if not special:
            self._parts.append(text)
        return "", ""

    def finish(self) -> tuple[str, str]:
        self.calls = [_read_call("".join(self._parts))]
        return "", ""


def _read_call(value: Any) -> UncheckedCall:
    if isinstance(value, str):
        try:
            value, _ = json.JSONDecoder().raw_decode(value.strip())
        except (ValueError, RecursionError):
            value = None
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not (isinstance(value, dict) and isinstance(name := value.get("name"), str)):
        return UncheckedCall(name="", arguments="")
    arguments = value.get("arguments", value.get("parameters", {}))
    return UncheckedCall(
        name=name, arguments=arguments if isinstance(arguments, str) else json.dumps(arguments)
    )
