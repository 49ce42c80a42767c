"""The items of a request's `input` as our messages, and our messages as items again. No I/O."""

import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, StrictBool, Tag, TypeAdapter, model_validator

from worker.errors import InvalidRequest
from worker.gateway.apis.openai.messages import CalledFunction
from worker.gateway.apis.responses import ids
from worker.gateway.bodies import Json, RequestModel, short_call_id
from worker.gateway.sse import to_json
from worker.protocol import attachments
from worker.protocol.state import PASS_SEPARATOR, UNKNOWN_OUTCOME

# pydantic-ai sends a reasoning summary back like this, as a message of its own.
_REPLAYED_THOUGHT = re.compile(r"<think>\n(?!.*</think>.)(.*)\n</think>", re.DOTALL)


class _Part(RequestModel):
    """A piece of a message's content, or of a function's output."""

    without_effect: ClassVar[Collection[str]] = ("annotations", "logprobs", "parsed")
    unsupported: ClassVar[dict[str, str]] = {"file_id": "there is no store of files: send the content itself"}

    type: Literal["input_text", "output_text", "text", "refusal", "input_image", "input_file"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str = ""

    def ours(self, field: str) -> str | attachments.Attachment:
        name = {"refusal": "refusal", "input_image": "image_url", "input_file": "file_data"}.get(
            self.type, "text"
        )
        if self.type == "input_file" and self.file_data is None and self.file_url:
            name = "file_url"
        value: str | None = getattr(self, name)
        if value is None:
            raise InvalidRequest("Field required", field=f"{field}.{name}")
        if self.type == "input_image":
            return attachments.image(value, field=f"{field}.{name}", detail=self.detail)
        if self.type == "input_file":
            return attachments.file(value, field=f"{field}.{name}", filename=self.filename)
        return value


_Content = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[list[_Part], Field(fail_fast=True), Tag("<parts>")],
    Discriminator(lambda content: "<text>" if isinstance(content, str) else "<parts>"),
]


class _Item(RequestModel):
    """What every item has. Callers send back all that they got, so much of it is passed over."""

    without_effect: ClassVar[Collection[str]] = (
        *("type", "status", "phase", "encrypted_content", "parsed_arguments"),
        *("server_label", "approval_request_id", "tools", "error"),
    )

    id: str = ""

    @property
    def is_from_model(self) -> bool:
        """Whether it is output of the model's, other than a request for approval."""
        is_answer = isinstance(self, _Message) and self.role == "assistant"
        return is_answer or isinstance(self, _Reasoning | _FunctionCall | _McpCall)


class _Message(_Item):
    """A message of any role."""

    unsupported: ClassVar[dict[str, str]] = {"tool_calls": "this API takes each as a function_call item"}

    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Thought(RequestModel):
    """A piece of reasoning."""

    type: str = ""
    text: str = ""


class _Reasoning(_Item):
    """What the model thought. Other servers put it in `content`."""

    summary: list[_Thought] = Field([], fail_fast=True)
    content: list[_Thought] = Field([], fail_fast=True)


class _FunctionCall(_Item, CalledFunction):
    """A call to one of the caller's functions."""

    call_id: str = Field(min_length=1)


class _FunctionOutput(_Item):
    """The result of such a call."""

    call_id: str = Field(min_length=1)
    output: _Content


class _McpCall(_Item, CalledFunction):
    """A call to one of the workers' tools, with its result."""

    id: str = Field(min_length=1)
    output: str | None = None
    error: Any = None

    @property
    def result(self) -> str:
        error = self.error
        if isinstance(error, dict):
            error = error.get("content") or error.get("message")
        if error:
            return error if isinstance(error, str) else to_json(error)
        return UNKNOWN_OUTCOME if self.output is None else self.output


class ApprovalRequestItem(_Item):
    """A call that waited for approval, as the client has it. What runs is the call in the reply's log."""

    without_effect: ClassVar[Collection[str]] = (*_Item.without_effect, "arguments")

    name: str = ""
    server_label: str = ""


class ApprovalResponseItem(_Item):
    """The user's decision about such a call."""

    approval_request_id: str
    approve: StrictBool
    reason: str | None = None


class _ToolList(_Item):
    """Another server's list of tools. The model is told of tools in its prompt, so this adds nothing."""


class Reference(_Item):
    """Stands for an item of a stored response."""

    id: str


class _Unsupported(_Item):
    """An item of any other type."""

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("each item must be an object")
        raise ValueError(f"items of type {str(given.get('type'))[:64]} are not supported")


_TYPES = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "item_reference"),
)


def _tag(item: Any) -> str:
    if not isinstance(item, dict):
        return "<other>"
    is_reference = "id" in item and "role" not in item and "content" not in item
    kind = item.get("type") or ("item_reference" if is_reference else "message")
    return f"<{kind}>" if kind in _TYPES else "<other>"


InputItem = Annotated[
    Annotated[_Message, Tag("<message>")]
    | Annotated[_Reasoning, Tag("<reasoning>")]
    | Annotated[_FunctionCall, Tag("<function_call>")]
    | Annotated[_FunctionOutput, Tag("<function_call_output>")]
    | Annotated[_McpCall, Tag("<mcp_call>")]
    | Annotated[_ToolList, Tag("<mcp_list_tools>")]
    | Annotated[ApprovalRequestItem, Tag("<mcp_approval_request>")]
    | Annotated[ApprovalResponseItem, Tag("<mcp_approval_response>")]
    | Annotated[Reference, Tag("<item_reference>")]
    | Annotated[_Unsupported, Tag("<other>")],
    Discriminator(_tag),
]
read_item = TypeAdapter[InputItem](InputItem).validate_python


def our_chat(items: Sequence[InputItem], open_calls: dict[str, str]) -> list[Json]:
    """The items, none of them a reference, as messages. Raises `InvalidRequest`.

    `open_calls` has the calls of the previous response: our id for each, by the id that the caller got.
    """
    chat, calls = _ChatBuilder(), dict(open_calls)
    for index, item in enumerate(items):
        field = f"input.{index}"
        match item:
            case _Message(role="assistant", content=str(text)) if found := _REPLAYED_THOUGHT.fullmatch(text):
                chat.think(found[1])
            case _Message(role="assistant"):
                chat.say(_content(item.content, f"{field}.content"))
            case _Message():
                role = "system" if item.role == "developer" else item.role
                chat.add({"role": role, **_content(item.content, f"{field}.content")})
            case _Reasoning():
                chat.think("\n\n".join(thought.text for thought in item.content or item.summary))
            case _FunctionCall():
                calls[item.call_id] = short_call_id(item.call_id)
                chat.call(item.ours(calls[item.call_id]))
            case _FunctionOutput():
                if item.call_id not in calls:
                    raise InvalidRequest("no earlier function_call has this id", field=f"{field}.call_id")
                output = _content(item.output, f"{field}.output")
                chat.add({"role": "tool", "tool_call_id": calls[item.call_id], **output})
            case _McpCall():
                call_id = short_call_id(ids.name_of_item(item.id))
                chat.call(item.ours(call_id))
                chat.add({"role": "tool", "tool_call_id": call_id, "content": item.result})
    return chat.messages


class _ChatBuilder:
    """Gathers the items of one turn of the assistant, its reasoning, text and calls, into one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._turn: Json | None = None
        self._thoughts: list[str] = []

    def add(self, message: Json) -> None:
        self.messages.append(message)
        self._turn, self._thoughts = None, []

    def think(self, text: str) -> None:
        self._thoughts.append(text)

    def say(self, content: Json) -> None:
        if self.messages and self.messages[-1]["role"] == "tool" and "parts" not in content:
            content = {"content": content["content"].removeprefix(PASS_SEPARATOR)}
        turn = self._turn
        if turn is not None and turn["tool_calls"] and "parts" not in turn | content:
            turn["content"] += content["content"]  # No other turn may come between calls and their results.
        else:
            self._begin_turn().update(content)

    def call(self, call: Json) -> None:
        turn = self._turn or self._begin_turn()
        turn["tool_calls"].append(call)
        if self._thoughts:  # Models need the reasoning of a turn with calls back, and drop any other.
            turn["reasoning"], self._thoughts = turn.get("reasoning", "") + "".join(self._thoughts), []

    def _begin_turn(self) -> Json:
        self._turn = {"role": "assistant", "content": "", "tool_calls": []}
        self.messages.append(self._turn)
        return self._turn


def _content(content: str | list[_Part], field: str) -> Json:
    if isinstance(content, str):
        return {"content": content}
    return attachments.content([part.ours(f"{field}.{number}") for number, part in enumerate(content)])
