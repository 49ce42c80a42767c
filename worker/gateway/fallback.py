"""Queues a request, and moves it to another model if its own cannot serve it.

A reply's id names its model's queue, so a moved request is a new reply. It can therefore move only before its
caller has an id or an event. Until then, the gateway keeps the request and holds back the response.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, suppress
from time import monotonic
from typing import NamedTuple

from loguru import logger

from worker.errors import BackendUnavailable, ChatWorkerError, ReplyFailed
from worker.gateway import metrics
from worker.gateway.auth import Caller
from worker.gateway.bodies import Submission
from worker.gateway.errors import error_of
from worker.gateway.outages import has_begun
from worker.gateway.service import ReplyService
from worker.gateway.shared import Gateway
from worker.protocol import ErrorResponse, Event, GeneratedTextResponse, ReasoningResponse, TokenResponse

_FAULTS_OF_THE_MODEL = (
    *("backend_error", "backend_overloaded", "backend_timeout", "backend_unavailable", "stream_broken"),
    *("max_wait_exceeded", "queue_full"),
)
_TIED_TO_THE_MODEL = ("count_only", "input_is_ids", "logit_bias", "idempotency_key")
"""Options that keep a request where it is. Tokens are a model's own, and a repeat must find its reply."""


class Queued(NamedTuple):
    """The replies to a request, and the model that makes them."""

    model: str
    ids: list[str]


class _Failure(NamedTuple):
    """How a model failed a request that can still move."""

    error: ReplyFailed
    has_generated: bool

    def moves_on(self, *, is_fallback: bool) -> bool:
        """A fallback that will not even begin is passed over, since the request was not written for it."""
        return self.error.code in _FAULTS_OF_THE_MODEL or (is_fallback and not self.has_generated)


Commits = Callable[[Event], bool]
"""Whether an event commits a request to the model that has it."""
ForModel = Callable[[Submission, str], Submission]
"""Gives the submission that goes to another model."""


def rename(submission: Submission, model: str) -> Submission:
    return submission._replace(model=model)


class Dispatch:
    """Queues one admitted submission. Its replies are cancelled if `stack` exits with an error.

    `bound` is as in `ReplyService.submitted`.
    """

    def __init__(
        self,
        gateway: Gateway,
        caller: Caller,
        stack: AsyncExitStack,
        *,
        bound: bool,
        for_model: ForModel = rename,
    ) -> None:
        self._gateway, self._caller, self._stack = gateway, caller, stack
        self._bound, self._for_model = bound, for_model

    async def detached(self, submission: Submission) -> Queued:
        """For a caller who gets the id at once. If every model is down, the job waits for the first."""
        models = await self._models(submission)
        if len(models) > 1:
            with suppress(BackendUnavailable):
                return _counted(submission, await self._first_that_works(submission, models, commits=None))
        return _counted(submission, await self._submit(self._stack, submission, models[0], fail_fast=False))

    async def attached(
        self,
        submission: Submission,
        while_waiting: Callable[[], AbstractAsyncContextManager[object]],
        *,
        may_keep: bool,
    ) -> Queued:
        """For a caller who waits on the connection. With a fallback, this returns once it cannot move.

        A response that is not streamed shows nothing until its end, so it can move even after some text.
        That takes `may_keep`, which says that the request is small enough to stay in memory until then.
        """
        models = await self._models(submission)
        if len(models) == 1:
            queued = await self._submit(self._stack, submission, models[0], fail_fast=True)
        else:
            commits = _is_more_than_text if may_keep and not submission.stream else has_begun
            async with while_waiting():
                queued = await self._first_that_works(submission, models, commits)
        return _counted(submission, queued)

    async def _models(self, submission: Submission) -> list[str]:
        may_move = not any(submission.options.get(name) for name in _TIED_TO_THE_MODEL)
        return await self._gateway.catalog.candidates(str(submission.model), self._caller, may_move=may_move)

    async def _first_that_works(
        self, submission: Submission, models: list[str], commits: Commits | None
    ) -> Queued:
        """Try each model in turn. Without `commits`, a model works as soon as it has queued the request.

        If none works, this raises the first model's error.
        """
        deadline, started_at = submission.options["deadline"], monotonic()
        errors: list[ChatWorkerError] = []
        for model in models:
            if errors and deadline is not None:
                time_left = deadline - (monotonic() - started_at)
                if time_left <= 0:
                    break
                submission = submission._replace(options=submission.options | {"deadline": time_left})
            try:
                async with AsyncExitStack() as attempt:
                    queued = await self._submit(attempt, submission, model, fail_fast=True)
                    failure = await _failure(self._gateway.service, queued.ids, commits) if commits else None
                    if failure and failure.moves_on(is_fallback=bool(errors)):
                        if submission.meter is not None and not failure.has_generated:
                            submission.meter.replace(queued.ids)
                        raise failure.error
                    self._stack.push_async_exit(attempt.pop_all())
                    return queued
            except ChatWorkerError as error:
                if not errors and error.code not in _FAULTS_OF_THE_MODEL:
                    raise
                logger.debug("{} did not take a request: {}", model, error.code)
                errors.append(error)
        raise errors[0]

    async def _submit(
        self, stack: AsyncExitStack, submission: Submission, model: str, *, fail_fast: bool
    ) -> Queued:
        if model != submission.model:
            submission = self._for_model(submission, model)
        submitted = self._gateway.service.submitted(submission, bound=self._bound, fail_fast=fail_fast)
        return Queued(model, await stack.enter_async_context(submitted))


def _counted(submission: Submission, queued: Queued) -> Queued:
    if queued.model != submission.model:
        metrics.FALLBACKS.labels(submission.model, queued.model).inc()
    return queued


def _is_more_than_text(event: Event) -> bool:
    return has_begun(event) and not isinstance(
        event, TokenResponse | ReasoningResponse | GeneratedTextResponse
    )


async def _failure(service: ReplyService, reply_ids: list[str], commits: Commits) -> _Failure | None:
    """Wait until one of these replies commits the request, or all have ended. Only the latter can fail."""
    error, has_generated = None, False
    for reply_id in reply_ids:
        async with aclosing(service.updates(reply_id, events_only=True)) as updates:
            async for update in updates:
                event = update.event
                if isinstance(event, ErrorResponse):
                    error = error_of(event)
                elif commits(event):
                    return None
                has_generated = has_generated or isinstance(event, TokenResponse | ReasoningResponse)
    return None if error is None else _Failure(error, has_generated)
