"""The error tree.

Every error has a stable `code`, a message that is safe to show, and says whether a retry can help.
"""

import difflib
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from pydantic import ValidationError

Problem = tuple[str | None, str]
"""The field of a request that is at fault, if one is, and what is wrong."""


class ChatWorkerError(Exception):
    """The base of our errors. With `field`, the message says what is wrong with that part of a request."""

    code = "internal_error"
    retryable = False
    default_message = "The worker failed on this job."
    field: str | None = None
    """The first field at fault, as a dotted path such as `input.0.role`."""
    _problems: Sequence[Problem] = ()

    def __init__(self, message: str | None = None, *, field: str | None = None) -> None:
        message = message or self.default_message
        super().__init__(f"{field}: {message}" if field else message)
        if field:
            self.field, self._problems = field, [(field, message)]

    @property
    def problems(self) -> Sequence[Problem]:
        """The message in pieces, for an API that has its own names for the fields."""
        return self._problems or [(None, str(self))]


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
    """The request cannot be answered as it is, on any try."""

    code = "invalid_request"

    @classmethod
    def from_validation(cls, error: ValidationError) -> Self:
        return cls.from_problems(_problems_of(error))

    @classmethod
    def from_problems(cls, problems: list[Problem]) -> Self:
        error = cls(describe_problems(problems))
        error.field, error._problems = problems[0][0], problems
        return error


class UnsupportedOption(InvalidRequest):
    """The backend lacks an option that changes what the result means."""

    code = "unsupported_option"


class ToolsUnsupported(UnsupportedOption):
    """A model server turned out to have no tool calls of its own. The worker then puts them in the prompt."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message, field="tools")


class MediaRefused(UnsupportedOption):
    """A model server refused a chat's images or files. If only tools made them, the reply goes on without."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message, field="input")


class ContextOverflow(InvalidRequest):
    """The input is longer than the model can read."""

    code = "context_overflow"


class IdempotencyConflict(InvalidRequest):
    """The idempotency key was used for a different request."""

    code = "idempotency_conflict"


class UnknownTool(InvalidRequest):
    """No worker has a tool that the request names."""

    code = "unknown_tool"


class BackendError(ChatWorkerError):
    """The backend failed in a way that asking again will not change."""

    code = "backend_error"


class BackendUnavailable(BackendError):
    """The backend cannot be reached, or is still loading."""

    code = "backend_unavailable"
    retryable = True


class BackendOverloaded(BackendError):
    """The backend has no room now. `retry_after` is the wait that it asked for, in seconds."""

    code = "backend_overloaded"
    retryable = True

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class BackendTimeout(BackendError):
    """The backend sent no token in time."""

    code = "backend_timeout"
    retryable = True


class StreamBroken(BackendError):
    """The backend took the request, and failed before its finish marker."""

    code = "stream_broken"
    retryable = True


class ReplyDiverged(ChatWorkerError):
    """A reply had to be made again and came out differently, and its reader cannot take text back."""

    code = "reply_diverged"
    retryable = True
    default_message = "The backend broke off, and could not write the same reply again."


class NoAnswer(ChatWorkerError):
    """The model only called tools, even after it was told to answer."""

    code = "no_answer"
    retryable = True
    default_message = "The model used up its tool calls, and then gave no answer."


class HookFailed(ChatWorkerError):
    """A hook raised or hung. That blocks the reply, since the hook may be a guard."""

    code = "hook_failed"
    retryable = True


class Refusal(ChatWorkerError):
    """Raise it from a hook to block a reply or a tool call. Its message is shown as it is."""

    code = "refused"
    default_message = "The request was refused."


class ContentFiltered(Refusal):
    """The model server's own filter ended a reply. A stored error is known for one by this message."""

    default_message = "The model server's content filter ended the reply."


class ToolError(ChatWorkerError):
    """Raise it from a tool to tell the model what went wrong."""

    code = "tool_failed"
    default_message = "The tool failed."


class DeadlineExceeded(ChatWorkerError):
    """The request's `deadline` passed."""

    code = "deadline_exceeded"
    retryable = True
    default_message = "The reply did not finish before its deadline."


class MaxWaitExceeded(ChatWorkerError):
    """No worker started the job within the request's `max_wait`."""

    code = "max_wait_exceeded"
    retryable = True
    default_message = "No worker was free to start the reply within its max_wait."


class PoisonJob(ChatWorkerError):
    """The job seems to kill the workers that run it."""

    code = "poison_job"
    default_message = "The job was given up, because workers kept dying while they ran it."


class JobLost(ChatWorkerError):
    """This worker no longer holds the job, and can store nothing more for it."""

    code = "job_lost"
    retryable = True


class QueueFull(ChatWorkerError):
    """The queue takes no more jobs for now."""

    code = "queue_full"
    retryable = True


class TooManyOpenReplies(QueueFull):
    """The tenant has as many open replies as it may."""

    code = "too_many_open_replies"


class QueueUnavailable(ChatWorkerError):
    """Redis cannot be reached."""

    code = "queue_unavailable"
    retryable = True


class ReplyNotFound(ChatWorkerError):
    """Redis has no reply with this id."""

    code = "reply_not_found"
    default_message = "There is no such reply: it expired or was deleted, or Redis lost it."


class ReplyDamaged(ReplyNotFound):
    """Part of the reply's log is missing or unreadable."""

    code = "reply_lost"
    retryable = True
    default_message = "Redis lost part of this reply."


class CallNotFound(ChatWorkerError):
    """A decision names a call about which the reply has asked nothing."""

    code = "call_not_found"
    default_message = (
        "This reply has no such request. Use the call id of an approval_request or input_request."
    )


class DecisionConflict(ChatWorkerError):
    """The request was decided otherwise already."""

    code = "decision_conflict"


class ReplyEnded(ChatWorkerError):
    """The reply ended before its request was decided."""

    code = "reply_ended"
    default_message = "The reply has ended, so nothing is left to decide."


class ReplyFailed(ChatWorkerError):
    """A reply ended in an error event, whose code and retry flag this carries."""

    def __init__(self, message: str, *, code: str, retryable: bool, field: str | None = None) -> None:
        super().__init__(message.removeprefix(f"{field}: ") if field else message, field=field)
        self.code = code
        self.retryable = retryable


def describe_problems(problems: Iterable[Problem]) -> str:
    return "; ".join(f"{field}: {message}" if field else message for field, message in problems)


def describe_validation(error: ValidationError, *, most: int = 3) -> str:
    """Name the fields at fault in one line, without their values, which may be chat text or keys."""
    return describe_problems(_problems_of(error, most))


def _problems_of(error: ValidationError, most: int = 3) -> list[Problem]:
    problems: list[Problem] = []
    for problem in error.errors(include_input=False, include_url=False)[:most]:
        # Angle brackets mark the tag of a union's branch, which is no part of the field's name.
        field = ".".join(str(part)[:64] for part in problem["loc"] if not str(part).startswith("<"))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "model_type":  # The rest names one of our classes.
            message = message.partition(" or instance of ")[0]
        problems.append((field or None, message))
    return problems


def did_you_mean(name: str, names: Iterable[str], *, spell: Callable[[str], str] = str) -> str:
    """A hint at the nearest of `names`, to add to a message without a full stop. Empty if none is near."""
    nearest = difflib.get_close_matches(name, names, n=1)
    return f". Did you mean {spell(nearest[0])}?" if nearest else ""
