"""Submit chats to a fleet, and follow their replies from any process."""

import inspect
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from pydantic import ValidationError

from worker import errors, protocol
from worker.errors import InvalidRequest, ReplyFailed, ReplyNotFound
from worker.protocol import Event, Final, Message, SamplingParameters, WorkRequest, requirements
from worker.protocol.schema_size import check_schemas
from worker.queue import routing
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.servers import Servers
from worker.queue.finished import FinishedReply, finished_replies
from worker.queue.layout import JobState, Queue
from worker.queue.log import Cursor, shown_events
from worker.queue.reader import LogReader
from worker.queue.status import QueueStatus
from worker.queue.store import MAX_PRIORITY as MAX_PRIORITY
from worker.queue.store import Placement, QueueStore, ReplyStatus, find_queues, served_models
from worker.telemetry.traces import trace_headers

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
    """

    def __init__(
        self, url: str, *, password: str | None = None, timeout: float = 30.0, max_waiting: int = 100_000
    ) -> None:
        self._servers = Servers(RedisAddress.parse(url, password), timeout)
        self._max_waiting = max_waiting
        self._readers: dict[Queue, LogReader] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._servers.close()
        while self._readers:
            await self._readers.popitem()[1].close()

    async def submit(
        self,
        input: str | Sequence[Message | Mapping[str, Any]],
        *,
        model: str,
        tenant: str = "default",
        user: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        priority: int = 0,
        deadline: float | None = None,
        idempotency_key: str | None = None,
        max_open: int | None = None,
        trace: Mapping[str, str] | None = None,
        **options: Any,
    ) -> "Reply":
        """Queue a chat, or a raw prompt, for the workers that serve `model`.

        `options` are the fields of `SamplingParameters` and `WorkParameters`. A higher `priority`
        goes first. `deadline` is in seconds from now, and covers waiting and generating. Repeating
        a submit with its tenant's `idempotency_key` returns the same reply while that is kept.
        Raises `InvalidRequest`, naming the field, and `TooManyOpenReplies` if the tenant has
        `max_open` replies waiting or running for this model. `trace` is W3C headers, by default
        those of the current span.
        """
        if unknown := options.keys() - protocol.OPTION_NAMES:
            name = min(unknown)[:64]
            known = {*protocol.OPTION_NAMES, *inspect.signature(self.submit).parameters}
            raise InvalidRequest(f"there is no such option{errors.did_you_mean(name, known)}", field=name)
        sampling = {name: options.pop(name) for name in SamplingParameters.model_fields if name in options}
        try:
            place = Placement(
                model=model,
                priority=priority,
                deadline=deadline,
                idempotency_key=idempotency_key,
                max_open=max_open,
            )
            queue = Queue.of_model(model)
            request = WorkRequest.model_validate(
                {
                    "id": queue.new_reply_id(str(tenant), idempotency_key),
                    "input": input,
                    "parameters": {"sampling_parameters": sampling, **options},
                    "tenant": tenant,
                    "user": user,
                    "metadata": metadata or {},
                    "trace": trace_headers() if trace is None else trace,
                }
            )
        except ValidationError as error:
            raise InvalidRequest.from_validation(error) from None
        if sampling and "sampling_parameters" in options:
            raise InvalidRequest(
                "give it inside sampling_parameters, or omit those", field=next(iter(sampling))
            )

        check_schemas(request.parameters)
        store, required = QueueStore(self._servers, queue), requirements.of_request(request)
        submit = partial(store.submit, request, place, routing.encode(required), self._max_waiting)
        outcome, *offers = await submit()
        if outcome in ("full", "tenant full") and await store.end_overdue():
            outcome, *offers = await submit()
        if outcome == "full":
            raise errors.QueueFull(f"The queue for {model} is full: {self._max_waiting} jobs are waiting.")
        if outcome == "tenant full":
            raise errors.TooManyOpenReplies(f"This tenant may have at most {max_open} open replies.")
        if outcome == "unmet":
            raise routing.refusal(required, offers)
        if outcome == "conflict":
            raise errors.IdempotencyConflict("it was used for a different request", field="idempotency_key")
        return Reply(self, request.id, Cursor())

    def follow(self, reply_id: str, *, after: str | None = None) -> "Reply":
        """A reply by its id. Iterating it starts after the event whose `cursor` is given."""
        return Reply(self, reply_id, Cursor.parse(after))

    async def cancel(self, reply_id: str) -> None:
        """End a waiting or running reply as `cancelled`. Harmless twice, late, or after expiry."""
        await self._store_of(reply_id).end(reply_id, "cancelled", durable=True)

    async def delete(self, reply_id: str) -> None:
        """Stop a reply if it is still open, and remove everything stored about it."""
        await self._store_of(reply_id).end(reply_id, "delete", durable=True)

    def finished(
        self, group: str, *, models: Sequence[str] | None = None, redeliver_after: float = 30.0
    ) -> AsyncGenerator[FinishedReply, None]:
        """Every reply that ends, at least once for each `group`, starting with those still kept.

        Asking for the next reply acknowledges the last. One that is not acknowledged within
        `redeliver_after` seconds goes to any of the group's consumers again.
        """
        names = [models] if isinstance(models, str) else models
        return finished_replies(self._servers, group, names, redeliver_after)

    async def models(self) -> list[str]:
        """The models that have a live worker, in one round trip."""
        return await served_models(self._servers)

    async def status(self, models: Sequence[str] | None = None) -> list[QueueStatus]:
        """The queues of `models`. Without them it scans Redis's keys for all, so do that sparingly."""
        names = [models] if isinstance(models, str) else models
        queues: dict[Queue, str | None] = {Queue.of_model(name): name for name in names or ()}
        if names is None:
            queues = dict.fromkeys(await find_queues(self._servers, "state", "poisoned"))
        statuses = [await QueueStore(self._servers, queue).status(name) for queue, name in queues.items()]
        return sorted(statuses, key=lambda status: status.model)

    def _store_of(self, reply_id: str) -> QueueStore:
        return QueueStore(self._servers, Queue.of_reply(reply_id))

    async def _status_of(self, reply_id: str) -> ReplyStatus:
        [status] = await self._store_of(reply_id).check([reply_id])
        if status is None:
            raise ReplyNotFound
        return status

    async def _reader(self, reply_id: str) -> LogReader:
        queue = Queue.of_reply(reply_id)
        if queue not in self._readers:
            await self._status_of(reply_id)  # Ids come from outside, and each reader holds a connection.
        if queue in self._readers and self._readers[queue].is_broken:
            await self._readers.pop(queue).close()
        if queue not in self._readers:
            self._readers[queue] = LogReader(self._store_of(reply_id))
        return self._readers[queue]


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

    async def result(self) -> protocol.GeneratedTextResponse:
        """Wait for the whole reply. Raises `ReplyFailed` if it ended in an error."""
        if self._final is None:
            async for _ in self._events(Cursor()):
                pass
        final = self._final
        if isinstance(final, protocol.ErrorResponse):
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

    async def snapshot(self) -> list[Event]:
        """All of its events so far, without waiting for more. Raises `ReplyNotFound`."""
        await self._client._status_of(self.id)
        stored = await self._client._store_of(self.id).read(self.id)
        return shown_events(stored.log, self.id)

    async def _events(self, after: Cursor) -> AsyncGenerator[Event, None]:
        reader = await self._client._reader(self.id)
        async with aclosing(reader.follow(self.id, after)) as events:
            async for event in events:
                if isinstance(event, Final):
                    self._final = event
                yield event
