"""The gateway's way to the fleet: it submits, follows and ends replies on callers' behalf."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from loguru import logger

from worker._util.background import Background
from worker.client import Client, Reply, ReplyInfo, kept_store, pause_store, router_of
from worker.errors import ChatWorkerError, QueueUnavailable, ReplyNotFound
from worker.gateway.auth import Caller
from worker.gateway.bodies import Json, Submission
from worker.gateway.call_lines import CallLines
from worker.gateway.errors import Forbidden
from worker.gateway.outages import OutageWatch
from worker.gateway.view import ReplyReader, Update
from worker.protocol import Event, GeneratedTextResponse, UserRequest
from worker.protocol.decisions import Choice, Requests
from worker.protocol.state import ReplyState
from worker.queue.finished import FinishedPage
from worker.queue.kept import KeptStore
from worker.queue.status import QueueStatus
from worker.telemetry.traces import span, trace_headers

T = TypeVar("T")

MAX_CALLS_AT_ONCE = 12
MAX_LONG_READS_AT_ONCE = 2
MAX_FEED_READS_AT_ONCE = 4
RECONNECT_DELAY = 0.1


class ReplyService:
    """A `Client` for many callers at once. Its calls to Redis go a few at a time, in order."""

    def __init__(self, client: Client, *, outage_timeout: float) -> None:
        self._client = client
        self._limited = CallLines(MAX_CALLS_AT_ONCE).run
        self._long_reads = asyncio.Semaphore(MAX_LONG_READS_AT_ONCE)
        self._feed_reads = asyncio.Semaphore(MAX_FEED_READS_AT_ONCE)
        self._outage_timeout = outage_timeout
        self._background = Background()
        self._watch = OutageWatch(client)
        self._submissions: set[asyncio.Future[None]] = set()
        """A future for each `submitted` block that is open."""

    async def close(self, timeout: float) -> None:
        """Give the cancels that are under way this long to reach Redis."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if self._submissions:  # Their requests have yet to notice that they were cancelled.
                    await asyncio.wait(self._submissions)
                await self._background.wait()
        await self._background.stop()
        await self._watch.close()

    async def models(self) -> list[str]:
        return await self._limited(self._client.models())

    async def status(self, models: Sequence[str] | None) -> list[QueueStatus]:
        return await self._limited(self._client.status(models))

    async def info(self, reply_id: str) -> ReplyInfo:
        return await self._limited(self._client.follow(reply_id).info(), on=reply_id)

    async def finished_page(self, tenant: str, after: str, limit: int) -> FinishedPage:
        """Readers wait in a line of their own, since a page can take many round trips and long logs."""
        reading = self._client.finished_page(tenant, after=after, limit=limit)
        return await self._limited(reading, self._feed_reads)

    async def open_replies(self, model: str, tenant: str) -> int:
        return await self._limited(self._client.open_replies(model, tenant))

    async def success(self, reply_id: str, tenant: str) -> GeneratedTextResponse | None:
        """The final event of a reply, if it is this tenant's, has succeeded, and is still kept."""
        try:
            if (await self.info(reply_id)).tenant != tenant:
                return None
            reply = self._client.follow(reply_id)
            if await self._limited(reply.is_long_read(), on=reply_id):  # A success takes one entry.
                return None
            final = await self._limited(reply.final(), on=reply_id)
        except ReplyNotFound:
            return None
        return final if isinstance(final, GeneratedTextResponse) else None

    async def progress(self, reply_id: str) -> tuple[Event | None, ReplyState]:
        """A reply's last event and, unless that is the final one, its state.

        Long logs wait in a line of their own, which bounds their memory and lets other calls pass.
        """
        reply = self._client.follow(reply_id)
        is_long = await self._limited(reply.is_long_read(), on=reply_id)
        return await self._limited(_progress(reply), self._long_reads if is_long else None, on=reply_id)

    async def replay(self, reply_id: str, take: Callable[[Update], object], *, has_ended: bool) -> None:
        """Give `take` the updates of a reply so far, without waiting for more."""
        reply = self._client.follow(reply_id)
        is_long = has_ended or await self._limited(reply.is_long_read(), on=reply_id)
        await self._limited(_replay(reply, take), self._long_reads if is_long else None, on=reply_id)

    async def new_turn_id(self, model: str, parent: str | None) -> str:
        return await router_of(self._client).new_turn_id(model, parent)

    async def on_kept(self, reply_or_turn: str, call: Callable[[KeptStore], Coroutine[Any, Any, T]]) -> T:
        """Run a call on what is kept in the queue that an id names."""
        return await self._limited(call(kept_store(self._client, reply_or_turn)), on=reply_or_turn)

    async def undecided(self, state: ReplyState) -> list[UserRequest]:
        """Those of an open reply's pending requests about which nobody has decided since it logged them."""
        if not state.pending:
            return []
        decisions = await self._limited(
            pause_store(self._client, state.id).read_decisions(state.id), on=state.id
        )
        return Requests(state, decisions, has_ended=False).pending

    async def decide(self, reply_id: str, choices: Sequence[Choice], caller: Caller) -> ReplyState:
        """Store decisions about one of the caller's replies, all or none. Returns it as it was before.

        Approving is as good as calling, so it raises `Forbidden` unless the key may use the reply's tools.
        """
        store = pause_store(self._client, reply_id)
        plugins = (
            [] if caller.tools is None else await self._limited(store.read_plugins(reply_id), on=reply_id)
        )
        if not all(map(caller.may_use, plugins)):
            raise Forbidden("This key may not use all of that reply's tools, so it cannot decide.")
        is_long = await self._limited(self._client.follow(reply_id).is_long_read(), on=reply_id)
        return await self._limited(
            store.decide(reply_id, choices), self._long_reads if is_long else None, on=reply_id
        )

    async def cancel(self, reply_id: str) -> None:
        await self._limited(self._client.cancel(reply_id), on=reply_id)

    async def delete(self, reply_id: str) -> None:
        await self._limited(self._client.delete(reply_id), on=reply_id)

    @asynccontextmanager
    async def submitted(
        self, submission: Submission, *, bound: bool, fail_fast: bool
    ) -> AsyncIterator[list[str]]:
        """Queue an admitted submission, and yield the ids of its replies, input by input.

        Unless the block ends well they are cancelled, since their caller gets an error or has left. Only a
        reply with an idempotency key runs on: a repeat will find it, and an earlier request may have made it.
        `bound` says that nobody will want the inputs once the replies have ended. With `fail_fast` as
        well, they do not wait during the block for a model whose servers are gone.
        """
        ids: list[str] = []
        may_cancel = submission.options.get("idempotency_key") is None
        model, meter = str(submission.model), submission.meter
        left = asyncio.get_running_loop().create_future()
        self._submissions.add(left)
        try:
            for index in range(len(submission.inputs)):
                ids += await self._submit_metered(submission, index, bound=bound, fail_fast=fail_fast)
            if bound and fail_fast:
                self._watch.add(model, ids, submission.options.get("max_wait"))
            del submission
            yield list(ids)
            may_cancel = False
            if meter is not None and bound:
                await meter.settle()
        finally:
            self._watch.discard(model, ids)
            if ids and may_cancel:
                self._background.start(self._cancel_all(ids))
            if meter is not None and bound:
                meter.settle_soon()
            self._submissions.remove(left)
            left.set_result(None)

    async def updates(
        self, reply_id: str, after: str | None = None, *, events_only: bool = False
    ) -> AsyncGenerator[Update, None]:
        """A reply's updates, across a restart or failover of Redis.

        With the cursor `after`, they begin with the next event, and their state knows of no earlier one.
        `events_only` is as in `ReplyReader`.
        """
        reader = ReplyReader(reply_id, events_only=events_only)
        while True:
            try:
                async with aclosing(aiter(self._client.follow(reply_id, after=after))) as events:
                    async for event in events:
                        after = event.cursor
                        yield reader.read(event)
                return
            except QueueUnavailable:
                await self._outlast_outage(partial(self.info, reply_id))

    def _submit_metered(self, submission: Submission, index: int, **more: object) -> Awaitable[list[str]]:
        """Queue the copies for one input. `more` are arguments of `Client.submit`."""
        send = partial(self._submit_in_turn, submission, index, **more)
        if submission.meter is None:
            return send()
        return submission.meter.submit(send, may_repeat=submission.options.get("idempotency_key") is not None)

    def _submit_in_turn(self, submission: Submission, index: int, **more: object) -> Awaitable[list[str]]:
        """Nothing is made before its turn, since in a burst thousands of requests wait here."""
        submitting = self._submit(submission, index, more, asked_at=monotonic())
        return self._limited(submitting, on=self._tag_for(submission))

    async def _submit(self, submission: Submission, index: int, more: Json, asked_at: float) -> list[str]:
        """If this raises or is cancelled, the client withdraws the replies."""
        model, trace = submission.model, submission.options["trace"]
        attributes, waited = {"gen_ai.request.model": model}, monotonic() - asked_at
        with span(f"submit {model}", attributes, kind="server", parent=trace, began_ago=waited):
            # Only a route that can ask its caller says so.
            options: Json = {"pause_for": ()} | submission.options | more
            options |= {"model": model, "trace": trace_headers() or trace, "copies": submission.copies}
            replies = await self._client.submit_copies(submission.inputs[index], **options)
            return [reply.id for reply in replies]

    def _tag_for(self, submission: Submission) -> str:
        has_key = submission.options.get("idempotency_key") is not None
        return router_of(self._client).only_tag(str(submission.model), has_key=has_key)

    async def _outlast_outage(self, call: Callable[[], Coroutine[Any, Any, object]]) -> object:
        """Repeat a call while Redis is away. Raises `QueueUnavailable` after the outage timeout."""
        give_up_at = monotonic() + self._outage_timeout
        while True:
            try:
                return await call()
            except QueueUnavailable:
                if monotonic() > give_up_at:
                    raise
            await asyncio.sleep(RECONNECT_DELAY)

    async def _cancel_all(self, ids: Sequence[str]) -> None:
        for reply_id in ids:
            try:
                await self._outlast_outage(partial(self.cancel, reply_id))
            except ChatWorkerError as error:
                logger.bind(reply_id=reply_id).warning("Its reader left, and cancelling it failed: {}", error)


async def _replay(reply: Reply, take: Callable[[Update], object]) -> None:
    reader = ReplyReader(reply.id)
    async with aclosing(reply.pages()) as pages:
        async for page in pages:
            for event in page:
                take(reader.read(event))


async def _progress(reply: Reply) -> tuple[Event | None, ReplyState]:
    """Read a reply's progress in pages, since a log can be far larger than its text."""
    state = ReplyState(reply.id)
    last: Event | None = await reply.final()
    if last is None:
        async with aclosing(reply.pages(top_tokens=False)) as pages:
            async for page in pages:
                for last in page:
                    state.apply(last)
    return last, state
