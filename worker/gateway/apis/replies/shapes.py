"""What our own routes answer with, for `/openapi.json`. A test holds real responses against these."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from worker.gateway.apis.openai.shapes import FunctionCall
from worker.gateway.view import Notices
from worker.protocol.events import FinishReason, Outcome


class ReplyUsage(TypedDict):
    """The tokens of all of the model's passes."""

    prompt_tokens: int | None
    completion_tokens: int
    cached_tokens: NotRequired[int]
    reasoning_tokens: NotRequired[int]
    estimated: NotRequired[bool]


class ReplyError(TypedDict):
    """Why a reply failed."""

    message: str
    code: str
    retryable: bool


class _Content(Notices, total=False):
    text: str
    reasoning: str
    finish_reason: FinishReason
    usage: ReplyUsage
    seed: int | None
    tool_calls: list[FunctionCall]
    messages: list[dict[str, Any]]
    error: ReplyError


class _Named(TypedDict):
    id: str
    object: Literal["reply"]


class CreatedReply(_Named):
    """A reply that was queued. `events_url` can be handed to a browser."""

    model: str
    events_url: str
    dropped_options: NotRequired[list[str]]


class PendingRequest(TypedDict):
    """An event that waits for a decision."""

    type: Literal["approval_request", "input_request"]
    event_id: str
    call_id: str
    schema: dict[str, Any]
    call: NotRequired[dict[str, Any]]
    question: NotRequired[str]


class Reply(_Named, _Content):
    """A reply as it stands. Once it has ended, it has its final event's fields."""

    model: str
    events_url: str
    status: Literal["waiting", "running", "paused", "completed", "cancelled", "failed"]
    created: int
    last_event_id: str | None
    position: NotRequired[int | None]
    pending: NotRequired[list[PendingRequest]]


class DeletedReply(_Named):
    """A reply that is gone."""

    deleted: bool


class ReplyEvent(_Content, total=False):
    """An event of a reply, whose `type` says which fields it has. The last is `generated_text` or `error`."""

    type: Literal[
        "token",
        "reasoning",
        "tool_call",
        "tool_result",
        "approval_request",
        "input_request",
        "paused",
        "decision",
        "progress",
        "data",
        "rewritten_prompt",
        "reset",
        "generated_text",
        "error",
    ]
    worker: str | None
    token_id: int
    log_prob: float | None
    top_tokens: list[dict[str, Any]]
    call: dict[str, Any]
    refusal: str | None
    call_id: str | None
    content: str
    failed: bool
    question: str
    schema: dict[str, Any]
    timeout: float
    outcome: Outcome
    arguments: dict[str, Any] | None
    reason: str
    answer: Any
    fraction: float | None
    name: str
    value: Any
    hook: str


class FinishedReply(_Named, _Content):
    """A reply that has ended, with what its request said about it."""

    model: str
    user: str | None
    metadata: dict[str, Any]
    status: Literal["completed", "cancelled", "failed"]


class FinishedPage(TypedDict):
    """Some of the tenant's finished replies. Once they are saved, ask for those after the `cursor`."""

    object: Literal["list"]
    data: list[FinishedReply]
    cursor: str
    has_more: bool
