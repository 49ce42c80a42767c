"""The interface between the reply pipeline and plugins: tools, and hooks."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import Field, JsonValue

from worker.errors import ToolError
from worker.protocol import Final, JsonObject, Message, ToolCall, ToolDefinition, WorkRequest


class Interface(Protocol):
    """The worker's end of a context. Any thread may use it."""

    cancelled: bool

    def progress(self, text: str, fraction: float | None) -> None: ...

    def emit(self, name: str, value: object) -> None: ...


class _MissingSecret(ToolError, KeyError):
    """A `KeyError` whose message the model reads, so that it can tell the user what is lacking."""

    __str__ = ToolError.__str__


class RequestSecrets(Mapping[str, str]):
    """A request's secrets by name. Printing it shows only the names."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        if name not in self._values:
            raise _MissingSecret(f"This needs the user's secret {name!r}, which the request does not have.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<secrets: {', '.join(self)}>"


@dataclass(frozen=True, kw_only=True)
class ReplyContext:
    """Which reply a hook or a tool runs in and for whom, and its way to the user's interface.

    Its methods return at once, and work from any thread or task. In a context that a test made, they do
    nothing.
    """

    reply_id: str
    tenant: str
    user: str | None
    metadata: JsonObject
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The user's credentials, from the request's `secrets`."""
    _interface: Interface | None = field(default=None, repr=False, compare=False)

    @property
    def cancelled(self) -> bool:
        """Whether the result is no longer wanted: the reply was stopped or has moved, or time has run out.

        A thread cannot be interrupted, so a sync function that takes long should look at this now and then.
        """
        return self._interface is not None and self._interface.cancelled

    def progress(self, text: str, fraction: float | None = None) -> None:
        """Tell the interface what is going on, and how much is done, from 0 to 1. The model never sees it."""
        if self._interface is not None:
            self._interface.progress(text, fraction)

    def emit(self, name: str, value: object) -> None:
        """Send the interface a value as JSON, such as sources or a chart. The model never sees it."""
        if self._interface is not None:
            self._interface.emit(name, value)


@dataclass(frozen=True, kw_only=True)
class CallContext(ReplyContext):
    """The context of one tool call."""

    call_id: str
    """The same on every worker, so it can serve as an idempotency key."""
    answers: Sequence[JsonValue] = ()
    """The user's answer to each `Question` that this call has returned so far. Empty on its first run."""
    state: str = field(default="", repr=False)
    """The `state` of the last of those questions."""


@dataclass(frozen=True)
class Question:
    """What a tool returns to ask the user something. The reply pauses until there is an answer.

    The tool is then called again from its first line, on any worker, with the answer in `context.answers`.
    So ask first, and act only on the run that returns a result.
    """

    text: str
    schema: JsonObject = field(default_factory=lambda: {"type": "string"})
    """The JSON schema that the answer has to fit."""
    state: str = field(default="", repr=False)
    """What the next run gets back as `context.state`, such as the id of a quote that the user was shown."""


class ToolSpec(ToolDefinition):
    """What the model is told about a tool, and how the worker runs it."""

    idempotent: bool = False
    """Whether a call may run again when a worker died in the middle of it."""
    timeout: float = 30.0
    approval: bool | Callable[[JsonObject, CallContext], Awaitable[bool]] = Field(False, exclude=True)
    """Whether a call waits until the user agrees, or a function that says so for each call."""


@dataclass(frozen=True)
class ToolResult:
    """A tool's result with images. A model that takes none reads a note in their place."""

    text: str = ""
    images: Sequence[bytes | str] = field(default=(), repr=False)
    """Each as the bytes of its file, in base64, or as a data URL."""


class Tool(Protocol):
    """Something that a model can call."""

    spec: ToolSpec

    async def __call__(self, arguments: JsonObject, context: CallContext) -> str | ToolResult | Question:
        """Run once, with arguments that fit the schema. The caller owns the timeout, and cuts long results.

        The model reads the message of a `ToolError`, and only the type of any other exception.
        """
        ...


@dataclass(frozen=True)
class SelectedTools:
    """The worker's tools that one request may use, by name."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    incomplete: bool = False
    """Some plugin that the end user named is not allowed, or could not be loaded."""


class Toolbox(Protocol):
    """All of a worker's tools."""

    async def select(self, request: WorkRequest) -> SelectedTools:
        """The tools behind the request's `plugins`. Raises `InvalidRequest` for an unknown name."""
        ...


@dataclass(frozen=True)
class PromptContext:
    """What a hook is given before the prompt is built."""

    request: WorkRequest
    input: str | list[Message]
    """The request's input, after earlier hooks."""
    render: Callable[[str | list[Message]], Awaitable[str]]
    """An input as the text that the model would read."""
    reply: ReplyContext | None = None


@dataclass(frozen=True)
class Rewrite:
    """A hook's replacement for a request's input."""

    input: str | list[Message]
    details: JsonObject = field(default_factory=dict)
    """Why the input was changed. The reply's reader sees this."""


# A hook returns `None` to change nothing. One that raises `Refusal` refuses the call or the reply that
# it was asked about, and any other exception blocks the reply.


class PromptHook(Protocol):
    """Runs before a reply's prompt is built."""

    name: str

    async def before_prompt(self, context: PromptContext) -> Rewrite | None: ...


class BeforeCallHook(Protocol):
    """Runs before each tool call."""

    name: str

    async def before_call(self, call: ToolCall, context: CallContext) -> JsonObject | None:
        """Return other arguments for the call."""
        ...


class AfterCallHook(Protocol):
    """Runs on each tool's result, before the model reads it."""

    name: str

    async def after_call(self, call: ToolCall, result: str, context: CallContext) -> str | None:
        """Return another result for the model."""
        ...


class TextHook(Protocol):
    """Runs on the model's text, before a reader sees it."""

    name: str

    async def on_text(self, text: str, request: WorkRequest, context: ReplyContext) -> str | None:
        """Return what to show in place of a sentence of the answer, or of the reasoning."""
        ...


class AfterReplyHook(Protocol):
    """Runs once a reply's final event is sent. It can no longer change or block anything."""

    name: str

    async def after_reply(self, final: Final, request: WorkRequest) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """The hooks of each stage, in the order in which they run."""

    before_prompt: Sequence[PromptHook] = ()
    before_call: Sequence[BeforeCallHook] = ()
    after_call: Sequence[AfterCallHook] = ()
    on_text: Sequence[TextHook] = ()
    after_reply: Sequence[AfterReplyHook] = ()
