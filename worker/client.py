"""Submit chats to a fleet, and follow their replies from any process."""

import inspect
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from worker.errors import (
    IdempotencyConflict,
    InvalidRequest,
    QueueFull,
    ReplyFailed,
    ReplyNotFound,
    TooManyOpenReplies,
    UnknownTool,
    did_you_mean,
)
from worker.protocol import (
    OPTION_NAMES,
    ErrorResponse,
    Event,
    Final,
    GeneratedTextResponse,
    Message,
    Name,
    SamplingParameters,
    WorkRequest,
)
from worker.queue import scripts
from worker.queue.connection.address import RedisAddress
from worker.queue.connection.node import Command
from worker.queue.connection.servers import Servers, persistently
from worker.queue.finished import FinishedFeed, FinishedReply
from worker.queue.layout import (
    DEFAULT_RETENTION,
    DIRECTORY,
    Queue,
    digest,
    milliseconds,
    tool_set,
)
from worker.queue.log import Cursor, LogState, shown_events
from worker.queue.reader import LogReader, check_replies, end_overdue, read_log
from worker.queue.status import QueueStatus, read_status
from worker.telemetry.traces import trace_headers

MAX_PRIORITY = 100
HIGHEST_PRIORITY = MAX_PRIORITY  # Its released name.


class _Placement(BaseModel):
    model: Name
    priority: int = Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    deadline: Annotated[float, Field(gt=0, le=365 * 86400)] | None
    idempotency_key: Name | None
    max_open: Annotated[int, Field(ge=0)] | None


@dataclass(frozen=True, kw_only=True)
class ReplyInfo:
    id: str
    model: str
    tenant: str
    state: Literal["waiting", "running", "ended"]
    submitted_at: float
    """In seconds since 1970, by Redis's clock."""
    position: int | None
    """How many jobs are ahead of it, while it waits."""


class Client:
    """Use it with `async with`, and share one among all of a process's tasks.

    While Redis is away a call keeps trying for `timeout` seconds, and then raises
    `QueueUnavailable`. `submit` raises `QueueFull` when `max_waiting` jobs are waiting.
    """

    def __init__(
        self, url: str, *, password: str | None = None, timeout: float = 30.0, max_waiting: int = 100_000
    ) -> None:
        self._servers = Servers(RedisAddress.parse(url, password))
        self._timeout = timeout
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
        if unknown := options.keys() - OPTION_NAMES:
            name = min(unknown)[:64]
            advice = did_you_mean(name, {*OPTION_NAMES, *inspect.signature(self.submit).parameters})
            raise InvalidRequest(f"there is no such option{advice}", field=name)
        sampling = {name: options.pop(name) for name in SamplingParameters.model_fields if name in options}
        try:
            place = _Placement(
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

        payload = request.model_dump_json(exclude_defaults=True)
        # A retry has a trace of its own, and is still the same request.
        identity = digest(request.model_dump_json(exclude_defaults=True, exclude={"trace"}))
        tools = [plugin for plugin in request.parameters.plugins if isinstance(plugin, str)]
        arguments = (
            *(
                request.id,
                model,
                payload,
                identity,
                request.tenant,
                digest(request.tenant),
                tool_set(tools),
            ),
            MAX_PRIORITY + 1 - place.priority,
            milliseconds(place.deadline) if place.deadline else 0,
            self._max_waiting,
            "any" if place.max_open is None else place.max_open,
        )
        outcome = await self._change(scripts.SUBMIT, request.id, arguments)
        if outcome in (b"full", b"tenant full") and await persistently(
            lambda: end_overdue(self._servers, queue), self._timeout
        ):
            outcome = await self._change(scripts.SUBMIT, request.id, arguments)
        if outcome == b"full":
            raise QueueFull(f"The queue for {model} is full: {self._max_waiting} jobs are waiting.")
        if outcome == b"tenant full":
            raise TooManyOpenReplies(f"This tenant may have at most {max_open} open replies.")
        if outcome == b"no tools":
            raise await self._explain_tools(model, tools)
        if outcome == b"conflict":
            raise IdempotencyConflict("it was used for a different request", field="idempotency_key")
        return Reply(self, request.id, Cursor())

    def follow(self, reply_id: str, *, after: str | None = None) -> "Reply":
        """A reply by its id. Iterating it starts after the event whose `cursor` is given."""
        return Reply(self, reply_id, Cursor.parse(after))

    async def cancel(self, reply_id: str) -> None:
        """End a waiting or running reply as `cancelled`. Harmless twice, late, or after expiry."""
        await self._end(reply_id, "cancelled")

    async def delete(self, reply_id: str) -> None:
        """Stop a reply if it is still open, and remove everything stored about it."""
        await self._end(reply_id, "delete")

    def finished(
        self, group: str, *, models: Sequence[str] | None = None, redeliver_after: float = 30.0
    ) -> AsyncGenerator[FinishedReply, None]:
        """Every reply that ends, at least once for each `group`, starting with those still kept.

        Asking for the next reply acknowledges the last. One that is not acknowledged within
        `redeliver_after` seconds goes to any of the group's consumers again.
        """
        feed = FinishedFeed(self._servers, group, redeliver_after=redeliver_after, timeout=self._timeout)
        return feed.replies([models] if isinstance(models, str) else models)

    async def models(self) -> list[str]:
        """The models that have a live worker, in one round trip."""
        names = await persistently(lambda: self._servers.run(scripts.DIRECTORY, DIRECTORY, ()), self._timeout)
        return sorted(name.decode() for name in names)

    async def status(self, models: Sequence[str] | None = None) -> list[QueueStatus]:
        """The queues of `models`. Without them it scans Redis's keys for all, so do that sparingly."""
        names = [models] if isinstance(models, str) else models
        return await persistently(lambda: read_status(self._servers, names), self._timeout)

    async def _explain_tools(self, model: str, tools: Sequence[str]) -> UnknownTool:
        [queue] = await self.status([model])
        if unknown := [tool for tool in tools if tool not in queue.tools]:
            return UnknownTool(f"no worker of this model has a tool named {unknown[0]!r}", field="plugins")
        return UnknownTool("no one worker of this model has all of these tools", field="plugins")

    async def _end(self, reply_id: str, verdict: str) -> None:
        await self._change(scripts.END, reply_id, (reply_id, verdict, milliseconds(DEFAULT_RETENTION)))

    async def _change(self, script: scripts.Script, reply_id: str, arguments: Command) -> Any:
        queue = Queue.of_reply(reply_id)
        return await persistently(
            lambda: self._servers.run(script, queue, arguments, replies=[reply_id], durable=True),
            self._timeout,
        )

    async def _state(self, reply_id: str) -> LogState:
        queue = Queue.of_reply(reply_id)
        [state] = await persistently(lambda: check_replies(self._servers, queue, [reply_id]), self._timeout)
        if state.status == "gone":
            raise ReplyNotFound
        return state

    async def _info(self, reply_id: str) -> ReplyInfo:
        queue, state = Queue.of_reply(reply_id), await self._state(reply_id)
        command = ("HMGET", queue.reply_keys(reply_id)[0], "model", "tenant", "submitted")
        [(model, tenant, submitted)] = await persistently(
            lambda: self._servers.execute(queue, command), self._timeout
        )
        if model is None or state.status == "gone":
            raise ReplyNotFound
        return ReplyInfo(
            id=reply_id,
            model=model.decode(),
            tenant=tenant.decode(),
            state=state.status,
            submitted_at=int(submitted) / 1000,
            position=state.position,
        )

    async def _snapshot(self, reply_id: str) -> list[Event]:
        queue = Queue.of_reply(reply_id)
        await self._state(reply_id)
        log = await persistently(lambda: read_log(self._servers, queue, reply_id), self._timeout)
        return shown_events(log, reply_id)

    async def _reader(self, reply_id: str) -> LogReader:
        queue = Queue.of_reply(reply_id)
        if queue not in self._readers:
            await self._state(reply_id)  # ids come from outside, and each queue's reader holds a connection
        if queue in self._readers and self._readers[queue].is_broken:
            await self._readers.pop(queue).close()
        if queue not in self._readers:
            self._readers[queue] = LogReader(self._servers, queue, timeout=self._timeout)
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

    async def result(self) -> GeneratedTextResponse:
        """Wait for the whole reply. Raises `ReplyFailed` if it ended in an error."""
        if self._final is None:
            async for _ in self._events(Cursor()):
                pass
        if isinstance(final := self._final, ErrorResponse):
            raise ReplyFailed(final.error, code=final.code, retryable=final.retryable, field=final.field)
        if final is None:
            raise ReplyNotFound
        return final

    async def position(self) -> int | None:
        """How many jobs are ahead of this one, or `None` once it has left the queue."""
        return (await self._client._state(self.id)).position

    async def info(self) -> ReplyInfo:
        """Whose reply this is, and how it stands. Raises `ReplyNotFound`."""
        return await self._client._info(self.id)

    async def snapshot(self) -> list[Event]:
        """All of its events so far, without waiting for more. Raises `ReplyNotFound`."""
        return await self._client._snapshot(self.id)

    async def _events(self, after: Cursor) -> AsyncGenerator[Event, None]:
        reader = await self._client._reader(self.id)
        async with aclosing(reader.follow(self.id, after)) as events:
            async for event in events:
                if isinstance(event, Final):
                    self._final = event
                yield event
