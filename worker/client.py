"""Submit chats to a fleet, and follow their replies from any process."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self

from pydantic import JsonValue

from worker.errors import (
    ConfigError,
    InvalidRequest,
    QueueUnavailable,
    ReplyFailed,
    ReplyNotFound,
)
from worker.protocol import (
    ErrorResponse,
    Event,
    Final,
    GeneratedTextResponse,
    JsonObject,
    Message,
    UserRequest,
)
from worker.protocol.decisions import REQUEST_TYPES, Choice, Decision, RequestType
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.servers import Closed, Servers
from worker.queue.finished import FinishedFeed, FinishedPage, FinishedReply, read_page
from worker.queue.history import MAX_ENTRIES_PER_PAGE, read_final, read_shown
from worker.queue.kept import KeptStore
from worker.queue.layout import VERDICT, JobState, Queue
from worker.queue.log import Cursor
from worker.queue.pauses import PauseStore
from worker.queue.reader import LogReader
from worker.queue.records import ReplyStatus
from worker.queue.resources import LoopResources
from worker.queue.router import Router
from worker.queue.settlement import settle_before_deleting
from worker.queue.status import QueueStatus
from worker.queue.store import QueueStore
from worker.queue.submission import MAX_PRIORITY as MAX_PRIORITY
from worker.queue.submission import Submission
from worker.telemetry.traces import trace_headers

DEFAULT_TIMEOUT = 30.0
DEFAULT_MAX_WAITING = 100_000
HIGHEST_PRIORITY = MAX_PRIORITY  # Its released name.


@dataclass(frozen=True, kw_only=True)
class ReplyInfo:
    """Whose a reply is, and how it stands."""

    id: str
    model: str
    tenant: str
    state: JobState
    submitted_at: float
    """In seconds since 1970, by Redis's clock."""
    position: int | None
    """How many jobs are ahead of it, while it waits."""


class Client:
    """A connection to a fleet's queues. Open it with `async with`, and share it among a process's tasks.

    While Redis is away a call keeps trying for `timeout` seconds, and then raises
    `QueueUnavailable`. `submit` raises `QueueFull` when `max_waiting` jobs are waiting.

    Each event loop has its own connections, which close when `async with` or `asyncio.run` ends.
    """

    def __init__(
        self,
        url: str,
        *,
        password: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        max_waiting: int = DEFAULT_MAX_WAITING,
    ) -> None:
        self._address = RedisAddress.parse(url, password)
        self._timeout = math.inf if timeout is None else timeout
        self._max_waiting = max_waiting
        self._by_loop: dict[asyncio.AbstractEventLoop, LoopResources] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._resources.close()

    async def submit(
        self,
        /,
        input: str | Sequence[Message | Mapping[str, Any]],
        *,
        model: str,
        tenant: str = "default",
        user: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        priority: int = 0,
        deadline: float | None = None,
        max_wait: float | None = None,
        idempotency_key: str | None = None,
        max_open: int | None = None,
        trace: Mapping[str, str] | None = None,
        bound: bool = False,
        pause_for: Sequence[RequestType] = REQUEST_TYPES,
        **options: Any,
    ) -> "Reply":
        """Queue a chat, or a raw prompt, for the workers that serve `model`.

        `options` are the fields of `SamplingParameters` and `WorkParameters`. A higher `priority`
        goes first. `deadline` is in seconds from now, and covers waiting and generating. `max_wait`
        covers only the wait for a first worker. Repeating
        a submit with its tenant's `idempotency_key` returns the same reply while that is kept.
        Raises `InvalidRequest`, naming the field, and `TooManyOpenReplies` if the tenant has
        `max_open` replies waiting, running or paused for this model. `trace` is W3C headers, by default
        those of the current span. With `bound`, the input is dropped as soon as the reply ends.
        `secrets` are the user's credentials, for tools. Redis holds them until the reply ends.
        `pause_for` has the types of the requests that you will decide. With `()` the reply never pauses,
        and a call that would have to ask is refused.

        A submit that raises, or is cancelled, is taken back as soon as Redis can be reached. The exception
        is one with an `idempotency_key` whose job has begun by then: it runs on, and a repeat finds it.
        """
        if "copies" in options:
            raise InvalidRequest("call submit_copies for that", field="copies")
        [reply] = await self.submit_copies(
            input,
            model=model,
            copies=1,
            tenant=tenant,
            user=user,
            metadata=metadata,
            secrets=secrets,
            priority=priority,
            deadline=deadline,
            max_wait=max_wait,
            idempotency_key=idempotency_key,
            max_open=max_open,
            trace=trace,
            bound=bound,
            pause_for=pause_for,
            **options,
        )
        return reply

    async def submit_copies(
        self,
        /,
        input: str | Sequence[Message | Mapping[str, Any]],
        *,
        model: str,
        copies: int,
        **arguments: Any,
    ) -> "list[Reply]":
        """Queue several replies to one request, all or none. `arguments` are those of `submit`.

        The request is checked and stored once, and kept until the last of them ends. If it has a seed,
        each copy has the next one.
        """
        if arguments.get("trace") is None:
            arguments["trace"] = trace_headers()
        submission = await Submission.prepare(input, arguments | {"model": model, "copies": copies})
        router = self._resources.router
        await router.place(submission)
        reader = self._resources.readers.get(submission.queue)
        if reader is not None and submission.place.idempotency_key is None:
            reader.expect(submission.ids)
        try:
            outcome = await router.submit(submission, self._max_waiting)
        except (QueueUnavailable, ConfigError, asyncio.CancelledError):
            if submission.not_after is not None:
                store = QueueStore(self._servers, submission.queue)
                self._resources.withdrawals.start(
                    _withdraw(store, submission.ids, submission.nonce, submission.not_after)
                )
            raise
        if refusal := submission.refusal(outcome, self._max_waiting):
            raise refusal
        return [Reply(self, reply_id, Cursor()) for reply_id in submission.ids]

    def follow(self, reply_id: str, *, after: str | None = None) -> "Reply":
        """A reply by its id. Iterating it starts after the event whose `cursor` is given."""
        return Reply(self, reply_id, Cursor.parse(after))

    async def cancel(self, reply_id: str) -> None:
        """End an open reply as `cancelled`. Harmless twice, late, or after expiry."""
        await self._store_of(reply_id).end(reply_id, "cancelled")

    async def approve(
        self, reply_id: str, call_id: str, arguments: JsonObject | None = None, *, cursor: str | None = None
    ) -> None:
        """Let the call of an `approval_request` run, with its own arguments or with these.

        The first decision stands, and repeating it is harmless, even once the reply has ended. Raises
        `DecisionConflict` for a different one, `CallNotFound`, `ReplyEnded`, `ReplyNotFound`, and
        `InvalidRequest` for arguments that do not fit the tool's schema. Each changes nothing.
        With the `cursor` of the request's event, the decision can apply to that request only.
        """
        await self._decide(reply_id, Choice(call_id, Decision.read("approved", arguments=arguments), cursor))

    async def deny(self, reply_id: str, call_id: str, reason: str = "", *, cursor: str | None = None) -> None:
        """Refuse a call, or decline its question. The model reads the reason. Otherwise as `approve`."""
        await self._decide(reply_id, Choice(call_id, Decision.read("denied", reason=reason), cursor))

    async def answer(
        self, reply_id: str, call_id: str, answer: JsonValue, *, cursor: str | None = None
    ) -> None:
        """Answer an `input_request`, with a value that fits its schema. Otherwise as `approve`.

        A call can ask several questions in turn. Give `cursor`, or a late repeat answers the next one.
        """
        await self._decide(reply_id, Choice(call_id, Decision.read("answered", answer=answer), cursor))

    async def delete(self, reply_id: str) -> None:
        """Stop a reply if it is still open, and remove everything stored about it."""
        await settle_before_deleting(self._servers, reply_id)
        await self._store_of(reply_id).end(reply_id, "delete")

    async def finished(
        self, group: str, *, models: Sequence[str] | None = None, redeliver_after: float = 30.0
    ) -> AsyncGenerator[FinishedReply, None]:
        """Every reply that ends, at least once for each `group`, starting with those still kept.

        Asking for the next reply acknowledges the last. One that is not acknowledged within
        `redeliver_after` seconds goes to any of the group's consumers again.
        """
        feed, feeds = FinishedFeed(self._servers, group, redeliver_after), self._resources.feeds
        feeds.add(feed)
        try:
            async with aclosing(feed.replies([models] if isinstance(models, str) else models)) as replies:
                async for reply in replies:
                    yield reply
        finally:
            await feed.close()
            feeds.discard(feed)

    async def finished_page(self, tenant: str, *, after: str | None = None, limit: int = 100) -> FinishedPage:
        """One tenant's next replies that have ended, without waiting for any.

        Nothing is stored about the reader. Give a page's `cursor` as `after` once its replies are saved.
        """
        return await read_page(
            self._servers, await self._resources.finished_queues.get(), tenant, after, limit
        )

    async def open_replies(self, model: str, tenant: str) -> int:
        """How many of a tenant's replies are open for a model, as `max_open` counts them."""
        return await self._resources.router.open_replies(model, tenant)

    async def models(self) -> list[str]:
        """The models that have a live worker, in one round trip."""
        return await self._resources.directory.models()

    async def status(self, models: Sequence[str] | None = None) -> list[QueueStatus]:
        """The queues of `models`. Without them it scans Redis's keys for all, so do that sparingly."""
        return await self._resources.router.status([models] if isinstance(models, str) else models)

    @property
    def _resources(self) -> LoopResources:
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            for other in list(self._by_loop):
                if other.is_closed():
                    self._by_loop.pop(other, None)
            self._by_loop[loop] = LoopResources(Servers(self._address, self._timeout))
        return self._by_loop[loop]

    @property
    def _servers(self) -> Servers:
        return self._resources.servers

    def _store_of(self, reply_id: str) -> QueueStore:
        return QueueStore(self._servers, Queue.of_reply(reply_id))

    async def _decide(self, reply_id: str, choice: Choice) -> None:
        await pause_store(self, reply_id).decide(reply_id, [choice])

    async def _status_of(self, reply_id: str) -> ReplyStatus:
        [status] = await self._store_of(reply_id).check([reply_id])
        if status is None:
            raise ReplyNotFound
        return status

    async def _reader(self, reply_id: str) -> LogReader:
        queue, readers, opening = Queue.of_reply(reply_id), self._resources.readers, self._resources.opening
        if queue in opening:
            await opening[queue].wait()  # One check serves all the followers that start together.
        if queue not in readers:
            opened = opening.setdefault(queue, asyncio.Event())
            try:
                await self._status_of(reply_id)  # Ids come from outside, and each reader holds a connection.
            finally:
                opening.pop(queue, None)
                opened.set()
        if queue in readers and readers[queue].is_broken:
            await readers.pop(queue).close()
        if queue not in readers:
            readers[queue] = LogReader(self._store_of(reply_id))
        return readers[queue]


def servers_of(client: Client) -> Servers:
    """For the gateway: the connections over which it reaches the ledger."""
    return client._servers


def router_of(client: Client) -> Router:
    """For the gateway: what knows the models' partitions."""
    return client._resources.router


def kept_store(client: Client, reply_or_turn: str) -> KeptStore:
    """For the gateway: the store of what it keeps in the queue that an id names."""
    return KeptStore(client._servers, Queue.of_reply(reply_or_turn))


def pause_store(client: Client, reply_id: str) -> PauseStore:
    """For the gateway: the store of a reply's decisions."""
    return PauseStore(client._servers, Queue.of_reply(reply_id))


def store_of(client: Client, reply_id: str) -> QueueStore:
    """For the gateway: the store of a reply's queue."""
    return client._store_of(reply_id)


async def _withdraw(store: QueueStore, reply_ids: Sequence[str], nonce: str, not_after: int) -> None:
    """Take back a submit whose outcome is unknown, however long Redis stays away."""
    while True:
        try:
            return await store.withdraw(reply_ids, nonce, not_after)
        except (Closed, ConfigError):
            return None
        except QueueUnavailable:
            continue


class Reply:
    """A handle on a reply. Dropping it, or leaving its loop, does not stop the reply."""

    def __init__(self, client: Client, reply_id: str, after: Cursor) -> None:
        self.id = reply_id
        self._client = client
        self._after = after
        self._final: Final | None = None

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        """Its events, up to and including the final one. Raises `ReplyNotFound` once it is gone."""
        return self._events(self._after)

    async def result(self) -> GeneratedTextResponse:
        """Wait for the whole reply. Raises `ReplyFailed` if it ended in an error."""
        if self._final is None:
            async for _ in self._events(Cursor()):
                pass
        final = self._final
        if isinstance(final, ErrorResponse):
            raise ReplyFailed(final.error, code=final.code, retryable=final.retryable, field=final.field)
        if final is None:
            raise ReplyNotFound
        return final

    async def position(self) -> int | None:
        """How many jobs are ahead of this one, or `None` once it has left the queue."""
        return (await self.info()).position

    async def info(self) -> ReplyInfo:
        """Whose reply this is, and how it stands. Raises `ReplyNotFound`."""
        status = await self._client._status_of(self.id)
        return ReplyInfo(
            id=self.id,
            model=status.model,
            tenant=status.tenant,
            state=status.state,
            submitted_at=int(status.submitted_ms) / 1000,
            position=status.ahead,
        )

    async def pending(self) -> list[UserRequest]:
        """The events of those requests to its user that wait for a decision. Raises `ReplyNotFound`."""
        return (await pause_store(self._client, self.id).read_requests_to_user(self.id)).pending

    async def snapshot(self) -> list[Event]:
        """All of its events so far, without waiting for more. Raises `ReplyNotFound`."""
        return [event async for page in self.pages() for event in page]

    async def pages(self, *, top_tokens: bool = True) -> AsyncGenerator[list[Event], None]:
        """The events of `snapshot`, a few hundred at a time, so that a long reply need not be held whole.

        Without `top_tokens`, tokens lack them, and a reply that has them is read several times as fast.
        """
        status = await self._client._status_of(self.id)
        store = self._client._store_of(self.id)
        async with aclosing(read_shown(store, self.id, status.length, top_tokens=top_tokens)) as pages:
            async for page in pages:
                yield page

    async def final(self) -> Final | None:
        """Its final event, or `None` while it is open. This does not wait. Raises `ReplyNotFound`."""
        if (await self._client._status_of(self.id)).state != "ended":
            return None
        store = self._client._store_of(self.id)
        for ending in (await store.read_endings([self.id])).values():
            return await read_final(store, self.id, ending.last)
        raise ReplyNotFound

    async def is_long_read(self) -> bool:
        """Whether `final`, or `pages` while it is open, has to read several pages. Raises `ReplyNotFound`."""
        status = await self._client._status_of(self.id)
        if status.length <= MAX_ENTRIES_PER_PAGE:
            return False
        if status.state != "ended":
            return True
        endings = await self._client._store_of(self.id).read_endings([self.id])
        return any(ending.last.kind == VERDICT for ending in endings.values())

    async def _events(self, after: Cursor) -> AsyncGenerator[Event, None]:
        reader = await self._client._reader(self.id)
        async with aclosing(reader.follow(self.id, after)) as events:
            async for event in events:
                if isinstance(event, Final):
                    self._final = event
                yield event
