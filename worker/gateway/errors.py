"""Errors, in the status and shape that each kind of client expects. No I/O."""

import re
from dataclasses import dataclass
from typing import Any

from worker.errors import ChatWorkerError, InvalidRequest, QueueUnavailable

RETRY_AFTER = "1"


class Unauthorized(ChatWorkerError):
    code = "invalid_api_key"
    default_message = "Send a valid API key, as `Authorization: Bearer KEY`."


class Forbidden(ChatWorkerError):
    code = "forbidden"


class ModelNotFound(ChatWorkerError):
    code = "model_not_found"


class NoSuchRoute(ChatWorkerError):
    code = "route_not_found"


class WrongMethod(ChatWorkerError):
    code = "method_not_allowed"


class BodyTooLarge(InvalidRequest):
    code = "body_too_large"


class BodyTooSlow(ChatWorkerError):
    code = "body_timeout"
    retryable = True
    default_message = "The request's body did not arrive in time."


# By code, since the error that ends a reply comes from a worker, and has lost its class.
_STATUSES = {
    code: status
    for status, codes in {
        400: "invalid_request unsupported_option context_overflow unknown_tool refused",
        401: "invalid_api_key",
        403: "forbidden",
        404: "model_not_found reply_not_found route_not_found",
        405: "method_not_allowed",
        408: "body_timeout",
        409: "idempotency_conflict",
        413: "body_too_large",
        429: "queue_full too_many_open_replies backend_overloaded",
        502: "backend_error stream_broken reply_diverged reply_lost no_answer",
        503: "queue_unavailable backend_unavailable",
        504: "backend_timeout deadline_exceeded",
    }.items()
    for code in codes.split()
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TGI_TYPES = {400: "validation", 413: "validation", 429: "overloaded", 503: "overloaded"}
_CUT_SHORT = {"stream_broken", "reply_diverged", "reply_lost", "deadline_exceeded"}
_FIELD = re.compile(r"([\w.-]+?)(?:\.\[key\])?: ")


@dataclass(frozen=True)
class Failure:
    status: int
    body: dict[str, Any]
    headers: dict[str, str]


def describe(error: ChatWorkerError, *, for_tgi: bool) -> Failure:
    status = _STATUSES.get(error.code, 500)
    # The message of this one holds Redis's address.
    message = "The queue cannot be reached." if isinstance(error, QueueUnavailable) else str(error)
    # OpenAI's clients obey this, and would otherwise repeat every request that got a 5xx.
    headers = {"X-Should-Retry": "true" if error.retryable else "false"}
    if status in (429, 503):
        headers["Retry-After"] = RETRY_AFTER
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"

    if not for_tgi:
        field = _FIELD.match(message) if status < 500 else None
        kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        about = {"message": message, "type": kind, "param": field and field[1], "code": error.code}
        return Failure(status, {"error": about}, headers)

    body = {"error": message, "code": error.code}
    if status in _TGI_TYPES:
        body["error_type"] = _TGI_TYPES[status]
    elif status >= 500:
        body["error_type"] = "incomplete_generation" if error.code in _CUT_SHORT else "generation"
    return Failure(422 if status == 400 else status, body, headers)
