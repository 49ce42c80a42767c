"""The error tree.

Every error has a stable `code`, a message that is safe to show, and says whether a retry can help.
"""

import difflib
import shlex
import sys
from collections.abc import Iterable
from typing import Self

from pydantic import ValidationError


class ChatWorkerError(Exception):
    code = "internal_error"
    retryable = False
    default_message = "The worker failed on this job."

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message or self.default_message)


class ConfigError(ChatWorkerError):
    """The process cannot run as it is set up. The message is one line that says what to change."""

    code = "bad_configuration"

    @classmethod
    def missing_extra(cls, what: str, extra: str) -> Self:
        # Only this environment's pip knows the name from the installed package.
        install = f'{shlex.quote(sys.executable)} -m pip install "chat-worker[{extra}]"'
        return cls(f"{what} needs the {extra} extra. Run: {install}")


class FatalError(ChatWorkerError):
    """The process cannot go on, as after a device fault. It exits non-zero so that it is replaced."""

    code = "worker_failed"
    retryable = True


class InvalidRequest(ChatWorkerError):
    code = "invalid_request"

    @classmethod
    def from_validation(cls, error: ValidationError) -> Self:
        return cls(describe_validation(error))


class UnsupportedOption(InvalidRequest):
    code = "unsupported_option"


class ContextOverflow(InvalidRequest):
    code = "context_overflow"


class IdempotencyConflict(InvalidRequest):
    code = "idempotency_conflict"


class UnknownTool(InvalidRequest):
    code = "unknown_tool"


class BackendError(ChatWorkerError):
    """The backend failed in a way that asking again will not change."""

    code = "backend_error"


class BackendUnavailable(BackendError):
    """The backend cannot be reached, or is still loading."""

    code = "backend_unavailable"
    retryable = True


class BackendOverloaded(BackendError):
    code = "backend_overloaded"
    retryable = True

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class BackendTimeout(BackendError):
    code = "backend_timeout"
    retryable = True


class StreamBroken(BackendError):
    """The backend took the request, and failed before its finish marker."""

    code = "stream_broken"
    retryable = True


class ReplyDiverged(ChatWorkerError):
    code = "reply_diverged"
    retryable = True
    default_message = "The backend broke off, and could not write the same reply again."


class NoAnswer(ChatWorkerError):
    code = "no_answer"
    retryable = True
    default_message = "The model used up its tool calls, and then gave no answer."


class HookFailed(ChatWorkerError):
    code = "hook_failed"
    retryable = True


class Refusal(ChatWorkerError):
    """Raise it from a hook to block a reply or a tool call. Its message is shown as it is."""

    code = "refused"
    default_message = "The request was refused."


class ToolError(ChatWorkerError):
    """Raise it from a tool to tell the model what went wrong."""

    code = "tool_failed"
    default_message = "The tool failed."


class DeadlineExceeded(ChatWorkerError):
    code = "deadline_exceeded"
    retryable = True
    default_message = "The reply did not finish before its deadline."


class PoisonJob(ChatWorkerError):
    code = "poison_job"
    default_message = "The job was given up, because workers kept dying while they ran it."


class JobLost(ChatWorkerError):
    """This worker no longer holds the job, and can store nothing more for it."""

    code = "job_lost"
    retryable = True


class QueueFull(ChatWorkerError):
    code = "queue_full"
    retryable = True


class TooManyOpenReplies(QueueFull):
    code = "too_many_open_replies"


class QueueUnavailable(ChatWorkerError):
    code = "queue_unavailable"
    retryable = True


class ReplyNotFound(ChatWorkerError):
    code = "reply_not_found"
    default_message = "There is no such reply: it expired or was deleted, or Redis lost it."


class ReplyDamaged(ReplyNotFound):
    code = "reply_lost"
    retryable = True
    default_message = "Redis lost part of this reply."


class ReplyFailed(ChatWorkerError):
    """A reply ended in an error event, whose code and retry flag this carries."""

    def __init__(self, message: str, *, code: str, retryable: bool) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable


def describe_validation(error: ValidationError, *, most: int = 3) -> str:
    """Name the fields at fault in one line, without their values, which may be chat text or keys."""
    problems = []
    for problem in error.errors(include_input=False, include_url=False)[:most]:
        # Angle brackets mark the tag of a union's branch, which is no part of the field's name.
        field = ".".join(str(part)[:64] for part in problem["loc"] if not str(part).startswith("<"))
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {message}" if field else message)
    return "; ".join(problems)


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """To follow a message that has no full stop. It is empty if no name is near."""
    nearest = difflib.get_close_matches(name, names, n=1)
    return f". Did you mean {nearest[0]}?" if nearest else ""
