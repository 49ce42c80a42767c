"""The messages of OpenAI's chat body, as ours. No I/O.

A history holds whatever models and other services once wrote, and is sent again with every turn. So a
message is refused only if its meaning is unclear. Otherwise one bad turn would end its chat for good.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import to_json

from worker.errors import InvalidRequest
from worker.gateway.bodies import (
    MAX_CALLS,
    MAX_JSON_VALUES,
    Json,
    RequestModel,
    count_values,
    parse_json,
    short_call_id,
)
from worker.protocol import Name, attachments


class CalledFunction(RequestModel):
    """The function of an earlier call."""

    without_effect: ClassVar[Collection[str]] = ("parsed_arguments",)

    name: Name
    arguments: Json | str = Field({})
    """A string only if the model wrote something other than a JSON object."""

    @field_validator("arguments", mode="plain")
    @classmethod
    def _parsed(cls, arguments: Any, info: ValidationInfo) -> Any:
        if not isinstance(arguments, str):
            return arguments if isinstance(arguments, dict) else to_json(arguments).decode()
        data, totals = arguments.encode() or b"{}", info.context
        if totals is not None:  # The body's own limit does not see into strings.
            totals["values"] += count_values(data)
            if totals["values"] > MAX_JSON_VALUES:
                raise ValueError(f"those of all calls may have {MAX_JSON_VALUES} values together")
        try:
            return parse_json(data)
        except InvalidRequest:
            return arguments

    def ours(self, call_id: str) -> Json:
        kind = "raw_arguments" if isinstance(self.arguments, str) else "arguments"
        return {"id": call_id, "name": self.name, kind: self.arguments}


class _ToolCall(RequestModel):
    """A call that the assistant made earlier in the chat."""

    without_effect: ClassVar[Collection[str]] = ("index", "name", "arguments", "raw_arguments")

    id: str = Field("", coerce_numbers_to_str=True)
    type: Literal["function"] = "function"
    function: CalledFunction
    server_data: Json = Field({})

    @model_validator(mode="before")
    @classmethod
    def _from_our_shape(cls, given: Any) -> Any:
        """`Client` gives a call's name and arguments without a `function` around them."""
        if not isinstance(given, dict) or "function" in given or "name" not in given:
            return given
        arguments = given.get("raw_arguments") or given.get("arguments")
        return given | {"type": "function", "function": {"name": given["name"], "arguments": arguments}}

    def ours(self, call_id: str) -> Json:
        return self.function.ours(call_id) | {"server_data": self.server_data}


class ChatMessage(RequestModel):
    """A message of the chat. Callers send back all that they got, so an unknown field is no error."""

    without_effect: ClassVar[Collection[str]] = ("annotations", "refusal", "parsed")
    unsupported: ClassVar[Mapping[str, str]] = {
        "function_call": "use tool_calls",
        "audio": "audio is not supported",
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    parts: list[Any] = Field([])
    """Our own field for images and files, as a message that was saved from `Client` has it."""
    tool_calls: list[_ToolCall] = Field([], fail_fast=True)
    tool_call_id: str = Field("", coerce_numbers_to_str=True)
    reasoning: Any = None
    reasoning_content: Any = None
    server_data: Json = Field({})

    @field_validator("content")
    @classmethod
    def _text_or_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("give a string, or a list of parts")
        return content

    @field_validator("tool_calls", mode="before")
    @classmethod
    def _counted(cls, calls: Any, info: ValidationInfo) -> Any:
        if isinstance(calls, list) and info.context is not None:
            info.context["calls"] += len(calls)
            if info.context["calls"] > MAX_CALLS:
                raise ValueError(f"a chat may have at most {MAX_CALLS} calls")
        return calls

    def our_content(self, field: str) -> Json:
        """The `content` of our message, with `parts` if it has images or files."""
        if not self.parts and not isinstance(self.content, list):
            return {"content": self.content or ""}
        name = "parts" if self.parts else "content"
        ours = attachments.content(attachments.read_parts(getattr(self, name), field=f"{field}.{name}"))
        if self.parts and self.content not in (None, ours["content"]):
            raise InvalidRequest("its content is not the text of its parts. Give only one", field=field)
        return ours

    @property
    def thought(self) -> str:
        """The reasoning of a turn with calls. Models need that back, and drop an answered turn's."""
        given = (self.reasoning_content, self.reasoning) if self.tool_calls else ()
        return next((text for text in given if text and isinstance(text, str)), "")


def our_chat(messages: Sequence[ChatMessage]) -> list[Json]:
    """The messages in our form. A call without an id gets one, as does the result that answers it."""
    chat: list[Json] = []
    unnamed: deque[str] = deque()
    for index, message in enumerate(messages):
        if message.content is None and not message.parts and message.role != "assistant":
            raise InvalidRequest("Field required", field=f"messages.{index}.content")
        if message.tool_calls and message.role != "assistant":
            raise InvalidRequest("only the assistant calls tools", field=f"messages.{index}.tool_calls")
        role = "system" if message.role == "developer" else message.role
        ours: Json = {"role": role, **message.our_content(f"messages.{index}")}
        if role == "assistant":
            calls, unnamed = [], deque()
            for number, call in enumerate(message.tool_calls):
                if not call.id:
                    unnamed.append(f"call_{index}_{number}")
                calls.append(call.ours(short_call_id(call.id) or unnamed[-1]))
            ours |= {"tool_calls": calls, "reasoning": message.thought, "server_data": message.server_data}
        if message.tool_call_id:
            ours["tool_call_id"] = short_call_id(message.tool_call_id)
        elif role == "tool" and unnamed:
            ours["tool_call_id"] = unnamed.popleft()
        chat.append(ours)
    return chat
