"""The interface between the reply pipeline and plugins: tools, and hooks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from worker.protocol import JsonObject, Message, ToolCall, ToolDefinition, WorkRequest


class ToolSpec(ToolDefinition):
    """What the model is told about a tool, and how the worker runs it."""

    idempotent: bool = False
    """Whether a call may run again when a worker died in the middle of it."""
    timeout: float = 30.0


@dataclass(frozen=True, kw_only=True)
class CallContext:
    """Which reply made a tool call, and for whom."""

    call_id: str
    """The same on every worker, so it can serve as an idempotency key."""
    reply_id: str
    tenant: str
    user: str | None
    metadata: JsonObject


@dataclass(frozen=True)
class ToolResult:
    """A tool's result with images. A model that takes none reads a note in their place."""

    text: str = ""
    images: Sequence[bytes | str] = field(default=(), repr=False)
    """Each as the bytes of its file, in base64, or as a data URL."""


class Tool(Protocol):
    """Something that a model can call."""

    spec: ToolSpec

    async def __call__(self, arguments: JsonObject, context: CallContext) -> str | ToolResult:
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

    async def on_text(self, text: str, request: WorkRequest) -> str | None:
        """Return what to show in place of a sentence of the answer, or of the reasoning."""
        ...


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """The hooks of each stage, in the order in which they run."""

    before_prompt: Sequence[PromptHook] = ()
    before_call: Sequence[BeforeCallHook] = ()
    after_call: Sequence[AfterCallHook] = ()
    on_text: Sequence[TextHook] = ()
