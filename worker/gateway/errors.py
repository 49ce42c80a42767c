"""The gateway's own errors, and what any error becomes over HTTP. No I/O."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from typing_extensions import TypedDict

from worker.errors import (
    ChatWorkerError,
    ContextOverflow,
    InvalidRequest,
    QueueUnavailable,
    ReplyFailed,
    describe_problems,
)
from worker.protocol import ErrorResponse


class Unauthorized(ChatWorkerError):
    """The request has no API key, or an unknown one."""

    code = "invalid_api_key"
    default_message = "Send a valid API key, as `Authorization: Bearer KEY` or `X-Api-Key: KEY`."


class Forbidden(ChatWorkerError):
    """The caller may not do this."""

    code = "forbidden"


class ModelNotFound(ChatWorkerError):
    """No worker serves the model, and no queue is configured for it."""

    code = "model_not_found"


class WorkerNotFound(ChatWorkerError):
    """The worker that is to be killed is not one of this gateway's own."""

    code = "worker_not_found"
    default_message = "No worker of that id is running under this `chat-worker up`."


class NoSuchRoute(ChatWorkerError):
    """Nothing is served at the path."""

    code = "route_not_found"


class WrongMethod(ChatWorkerError):
    """The path does not take the request's method."""

    code = "method_not_allowed"


class PreviousResponseNotFound(InvalidRequest):
    """The response that a request goes on from is not stored. Clients know the code, and some the words."""

    code = "previous_response_not_found"

    def __init__(self, response_id: str) -> None:
        problem = f"Previous response with id '{response_id[:64]}' not found."
        super().__init__(problem, field="previous_response_id")


class ItemNotFound(ChatWorkerError):
    """An `item_reference` names no item of a stored response."""

    code = "item_not_found"

    def __init__(self, item_id: str, *, field: str) -> None:
        advice = "Its response was not stored, or has expired or was deleted: send the item itself."
        super().__init__(f"Item with id '{item_id[:128]}' not found. {advice}", field=field)


class BodyTooLarge(InvalidRequest):
    """The body is larger than the gateway allows."""

    code = "body_too_large"


class BodyTooSlow(ChatWorkerError):
    """The body took too long to arrive."""

    code = "body_timeout"
    retryable = True
    default_message = "The request's body did not arrive in time."


class GatewayBusy(ChatWorkerError):
    """A large request waited too long for room in the gateway's memory."""

    code = "gateway_busy"
    retryable = True
    default_message = "The gateway is reading as many large requests as it may, in all or for this tenant."


class RateLimited(ChatWorkerError):
    """The request does not fit a budget of its key, or of its user."""

    code = "rate_limit_exceeded"


# By code, since the error that ends a reply comes from a worker, and has lost its class.
_CODES = {
    400: "invalid_request unsupported_option context_overflow unknown_tool refused"
    " previous_response_not_found",
    401: "invalid_api_key",
    403: "forbidden",
    404: "model_not_found reply_not_found route_not_found item_not_found call_not_found worker_not_found",
    405: "method_not_allowed",
    408: "body_timeout",
    409: "idempotency_conflict decision_conflict reply_ended",
    413: "body_too_large",
    429: "queue_full too_many_open_replies rate_limit_exceeded backend_overloaded gateway_busy",
    502: "backend_error stream_broken reply_diverged reply_lost no_answer",
    503: "queue_unavailable backend_unavailable max_wait_exceeded",
    504: "backend_timeout deadline_exceeded",
}
_STATUSES = {code: status for status, codes in _CODES.items() for code in codes.split()}
# LiteLLM and LangChain look for these words in a message, and only then shorten a chat or fall back.
_OVERFLOW_WORDS = "This model's maximum context length is exceeded (context_length_exceeded)."
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Failure(NamedTuple):
    """An error as a caller is told of it, before an API gives it a shape."""

    status: int
    code: str
    message: str
    field: str | None
    headers: dict[str, str]


class ErrorDetails(TypedDict):
    """What went wrong. `param` names the request's field, if one is at fault."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(TypedDict):
    """An error in OpenAI's shape, which is the gateway's own too."""

    error: ErrorDetails


def error_of(event: ErrorResponse) -> ReplyFailed:
    """The error with which a reply ended."""
    return ReplyFailed(event.error, code=event.code, retryable=event.retryable, field=event.field)


def describe(error: ChatWorkerError, spellings: Mapping[str, str] | None = None) -> Failure:
    """What to tell a caller about an error.

    With `spellings`, the error's fields are those of a `WorkRequest`, and get the caller's names.
    """
    status, problems = _STATUSES.get(error.code, 500), error.problems
    if isinstance(error, QueueUnavailable):
        problems = [(None, "The queue cannot be reached.")]  # Its own message holds Redis's address.
    elif spellings is not None:
        problems = [(path and _respell(path, spellings), message) for path, message in problems]
    # OpenAI's clients obey this, and would otherwise repeat every request that got a 5xx.
    headers = {"X-Should-Retry": "true" if error.retryable else "false"}
    if status in (429, 503):
        headers["Retry-After"] = "1"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    field = (problems[0][0] or "").removesuffix(".[key]") if status < 500 else ""
    return Failure(status, error.code, describe_problems(problems), field or None, headers)


def render_error(failure: Failure) -> tuple[int, Any]:
    """The status and the body of an error in OpenAI's shape."""
    status = failure.status
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    message = failure.message
    if failure.code in (ContextOverflow.code, "context_length_exceeded"):
        message = f"{message.removesuffix('.')}. {_OVERFLOW_WORDS}"
    about = {"message": message, "type": kind, "param": failure.field, "code": failure.code}
    return status, {"error": about}


def _respell(path: str, spellings: Mapping[str, str]) -> str:
    name, dot, rest = path.removeprefix("parameters.").removeprefix("sampling_parameters.").partition(".")
    return spellings.get(name, name) + dot + rest
