"""The events of a reply. They are plain dataclasses, because one is built for every token."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import JsonValue

from worker.protocol.messages import ImagePart, Message, ToolCall
from worker.protocol.values import JsonObject

FinishReason = Literal["length", "eos_token", "stop_sequence", "tool_calls", "cancelled"]
Outcome = Literal["approved", "denied", "answered", "timed_out", "over_limit"]
"""The queue decides the last two, which are denials: nobody decided in time, or too many replies wait."""


@dataclass(slots=True, frozen=True)
class Usage:
    """The tokens of a whole reply. Each pass of the model reads a prompt, and all of those count."""

    prompt_tokens: int | None = None
    """`None` if no prompt was made."""
    completion_tokens: int = 0
    # These say more about the two counts, and two usages with the same counts are equal.
    cached_tokens: int | None = field(default=None, compare=False)
    """How many of the prompt tokens the backend found in its cache, if it says."""
    reasoning_tokens: int = field(default=0, compare=False)
    """How many of the completion tokens were reasoning."""
    estimated: bool = field(default=False, compare=False)
    """Nobody counted some pass's prompt, so `prompt_tokens` is a guess."""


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
    server_data: JsonObject = field(default_factory=dict)
    """What the server attached to the call. Its backend gets that back, in `ToolCall.server_data`."""
    id: str = ""
    """Set by the worker, where the call's place in the reply would not make its id unique."""


@dataclass(slots=True, kw_only=True)
class _Event:
    """What every event has."""

    type: ClassVar[str]
    request_id: str
    # The client fills these two in as it reads.
    cursor: str | None = field(default=None, compare=False, repr=False)
    worker: str | None = field(default=None, compare=False, repr=False)


@dataclass(slots=True, kw_only=True)
class AttemptStarted(_Event):
    """A worker is about to begin a pass, or to continue one. Readers are not shown it."""

    type: ClassVar[str] = "attempt"
    fingerprint: str
    model: str | None = None
    """The backend's own name for its model."""
    seed: int | None = None
    prompt_tokens: int | None = None
    """Of this pass's prompt, by the worker's own count."""
    estimated_prompt_tokens: int | None = None
    """A guess, where the worker has no exact count."""
    prompt_digest: str = ""
    markup: str = ""
    """Names how the worker reads this pass's tokens, where the first release would read them otherwise."""
    constrained: bool = False
    """The pass's tokens so far are its thought. Those that follow are under a grammar, or a forced call."""
    dropped_messages: int = 0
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
    in_thought: bool = False
    """The worker's own reader took the token for reasoning."""
    finish_reason: FinishReason | None = None
    """Set on the event that ended a pass of the model."""
    stop_sequence: str | None = None
    """The one that ended that pass, if any did."""
    unseen_tokens: int = 0
    """How many more tokens that pass had than events, as when a server sends several at once."""
    prompt_tokens: int | None = None
    """The server's count of that pass's prompt, where the worker had no exact one."""
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    """The server's count for that pass."""
    calls: tuple[UncheckedCall, ...] = ()
    """The calls of that pass. The reason `tool_calls` with none means that all were broken, and that the
    next pass has to make one under a grammar."""
    server_data: JsonObject | None = None
    """What the server attached to that pass's turn."""


@dataclass(slots=True, kw_only=True)
class PromptTokensResponse(_Event):
    """The prompt's log-probabilities, sent before the first token to a job that asked for them."""

    type: ClassVar[str] = "prompt_tokens"
    tokens: tuple[ScoredToken, ...]


@dataclass(slots=True, kw_only=True)
class ReasoningResponse(_Event):
    """More of what the model thinks before it answers."""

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
    """What the model reads as the result of a call."""

    type: ClassVar[str] = "tool_result"
    call_id: str
    content: str
    failed: bool = False
    images: tuple[ImagePart, ...] = field(default=(), repr=False)
    """They are stored only here: the final event's `steps` have a note in their place."""


@dataclass(slots=True, kw_only=True)
class ApprovalRequest(_Event):
    """A call waits for the user to approve or deny it. Its `tool_call` event comes after the decision."""

    type: ClassVar[str] = "approval_request"
    call: ToolCall
    schema: JsonObject = field(default_factory=dict, repr=False)
    """The tool's parameters, which any other arguments that the user gives it have to fit."""
    position: int = field(default=0, repr=False)
    """How many calls to the worker's tools the model wrote before it, in the same pass."""

    @property
    def call_id(self) -> str:
        return self.call.id


@dataclass(slots=True, kw_only=True)
class InputRequest(_Event):
    """A tool has asked the user a question. It is called again once there is an answer."""

    type: ClassVar[str] = "input_request"
    call_id: str
    question: str
    schema: JsonObject = field(default_factory=dict)
    """What the answer has to fit."""
    state: str = field(default="", repr=False)
    """The tool's own note, for its next call. Never show it."""


@dataclass(slots=True, kw_only=True)
class PausedResponse(_Event):
    """The reply has left its worker, and can go on only when a pending request is decided."""

    type: ClassVar[str] = "paused"
    timeout: float
    """How many seconds a request may wait, from its first pause on, before it is denied."""
    usage: Usage = Usage()
    """Of the reply so far."""
    waits_for: tuple[int, ...] = field(repr=False)
    """For the queue: the numbers of the pending requests. A reply's requests are numbered from 1."""


@dataclass(slots=True, kw_only=True)
class DecisionResponse(_Event):
    """What was decided about a call's pending request. A worker logs it when it acts on it."""

    type: ClassVar[str] = "decision"
    call_id: str
    outcome: Outcome
    arguments: JsonObject | None = None
    """Those with which the call was approved, if they are not its own."""
    reason: str = ""
    """Why it was denied."""
    answer: JsonValue = None


@dataclass(slots=True, kw_only=True)
class ProgressResponse(_Event):
    """How far a tool has come, or a hook, which has no `call_id`. The model never sees it."""

    type: ClassVar[str] = "progress"
    call_id: str | None = None
    text: str = ""
    fraction: float | None = None


@dataclass(slots=True, kw_only=True)
class DataResponse(_Event):
    """A value for the interface from a tool, or from a hook. The model never sees it."""

    type: ClassVar[str] = "data"
    name: str
    value: JsonValue = None
    call_id: str | None = None


@dataclass(slots=True, kw_only=True)
class RewrittenPromptResponse(_Event):
    """A hook replaced the job's input. An image or a file that the request has is not stored again: its
    `data` here is its `digest`."""

    type: ClassVar[str] = "rewritten_prompt"
    hook: str
    input: str | list[Message]
    details: JsonObject = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class ResetResponse(_Event):
    """Discard the text so far.

    A worker sends it when it has to make a pass again. Earlier passes stand, and their text follows at
    once, as one token.
    """

    type: ClassVar[str] = "reset"
    from_start: bool = field(default=False, compare=False)
    """Discard everything, calls included: Redis lost part of the log, and the whole reply comes again."""


@dataclass(slots=True, kw_only=True)
class _Final(_Event):
    """What both kinds of final event have."""

    text: str = ""
    usage: Usage = Usage()
    seed: int | None = None


@dataclass(slots=True, kw_only=True)
class GeneratedTextResponse(_Final):
    """The final event of a reply that did not fail."""

    type: ClassVar[str] = "generated_text"
    finish_reason: FinishReason
    stop_sequence: str | None = field(default=None, compare=False)
    """The one that ended the reply, if any did. A worker of the first release does not say."""
    dropped_options: tuple[str, ...] = ()
    """Options that were asked for, and that the backend lacks."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """Calls to the caller's own tools, which the caller is to run."""
    steps: tuple[Message, ...] = ()
    """The turns before the last: calls to the worker's tools, and their results."""
    last_turn: Message | None = None
    """The last turn, where that is more than, or not quite, the end of `text`."""
    dropped_messages: int = 0
    """How many of the chat's oldest messages the model was not given, because they did not fit."""
    model_changed: bool = False
    """A worker with another model, or another kind of server, took the reply over after it had begun."""
    prompt_changed: bool = False
    """A worker took the reply over under another prompt, as its template, tools or context differed."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """What this reply adds to the chat. Append it to your history for the next turn."""
        said = sum(len(step.content) for step in self.steps if step.role == "assistant")
        last = Message(role="assistant", content=self.text[said:], tool_calls=list(self.tool_calls))
        return [turn.model_dump(exclude_defaults=True) for turn in (*self.steps, self.last_turn or last)]


@dataclass(slots=True, kw_only=True)
class ErrorResponse(_Final):
    """The final event of a reply that failed. `text` is what it had by then."""

    type: ClassVar[str] = "error"
    error: str
    code: str
    retryable: bool = False
    field: str | None = None
    """The part of the request that is at fault, if one is."""


UserRequest = ApprovalRequest | InputRequest
Final = GeneratedTextResponse | ErrorResponse
Event = (
    AttemptStarted
    | TokenResponse
    | PromptTokensResponse
    | ReasoningResponse
    | ToolCallResponse
    | ToolResultResponse
    | UserRequest
    | PausedResponse
    | DecisionResponse
    | ProgressResponse
    | DataResponse
    | RewrittenPromptResponse
    | ResetResponse
    | Final
)
