"""What OpenAI's routes answer with, for `/openapi.json`. A test holds real responses against these."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from worker.gateway.view import Notices

_FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


class CalledFunction(TypedDict):
    """The function of a call. Its arguments are JSON, as text."""

    name: str
    arguments: str


class FunctionCall(TypedDict):
    """A call for the caller to run. In a stream it has an `index`."""

    id: str
    type: Literal["function"]
    function: CalledFunction
    index: NotRequired[int]


class CompletionUsage(TypedDict):
    """The tokens of all of the model's passes."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[dict[str, int]]
    completion_tokens_details: NotRequired[dict[str, int]]
    estimated: NotRequired[bool]


class AssistantMessage(TypedDict, total=False):
    """The assistant's turn, or in a stream the next part of it."""

    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str
    reasoning_content: str
    tool_calls: list[FunctionCall]


class _Choice(TypedDict):
    index: int
    logprobs: dict[str, Any] | None
    finish_reason: _FinishReason | None
    refused_calls: NotRequired[list[dict[str, str]]]


class ChatChoice(_Choice):
    """One reply to a chat."""

    message: AssistantMessage


class ChatChunkChoice(_Choice):
    """The next part of one reply to a chat."""

    delta: AssistantMessage


class CompletionChoice(_Choice):
    """One continuation of a prompt, or the next part of one."""

    text: str


class _Head(Notices):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[CompletionUsage]


class ChatCompletion(_Head):
    """The replies to a chat."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatCompletionChunk(_Head):
    """An event of a streamed chat. The text `[DONE]` follows the last."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class Completion(_Head):
    """The continuations of the prompts, or an event of their stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Model(TypedDict):
    """A model, with the workers' tools that the key may use."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    tools: list[str]


class ModelList(TypedDict):
    """The models, the gateway's default first."""

    object: Literal["list"]
    data: list[Model]
