"""What Anthropic's routes answer with, for `/openapi.json`. A test holds real responses against these."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from worker.gateway.view import Notices


class ThinkingBlock(TypedDict):
    """What the model thought."""

    type: Literal["thinking"]
    thinking: str
    signature: str


class TextBlock(TypedDict):
    """The answer."""

    type: Literal["text"]
    text: str


class ToolUseBlock(TypedDict):
    """A call for the caller to run."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(TypedDict):
    """The tokens of all of the model's passes. `input_tokens` leaves out those that were cached."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: NotRequired[dict[str, int]]
    estimated: NotRequired[bool]


class AnthropicMessage(Notices):
    """The reply to a chat."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ThinkingBlock | TextBlock | ToolUseBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal"] | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageEvent(Notices):
    """An event of a streamed message. Its `type` is also the event's name."""

    type: Literal[
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    message: NotRequired[AnthropicMessage]
    index: NotRequired[int]
    content_block: NotRequired[ThinkingBlock | TextBlock | ToolUseBlock]
    delta: NotRequired[dict[str, str | None]]
    usage: NotRequired[MessageUsage]


class TokenCount(Notices):
    """The length of a prompt. It is `estimated` where the model's server writes the prompt."""

    input_tokens: int
    estimated: NotRequired[bool]


class AnthropicErrorDetails(TypedDict):
    """What went wrong. `code` and `param` are the gateway's own, as on its other routes."""

    type: str
    message: str
    code: str
    param: str | None
    details: NotRequired[dict[str, str]]


class AnthropicErrorBody(TypedDict):
    """An error in Anthropic's shape."""

    type: Literal["error"]
    error: AnthropicErrorDetails
