"""Places orders on a caller's behalf, within what that caller may do, and follows their replies."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from loguru import logger

from worker.client import Client, Reply
from worker.errors import ChatWorkerError, InvalidRequest, QueueUnavailable
from worker.gateway.auth import Caller
from worker.gateway.bodies import Submission
from worker.gateway.errors import Forbidden
from worker.gateway.limiter import CallLimiter
from worker.protocol import Event
from worker.telemetry.traces import span, trace_headers

T = TypeVar("T")

RECONNECT_DELAY = 0.1


def check_rights(submission: Submission, caller: Caller) -> None:
    if submission.priority is not None and submission.priority > caller.max_priority:
        raise Forbidden(f"this key may ask for at most {caller.max_priority}", field="priority")
    if caller.max_open and len(submission.inputs) * submission.copies > caller.max_open:
        raise InvalidRequest(f"this key may have at most {caller.max_open} open replies", field="n")
    if submission.options.get("extra") and not caller.operator:
        raise Forbidden("only an operator's key may pass options straight to a model server", field="extra")
    if not isinstance(plugins := submission.options.get("plugins", []), list):
        raise InvalidRequest("give a list of the names of tools", field="plugins")
    for plugin in plugins:
        if isinstance(plugin, str) and not caller.may_use(plugin):
            raise Forbidden(f"this key may not use {plugin[:64]}", field="plugins")
        if not isinstance(plugin, str) and not caller.plugin_urls:
            raise Forbidden("this key may not give plugins by URL", field="plugins")


class ReplyService:
    def __init__(self, client: Client, limiter: CallLimiter, *, outage_timeout: float) -> None:
        self._client = client
        self._limiter = limiter
        self._outage_timeout = outage_timeout
        self._tasks: set[asyncio.Task[Any]] = set()

    async def close(self, timeout: float) -> None:
        """Let the cancels that are under way reach Redis."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        for task in self._tasks:
            task.cancel()

    async def submit(
        self,
        submission: Submission,
        caller: Caller,
        model: str,
        trace: Mapping[str, str],
        *,
        number: int = 0,
        idempotency_key: str | None = None,
    ) -> Reply:
        """One of the order's replies, which are numbered input by input."""
        check_rights(submission, caller)
        with span(f"submit {model}", {"gen_ai.request.model": model}, kind="server", parent=trace):
            submitting = self._client.submit(
                submission.inputs[number // submission.copies],
                model=model,
                tenant=caller.tenant,
                user=submission.user,
                metadata=submission.metadata,
                priority=min(0, caller.max_priority) if submission.priority is None else submission.priority,
                deadline=submission.deadline,
                idempotency_key=idempotency_key,
                max_open=caller.max_open,
                trace=trace_headers() or trace,
                **submission.options_for(number % submission.copies),
            )
            return await self._limiter.through(submitting)

    @asynccontextmanager
    async def bound_replies(
        self, submission: Submission, caller: Caller, model: str, trace: Mapping[str, str]
    ) -> AsyncIterator[list[Reply]]:
        """All of the order's replies. They are cancelled if the block fails, or its reader leaves."""
        submits: list[asyncio.Task[Reply]] = []
        try:
            for number in range(len(submission.inputs) * submission.copies):
                submits.append(self._start(self.submit(submission, caller, model, trace, number=number)))
                # A submit that is cancelled in flight may still queue its job, and we would not know its id.
                await asyncio.wait(submits[-1:])
                submits[-1].result()
            yield [submit.result() for submit in submits]
        except BaseException:
            self._start(self._cancel(submits))
            raise

    async def events(self, reply_id: str, after: str | None = None) -> AsyncGenerator[Event, None]:
        """A reply's events, across a restart or failover of Redis."""
        while True:
            try:
                async with aclosing(aiter(self._client.follow(reply_id, after=after))) as events:
                    async for event in events:
                        after = event.cursor
                        yield event
                return
            except QueueUnavailable:
                await self._patiently(self._client.follow(reply_id).position)

    async def _patiently(self, call: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Raises `QueueUnavailable` only once Redis has stayed away for long."""
        give_up_at = monotonic() + self._outage_timeout
        while True:
            try:
                await self._limiter.through(call())
                return
            except QueueUnavailable:
                if monotonic() > give_up_at:
                    raise
            await asyncio.sleep(RECONNECT_DELAY)

    async def _cancel(self, submits: Sequence[asyncio.Task[Reply]]) -> None:
        for reply in await asyncio.gather(*submits, return_exceptions=True):
            if isinstance(reply, Reply):
                try:
                    await self._patiently(partial(self._client.cancel, reply.id))
                except ChatWorkerError as error:
                    logger.bind(reply_id=reply.id).warning(
                        "Its reader left, and cancelling it failed: {}", error
                    )

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
