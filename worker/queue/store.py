"""Every read and write of the queue in Redis, with typed arguments and results.

No other module names a key or builds a script's arguments. Each call is safe to send twice, and raises
`QueueUnavailable` once its `Servers` stop trying.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

from pydantic import BaseModel, Field, TypeAdapter
from pydantic_core import to_json

from worker.protocol import Name, WorkRequest
from worker.queue import layout, routing
from worker.queue.connection.node import COMMAND_TIMEOUT, Command
from worker.queue.connection.servers import Servers
from worker.queue.layout import ATTEMPT_ID_LENGTH, DIRECTORY, MODELS_KEY, JobState, Queue, digest
from worker.queue.log import Entry
from worker.queue.status import QueueStatus, WorkerStatus

MAX_PRIORITY = 100
MAX_REPLIES_PER_CALL = 256
_WORKER_STATUS = TypeAdapter(WorkerStatus)

Callback = Callable[[], None]
Verdict = Literal["cancelled", "expired", "poison", "lost"]
LeaseState = Literal["open", "finishing", "releasing", "closed"]


class Placement(BaseModel):
    """The arguments of a submit that say where its job goes, and that its worker never sees."""

    model: Name
    priority: int = Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    deadline: Annotated[float, Field(gt=0, le=365 * 86400)] | None
    idempotency_key: Name | None
    max_open: Annotated[int, Field(ge=0)] | None


class ReplyStatus(NamedTuple):
    """How a reply stands, and whose it is."""

    state: JobState
    ahead: int | None
    """How many jobs are ahead of it, while it waits."""
    length: int
    last_attempt: str
    model: str
    tenant: str
    submitted_ms: str


class StoredReply(NamedTuple):
    """A reply's log and record. All of it is empty once the reply has expired or was deleted."""

    log: list[Entry]
    request: bytes | None
    model: str
    birth: str
    """When it was submitted, if that was under an idempotency key."""
    finished: str


class Claim(NamedTuple):
    """A job that was moved into a worker's hands."""

    reply_id: str
    attempt: str
    needs: str = routing.NOTHING
    deaths: int = 0
    strikes: int = 0
    waited_ms: int = 0
    """In the queue, since the submit or the last handover."""
    time_left_ms: int | None = None


class Append(NamedTuple):
    """The entries that follow the first `before` of a log, as author, kind and payload in turn."""

    reply_id: str
    attempt: str
    afterwards: LeaseState
    needs: str
    """All that the job requires from now on, or empty if that stays as it is."""
    before: int
    fields: list[str | bytes]


class QueueStore:
    """One model's queue. `retention` applies to replies that end through this store, in seconds."""

    def __init__(self, servers: Servers, queue: Queue, retention: float = layout.DEFAULT_RETENTION) -> None:
        self.queue = queue
        self._servers = servers
        self._common: dict[str, object] = {"retention": _milliseconds(retention)}
        """The arguments that every script gets."""

    async def submit(self, request: WorkRequest, place: Placement, needs: str, max_waiting: int) -> list[str]:
        """Queue a job. Returns the outcome, as submit.lua names it, and what goes with that."""
        # A repeat has a trace of its own, and is still the same request.
        content = request.model_dump_json(exclude_defaults=True, exclude={"trace"})
        arguments = {
            "id": request.id,
            "model": place.model,
            "digest": digest(content),
            "identity": place.idempotency_key and digest(json.dumps(json.loads(content), sort_keys=True)),
            "tenant_name": request.tenant,
            "tenant": digest(request.tenant),
            "needs": needs,
            "priority": MAX_PRIORITY + 1 - place.priority,
            "lifetime": place.deadline and _milliseconds(place.deadline),
            "max_waiting": max_waiting,
            "max_open": place.max_open,
        }
        payload = request.model_dump_json(exclude_defaults=True)
        return list(await self._run("submit", arguments, [request.id], [payload], durable=True))

    async def end(self, reply_id: str, verdict: Verdict | Literal["delete"], *, durable: bool) -> None:
        """End a reply without its worker, unless it has ended. `delete` removes it in any state."""
        await self._run("end", {"id": reply_id, "verdict": verdict}, [reply_id], durable=durable)

    async def check(self, reply_ids: Sequence[str]) -> list[ReplyStatus | None]:
        """How replies stand, or `None` for those that are gone. Ends those that are overdue or lost."""
        rows = await self._run("check", {"ids": reply_ids}, reply_ids)
        return [ReplyStatus(*row) if row else None for row in rows]

    async def end_overdue(self) -> bool:
        """End jobs past their deadline that nobody is looking at. False if there were none."""
        # Our clock only picks the candidates. The check goes by Redis's.
        command = ("ZRANGEBYSCORE", self.queue.prefix + "deadlines", "-inf", _milliseconds(time.time()))
        [overdue] = await self._servers.execute(self.queue, (*command, "LIMIT", 0, MAX_REPLIES_PER_CALL))
        return bool(overdue and await self.check(_decoded(overdue)))

    async def read(self, reply_id: str, *, whole_log: bool = True) -> StoredReply:
        """A reply's record, with its whole log or only the last entry."""
        reply, key = self.queue.reply_keys(reply_id)
        entries = ("XRANGE", key, "-", "+") if whole_log else ("XREVRANGE", key, "+", "-", "COUNT", 1)
        record = ("HMGET", reply, *StoredReply._fields[1:])
        items, (request, *texts) = await self._servers.execute(self.queue, entries, record)
        log = [Entry.from_stream(item) for item in items]
        return StoredReply(log, request, *((text or b"").decode() for text in texts))

    async def read_after(self, places: Mapping[str, int], count: int) -> dict[str, list[Entry]]:
        """For each reply, up to `count` entries after the one with the given number, if it has any."""
        ids = {self.queue.log_key(reply_id).encode(): reply_id for reply_id in places}
        command: Command = ("XREAD", "COUNT", count, "STREAMS", *ids, *places.values())
        [streams] = await self._servers.execute(self.queue, command)
        return {ids[key]: [Entry.from_stream(item) for item in items] for key, items in streams or ()}

    async def take_finished(self, group: str, redeliver_after: float) -> list[str]:
        """A group's next finished reply, as a receipt to acknowledge and the reply's id. Or nothing."""
        arguments = {"group": group, "redeliver_after": _milliseconds(redeliver_after)}
        return list(await self._run("take_finished", arguments))

    async def acknowledge(self, group: str, receipt: str) -> None:
        await self._servers.execute(self.queue, ("XACK", self.queue.prefix + "finished", group, receipt))

    async def status(self, model: str | None = None) -> QueueStatus:
        stored_model, tokens, waiting, running, poisoned, roster = await self._run("status", {})
        model = model or stored_model
        if not model and poisoned:
            model = (await self.read(poisoned[-1], whole_log=False)).model
        workers = [
            _WORKER_STATUS.validate_python(json.loads(about) | {"id": id, "activity": doing, "running": held})
            for id, doing, held, about in sorted(roster)
        ]
        return QueueStatus(
            model=model or self.queue.tag,
            jobs_key=self.queue.prefix + "jobs",
            waiting=waiting,
            running=running,
            tokens=int(tokens or 0),
            workers=workers,
            poisoned=poisoned,
        )

    async def listen_for_news(self, on_subscribed: Callback, on_news: Callable[[str], None]) -> NoReturn:
        """Call `on_news` with the id of each reply whose log has changed."""

        def hear(message: bytes) -> None:
            for reply_id in message.decode().split():
                on_news(reply_id)

        await self._servers.listen(self.queue, [self.queue.prefix + layout.NEWS_CHANNEL], on_subscribed, hear)

    async def _run(
        self,
        script: str,
        arguments: Mapping[str, object],
        reply_ids: Sequence[str] = (),
        payloads: Command = (),
        *,
        durable: bool = False,
        timeout: float = COMMAND_TIMEOUT,
    ) -> Any:
        """Run a script on the keys of the queue and of these replies. Arguments that are `None` are `nil`."""
        keys = [*self.queue.keys, *(key for each in reply_ids for key in self.queue.reply_keys(each))]
        given = {name: value for name, value in arguments.items() if value is not None}
        values = (to_json(self._common | given), *payloads)
        result = await self._servers.run(script, self.queue, keys, values, durable=durable, timeout=timeout)
        return _decoded(result)


class WorkerStore(QueueStore):
    """One model's queue, with the calls that only a worker makes. `offers` is what that worker meets."""

    def __init__(
        self, servers: Servers, model: str, worker: str, offers: str, lease: float, retention: float
    ) -> None:
        super().__init__(servers, Queue.of_model(model), retention)
        self.lease = lease
        self._model, self._worker = model, worker
        self._common |= {"worker": worker, "model": model, "offers": offers, "lease": _milliseconds(lease)}

    async def claim(self, max_deaths: int) -> Claim | None:
        """Take the next job that this worker can run, if there is one."""
        arguments = {"attempt": layout.new_attempt_id(self._worker), "max_deaths": max_deaths}
        claimed = await self._run("claim", arguments, timeout=self.lease / 2)
        return Claim(*claimed) if claimed else None

    async def append(self, appends: Sequence[Append], *, durable: bool) -> list[int]:
        """Add entries to logs. Returns for each its length now, or `FENCED`, or `CLOSED`."""
        heads = [(*append[:-1], len(append.fields) // 3) for append in appends]
        fields = [field for append in appends for field in append.fields]
        reply_ids = [append.reply_id for append in appends]
        return list(await self._run("append", {"appends": heads}, reply_ids, fields, durable=durable))

    async def heartbeat(
        self, activity: str, about: Mapping[str, object], pardons: Mapping[str, int]
    ) -> tuple[bool, bool, dict[str, str]]:
        """Renew the lease. Returns whether jobs wait, whether a peer is ready, and each held attempt's reply.

        `pardons` has the deaths that jobs had when this worker claimed them, for those that it lost only
        because it could not reach Redis.
        """
        server = (await self._servers.master(self.queue)).info.get("run_id", "")
        arguments = {"server": server, "activity": activity, "about": json.dumps(about), "pardons": pardons}
        jobs_wait, peer_is_ready, held = await self._run("heartbeat", arguments, timeout=self.lease / 2)
        replies = {member[:ATTEMPT_ID_LENGTH]: member[ATTEMPT_ID_LENGTH:] for member in held}
        return bool(jobs_wait), bool(peer_is_ready), replies

    async def list_model(self, lifetime: float) -> None:
        """Keep the model among those that are being served, for so many seconds."""
        arguments = to_json({"model": self._model, "lifetime": _milliseconds(lifetime)})
        await self._servers.run("directory", DIRECTORY, [MODELS_KEY], [arguments])

    async def leave(self, *, failed: bool) -> None:
        """Sign off, and hand over the jobs that are still held. If `failed`, that counts against them."""
        if not await self._run("leave", {"failed": failed}):
            await self._servers.execute(DIRECTORY, ("ZREM", MODELS_KEY, self._model))

    async def listen_for_work(
        self, on_subscribed: Callback, on_notice: Callable[[str, str], None]
    ) -> NoReturn:
        """Call `on_notice` with an attempt and the verdict that ended it, or with neither when jobs wait.

        The subscription is also how other workers know that this process lives.
        """

        def hear(message: bytes) -> None:
            on_notice(message[:ATTEMPT_ID_LENGTH].decode(), message[ATTEMPT_ID_LENGTH:].decode())

        names = (layout.WORK_CHANNEL, layout.WORKER_CHANNEL + self._worker)
        channels = [self.queue.prefix + name for name in names]
        await self._servers.listen(self.queue, channels, on_subscribed, hear)


async def served_models(servers: Servers) -> list[str]:
    return sorted(_decoded(await servers.run("directory", DIRECTORY, [MODELS_KEY], ["{}"])))


async def find_queues(servers: Servers, *having: Literal["state", "poisoned", "finished"]) -> set[Queue]:
    """The queues that have any of these keys. Finding them walks the whole keyspace."""
    return {Queue.of_key(key) for name in having for key in await servers.scan(Queue("*").prefix + name)}


async def listen_for_queues(
    servers: Servers, on_subscribed: Callback, on_queue: Callable[[Queue], None]
) -> NoReturn:
    """Call `on_queue` with each queue that has its first finished reply."""

    def hear(key: bytes) -> None:
        with suppress(ValueError):
            on_queue(Queue.of_key(key.decode()))

    await servers.listen(None, [layout.QUEUES_CHANNEL], on_subscribed, hear)


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


def _decoded(reply: Any) -> Any:
    """A script's result with text in place of bytes."""
    if isinstance(reply, list):
        return [_decoded(item) for item in reply]
    return reply.decode() if isinstance(reply, bytes) else reply
