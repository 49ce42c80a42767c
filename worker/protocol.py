"""Jobs and reply events.

These types are the stored format. Values equal to their default are not stored, so a default never
changes, and a new field needs one.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    TypeAdapter,
    model_validator,
)
from pydantic_core import from_json, to_json


def _readable_back(value: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Refuses lone surrogates, and nesting too deep to be read back inside a request."""
    from_json(to_json([[[[[[value]]]]]]))
    return value


JsonObject = Annotated[dict[str, JsonValue], AfterValidator(_readable_back)]
FinishReason = Literal["length", "eos_token", "stop_sequence", "tool_calls", "cancelled"]

_INT32_MAX = 2**31 - 1
# Any length constraint makes pydantic refuse lone surrogates, which no tokenizer or store accepts.
Text = Annotated[str, Field(max_length=2**24)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[int, Field(ge=0, le=_INT32_MAX)]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ToolCall(_Model):
    id: Name
    name: Name
    arguments: JsonObject = {}


class ToolDefinition(_Model):
    """A tool, as the model is told of it."""

    name: Name
    description: Text = ""
    parameters: JsonObject = {"type": "object", "properties": {}}
    """The JSON schema of its arguments."""


class NamedTool(_Model):
    name: Name


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<mode>")] | Annotated[NamedTool, Tag("<tool>")],
    Discriminator(lambda value: "<mode>" if isinstance(value, str) else "<tool>"),
]


class Grammar(_Model):
    """What the reply has to match: a JSON schema, or a regular expression."""

    type: Literal["json", "regex"]
    value: JsonObject | Text

    @model_validator(mode="after")
    def _value_fits_type(self) -> Self:
        if isinstance(self.value, str) != (self.type == "regex"):
            raise ValueError("a json grammar takes a schema object, and a regex grammar a string")
        return self


class Message(_Model):
    role: Literal["system", "user", "assistant", "tool"]
    content: Text
    tool_calls: list[ToolCall] = []
    tool_call_id: Name | None = None


class PluginEntry(_Model):
    """An OpenAPI plugin, as an end user named it. Nothing here is verified, `trusted` included."""

    url: Text
    enabled: bool = True
    trusted: bool | None = None
    plugin_config: JsonObject | None = None


class SamplingParameters(_Model):
    """How tokens are drawn. `None` turns an option off."""

    max_new_tokens: int = Field(1024, ge=1, le=_INT32_MAX)
    top_k: int | None = Field(None, ge=-1, le=_INT32_MAX)
    top_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, gt=0, le=1)
    temperature: float | None = Field(None, ge=0, le=1000)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    min_p: float | None = Field(None, ge=0, le=1)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=4096)


class GenerationControls(_Model):
    """The other options that a backend sees."""

    do_sample: bool = True
    seed: int | None = Field(None, ge=-1, lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    logprobs: bool = False
    """Fail unless tokens come with log-probabilities. Without it they do wherever that is free."""
    top_n_tokens: int | None = Field(None, ge=0, le=20)
    """How many of the likeliest tokens to list beside each one."""
    prompt_logprobs: bool = False
    grammar: Grammar | None = None
    watermark: bool = False
    ignore_eos: bool = False
    truncate: int | None = Field(None, ge=1, le=_INT32_MAX)
    """Keep only this many tokens, from the prompt's end."""
    extra: JsonObject = {}
    """A remote server's own options, by its own names."""
    plugins: list[Name | PluginEntry] = Field([], max_length=256)
    """The worker's tools that this job may use."""


STRICT_OPTIONS = frozenset({"logprobs", "top_n_tokens", "prompt_logprobs", "grammar", "watermark"})
"""Options that change what a result means: refused, not dropped, where a backend lacks them."""


class WorkParameters(GenerationControls):
    sampling_parameters: SamplingParameters = SamplingParameters()
    plugin_max_depth: int = Field(4, ge=0, le=64)
    tools: list[ToolDefinition] = Field([], max_length=256)
    """The caller's own tools. A call to one ends the reply, with the reason `tool_calls`."""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    tool_prompt: Text | None = None
    """The caller's own words on how to use the tools."""
    safety_level: int = Field(0, ge=0, le=9)
    on_overflow: Literal["error", "cut"] = "error"
    """What happens to a last message, or a raw prompt, that is too long by itself."""


OPTION_NAMES = frozenset({*SamplingParameters.model_fields, *WorkParameters.model_fields})

Input = Annotated[
    Annotated[Text, Field(min_length=1), Tag("<prompt>")]
    | Annotated[list[Message], Field(min_length=1), Tag("<chat>")],
    Discriminator(lambda value: "<prompt>" if isinstance(value, str) else "<chat>"),
]


class WorkRequest(_Model):
    id: Name
    input: Input
    """A chat, or a raw prompt that reaches the model as it is."""
    parameters: WorkParameters = WorkParameters()
    tenant: Name = "default"
    user: Name | None = None
    metadata: JsonObject = {}
    """The caller's own data. Hooks and tools see it; the model never does."""
    trace: dict[Name, Text] = {}
    """The caller's trace context, as W3C headers."""

    @model_validator(mode="after")
    def _has_something_to_answer(self) -> Self:
        if not isinstance(self.input, str) and all(message.role == "system" for message in self.input):
            raise ValueError("input: a chat needs a message besides the system prompt")
        return self


# Events are plain dataclasses, because one is built for every token.


@dataclass(slots=True, frozen=True)
class Usage:
    prompt_tokens: int | None = None
    """`None` where neither a tokenizer nor the backend counted them."""
    completion_tokens: int = 0


@dataclass(slots=True, frozen=True, kw_only=True)
class ScoredToken:
    """A token of the prompt, or one that might have been drawn."""

    text: str
    log_prob: float | None = None
    token_id: int = -1
    special: bool = False


@dataclass(slots=True, frozen=True, kw_only=True)
class UncheckedCall:
    """A tool call as the model wrote it."""

    name: str
    arguments: str
    """Meant to be a JSON object."""


@dataclass(slots=True, kw_only=True)
class _Event:
    type: ClassVar[str]
    request_id: str
    # The client fills these two in as it reads.
    cursor: str | None = field(default=None, compare=False, repr=False)
    worker: str | None = field(default=None, compare=False, repr=False)


@dataclass(slots=True, kw_only=True)
class AttemptStarted(_Event):
    """A worker took the job up. Kept for the next worker, and not shown to readers."""

    type: ClassVar[str] = "attempt"
    fingerprint: str
    seed: int | None = None
    prompt_tokens: int | None = None
    dropped_options: tuple[str, ...] = ()


@dataclass(slots=True, kw_only=True)
class TokenResponse(_Event):
    """One generated token, and the text that may be shown because of it, which can be empty.

    The fields from `raw_text` on are for the next worker. Never show them: no hook has seen them.
    """

    type: ClassVar[str] = "token"
    text: str
    log_prob: float | None = None
    token_id: int = -1
    special: bool = False
    top_tokens: tuple[ScoredToken, ...] = ()
    raw_text: str | None = None
    """The token's own text, where it differs from what is shown."""
    generated: bool = True
    """False for an event that only lets held-back text go."""
    reasoning: bool = False
    """The backend gave `raw_text` as reasoning."""
    finish_reason: FinishReason | None = None
    """Set on the event that ended a pass of the model."""
    unseen_tokens: int = 0
    """How many more tokens that pass had than events, as when a server sends several at once."""
    prompt_tokens: int | None = None
    """The server's count, where the worker had none."""
    calls: tuple[UncheckedCall, ...] = ()
    """What that pass asked for. With none, the reason `tool_calls` means that it has to ask again."""


@dataclass(slots=True, kw_only=True)
class PromptTokensResponse(_Event):
    """The prompt's log-probabilities, sent before the first token to a job that asked for them."""

    type: ClassVar[str] = "prompt_tokens"
    tokens: tuple[ScoredToken, ...]


@dataclass(slots=True, kw_only=True)
class ReasoningResponse(_Event):
    type: ClassVar[str] = "reasoning"
    text: str


@dataclass(slots=True, kw_only=True)
class ToolCallResponse(_Event):
    """The worker is about to run a tool of its own. Calls to the caller's tools are in the final event."""

    type: ClassVar[str] = "tool_call"
    call: ToolCall
    refusal: str | None = None
    """Why it will not run after all."""


@dataclass(slots=True, kw_only=True)
class ToolResultResponse(_Event):
    type: ClassVar[str] = "tool_result"
    call_id: str
    content: str
    failed: bool = False


@dataclass(slots=True, kw_only=True)
class RewrittenPromptResponse(_Event):
    """A hook replaced the job's input."""

    type: ClassVar[str] = "rewritten_prompt"
    hook: str
    input: str | list[Message]
    details: JsonObject = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class ResetResponse(_Event):
    """Discard the text so far."""

    type: ClassVar[str] = "reset"


@dataclass(slots=True, kw_only=True)
class _Final(_Event):
    text: str = ""
    usage: Usage = Usage()
    seed: int | None = None


@dataclass(slots=True, kw_only=True)
class GeneratedTextResponse(_Final):
    type: ClassVar[str] = "generated_text"
    finish_reason: FinishReason
    dropped_options: tuple[str, ...] = ()
    """Options that were asked for, and that the backend lacks."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """Calls to the caller's own tools, which the caller is to run."""
    steps: tuple[Message, ...] = ()
    """The turns before the last: calls to the worker's tools, and their results."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """What this reply adds to the chat. Append it to your history for the next turn."""
        said = sum(len(step.content) for step in self.steps if step.role == "assistant")
        last = Message(role="assistant", content=self.text[said:], tool_calls=list(self.tool_calls))
        return [message.model_dump(exclude_defaults=True) for message in (*self.steps, last)]


@dataclass(slots=True, kw_only=True)
class ErrorResponse(_Final):
    type: ClassVar[str] = "error"
    error: str
    code: str
    retryable: bool = False


Final = GeneratedTextResponse | ErrorResponse
Event = (
    AttemptStarted
    | TokenResponse
    | PromptTokensResponse
    | ReasoningResponse
    | ToolCallResponse
    | ToolResultResponse
    | RewrittenPromptResponse
    | ResetResponse
    | Final
)

_ADAPTERS: dict[str, TypeAdapter[Any]] = {kind.type: TypeAdapter(kind) for kind in get_args(Event)}
_NOT_STORED = {"request_id", "cursor", "worker"}


def encode_event(event: Event) -> bytes:
    """The event's fields as JSON. Store `event.type` beside them."""
    return _ADAPTERS[event.type].dump_json(event, exclude=_NOT_STORED, exclude_defaults=True)


def decode_event(kind: str, payload: bytes, request_id: str) -> Event | None:
    """The stored event, or `None` for a kind that only a later release knows."""
    if (adapter := _ADAPTERS.get(kind)) is None:
        return None
    event: Event = adapter.validate_python({**from_json(payload), "request_id": request_id})
    return event


def storable(text: str) -> str:
    """Text from outside can hold half of a surrogate pair, which no event may."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
