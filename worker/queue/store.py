"""Every read and write of the queue in Redis, with typed arguments and results.

Only this module, the other stores and ledger.py name keys or build a script's arguments. Each call is
safe to send twice, and raises `QueueUnavailable` once its `Servers` stop trying.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NoReturn

from pydantic import TypeAdapter
from pydantic_core import to_json

from worker.protocol.requirements import APPROVALS
from worker.queue import layout, routing
from worker.queue.connection.node import COMMAND_TIMEOUT, Command, transfer_time
from worker.queue.connection.servers import ScriptCall, Servers
from worker.queue.layout import STEM_LENGTH, Queue, digest
from worker.queue.log import Entry
from worker.queue.records import ReplyStatus, StoredEnding, StoredRequest, Verdict
from worker.queue.status import QueueStatus, WorkerStatus
from worker.queue.submission import MAX_PRIORITY, Submission

MAX_REPLIES_PER_CALL = 256
MAX_BULK_READS = 4
"""How many reads of requests and old logs one store has under way. The other connections stay free.

In a drain, each round trip can claim a job that takes two reads. With no room beyond that, a backlog grows.
"""
_MAX_REQUESTS_PER_READ = 32
_MAX_SUBMIT_SECONDS = 86400
_WORKER_STATUS = TypeAdapter(WorkerStatus)

Callback = Callable[[], None]


class QueueStore:
    """One model's queue. `retention` applies to replies that end through this store, in seconds."""

    def __init__(self, servers: Servers, queue: Queue, retention: float = layout.DEFAULT_RETENTION) -> None:
        self.queue = queue
        self._servers = servers
        self._common: dict[str, object] = {"retention": milliseconds(retention)}
        """The arguments that every script gets."""
        self._bulk_reads = asyncio.Semaphore(MAX_BULK_READS)

    async def submit(self, submission: Submission, max_waiting: int) -> list[Any]:
        """Queue a submission's jobs. Returns the outcome, as submit.lua names it, and what goes with that."""
        place, tenant = submission.place, submission.request.tenant
        node = await self._servers.reach(self.queue)
        if place.before_queueing is not None:
            submission.payer = await place.before_queueing(submission)
        payloads = (submission.payload, submission.owner, submission.shared_owner, place.attachment)
        # A Redis that stalls would otherwise run the script after its caller was told that it failed.
        timeout = (self._servers.timeout or 0) + transfer_time(payloads)
        submission.not_after = node.clock_ms() + milliseconds(min(timeout, _MAX_SUBMIT_SECONDS))
        memory, memory_used = node.memory()
        arguments = {
            "ids": submission.ids,
            "model": place.model,
            "digest": submission.digest,
            "identity": submission.identity,
            "nonce": submission.nonce,
            "not_after": submission.not_after,
            "tenant_name": tenant,
            "tenant": digest(tenant),
            "needs": routing.encode(submission.required),
            "guarded_needs": routing.encode({*submission.required, APPROVALS}),
            "priority": MAX_PRIORITY + 1 - place.priority,
            "lifetime": place.deadline and milliseconds(place.deadline),
            "max_wait": place.max_wait and milliseconds(place.max_wait),
            "fail_fast": place.fail_fast,
            "bound": place.bound,
            "payer": submission.payer,
            "pause_for": " ".join(place.pause_for) if submission.request.parameters.plugins else None,
            "keep_for": place.keep_for and milliseconds(place.keep_for),
            "unlisted": submission.request.parameters.count_only,
            "max_waiting": max_waiting,
            "max_open": submission.max_open,
            "is_routed": submission.is_routed or None,
            "memory": memory or None,
            "memory_used": memory_used,
            "secrets": submission.secrets,  # Last, since Redis's slow log keeps the start of an argument.
        }
        if conversation := submission.conversation:
            arguments |= {"conversation": conversation.key, "earlier_turns": conversation.earlier}
        return list(await self._run("submit", arguments, submission.ids, payloads, durable=True))

    async def withdraw(self, reply_ids: Sequence[str], nonce: str, not_after: int) -> None:
        """Take back a submit that may have arrived, or may still arrive."""
        arguments = {"ids": reply_ids, "nonce": nonce, "not_after": not_after}
        await self._run("withdraw", arguments, reply_ids, durable=True)

    async def count_open(self, tenant: str) -> int:
        commands = [
            ("HGET", self.queue.prefix + key, digest(tenant)) for key in ("tenants", "paused_tenants")
        ]
        return sum(int(count or 0) for count in await self._servers.execute(self.queue, *commands))

    async def guard(self, tools: Iterable[str]) -> None:
        """For one retention, keep new jobs with these tools from workers that cannot ask for approval."""
        await self._run("guard", {"tools": routing.encode(f"tool:{name}" for name in tools)})

    async def end(
        self, reply_id: str, verdict: Verdict | Literal["delete"], *, if_length: int | None = None
    ) -> None:
        """End a reply without its worker, unless it has ended. `delete` removes it in any state.

        With `if_length`, that happens only if its log still has so many entries.
        """
        arguments = {"id": reply_id, "verdict": verdict, "if_length": if_length}
        await self._run("end", arguments, [reply_id], durable=True)

    async def check(self, reply_ids: Sequence[str]) -> list[ReplyStatus | None]:
        """How replies stand, or `None` for those that are gone. Ends those that are overdue or lost."""
        rows = await self._run("check", {"ids": reply_ids}, reply_ids)
        return [ReplyStatus(*row) if row else None for row in rows]

    async def end_overdue(self) -> bool:
        """Check on the jobs whose deadline, wait or pause has run out. False if there were none."""
        # Our clock only picks the candidates. The check goes by Redis's.
        limits = ("-inf", milliseconds(time.time()), "LIMIT", 0, MAX_REPLIES_PER_CALL)
        keys = ("deadlines", "start_by", "wakeups")
        commands = [("ZRANGEBYSCORE", self.queue.prefix + key, *limits) for key in keys]
        overdue = [each for found in await self._servers.execute(self.queue, *commands) for each in found]
        return bool(overdue and await self.check(decoded(overdue)))

    async def read_requests(self, reply_ids: Sequence[str]) -> list[StoredRequest]:
        """Each reply's request. Copies of one request get the same bytes, which are read once."""
        commands: list[Command] = []
        for reply, log in map(self.queue.reply_keys, reply_ids):
            fields = ("request", "copy", "birth", "secrets", "pause_for", "decisions")
            commands += [("HMGET", reply, *fields), ("XLEN", log)]
        results = await self._read_in_bulk(commands)
        rows = list(zip(reply_ids, results[::2], results[1::2], strict=True))
        stems = list({reply_id[:STEM_LENGTH] for reply_id, (_, copy, *_), _ in rows if copy})
        inputs = await self._read_in_bulk([("HGET", self.queue.prefix + "inputs", stem) for stem in stems])
        shared = dict(zip(stems, inputs, strict=True))
        return [
            StoredRequest(
                request=shared[reply_id[:STEM_LENGTH]] if copy else request,
                copy=int(copy) if copy else None,
                birth=decoded(birth or b""),
                length=length,
                secrets=secrets,
                pause_for=decoded(pause_for or b"").split(),
                decisions=decisions,
            )
            for reply_id, (request, copy, birth, secrets, pause_for, decisions), length in rows
        ]

    async def read_endings(self, reply_ids: Sequence[str]) -> dict[str, StoredEnding]:
        """Those of these replies that have ended, and are still kept."""
        commands: list[Command] = []
        for reply, log in map(self.queue.reply_keys, reply_ids):
            commands += [
                ("HMGET", reply, "finished", "model"),
                ("XREVRANGE", log, "+", "-", "COUNT", 1),
            ]
        results = await self._read_in_bulk(commands)
        return {
            reply_id: StoredEnding(Entry.from_stream(items[0]), model.decode())
            for reply_id, (finished, model), items in zip(reply_ids, results[::2], results[1::2], strict=True)
            if finished and items
        }

    async def read_owners(self, reply_ids: Sequence[str]) -> dict[str, bytes]:
        """For each reply, JSON with at least its request's tenant, user and metadata. Empty if it is gone."""
        commands: list[Command] = []
        for reply_id in reply_ids:
            reply, _ = self.queue.reply_keys(reply_id)
            commands += [("HGET", reply, "owner"), ("HEXISTS", self.queue.owner_key(reply_id), reply_id)]
        results = await self._read_in_bulk(commands)
        owners: dict[str, bytes] = {}
        places: dict[tuple[str, str], list[str]] = {}
        for reply_id, owner, is_shared in zip(reply_ids, results[::2], results[1::2], strict=True):
            if owner:
                owners[reply_id] = owner
            elif is_shared:
                places.setdefault((self.queue.owner_key(reply_id), "owner"), []).append(reply_id)
            else:
                places[self.queue.reply_keys(reply_id)[0], "request"] = [reply_id]
        # Whole requests and shared metadata can be large.
        fields = list(places)
        for start in range(0, len(fields), _MAX_REQUESTS_PER_READ):
            batch = fields[start : start + _MAX_REQUESTS_PER_READ]
            values = await self._read_in_bulk([("HGET", *place) for place in batch])
            for place, value in zip(batch, values, strict=True):
                owners |= dict.fromkeys(places[place], value or b"")
        return owners

    async def read_ranges(self, ranges: Sequence[tuple[str, range]]) -> list[list[Entry]]:
        """For each reply and range of numbers, the entries that its log has there."""
        commands = [("XRANGE", self.queue.log_key(each), numbers[0], numbers[-1]) for each, numbers in ranges]
        return [[Entry.from_stream(item) for item in items] for items in await self._read_in_bulk(commands)]

    async def read_after(self, places: Mapping[str, int], count: int) -> dict[str, list[Entry]]:
        """For each reply, up to `count` entries after the one with the given number, if it has any."""
        ids = {self.queue.log_key(reply_id).encode(): reply_id for reply_id in places}
        command: Command = ("XREAD", "COUNT", count, "STREAMS", *ids, *places.values())
        [streams] = await self._servers.execute(self.queue, command)
        return {ids[key]: [Entry.from_stream(item) for item in items] for key, items in streams or ()}

    async def take_finished(self, group: str, count: int, redeliver_after: float) -> dict[str, str]:
        """Up to `count` of a group's finished replies. Returns the id of each, by a receipt for it."""
        arguments = {"group": group, "count": count, "redeliver_after": milliseconds(redeliver_after)}
        return dict(await self._run("take_finished", arguments))

    async def read_finished(self, after: str, count: int) -> dict[str, str]:
        """Up to `count` finished replies past an entry of their stream. Returns their ids, by entry."""
        command = ("XRANGE", self.queue.prefix + "finished", f"({after}", "+", "COUNT", count)
        [entries] = await self._servers.execute(self.queue, command)
        return {entry: reply_id for entry, (_, reply_id, *_) in decoded(entries)}

    async def read_tenants(self, reply_ids: Sequence[str]) -> list[str | None]:
        """Each reply's tenant, or `None` if the reply is gone."""
        commands = [("HGET", self.queue.reply_keys(reply_id)[0], "tenant") for reply_id in reply_ids]
        return list(decoded(await self._read_in_bulk(commands)))

    async def acknowledge(self, group: str, receipts: Sequence[str]) -> None:
        await self._servers.execute(self.queue, ("XACK", self.queue.prefix + "finished", group, *receipts))

    async def give_back(self, group: str, receipts: Sequence[str]) -> None:
        """Make finished replies that were taken due for the group again at once."""
        await self._run("give_back", {"group": group, "receipts": receipts})

    async def status(self, model: str | None = None) -> QueueStatus:
        stored_model, tokens, waiting, running, poisoned, roster, paused = await self._run("status", {})
        model = model or stored_model
        if not model and poisoned:
            model = next((ending.model for ending in (await self.read_endings(poisoned[-1:])).values()), None)
        workers = [
            _worker_status(json.loads(about) | {"id": id, "activity": doing, "running": held})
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
            paused=paused,
        )

    async def listen_for_news(self, on_subscribed: Callback, on_news: Callable[[str], None]) -> NoReturn:
        """Call `on_news` with the id of each reply whose log has changed."""

        def hear(message: bytes) -> None:
            for reply_id in message.decode().split():
                on_news(reply_id)

        await self._servers.listen(self.queue, [self.queue.prefix + layout.NEWS_CHANNEL], on_subscribed, hear)

    async def _read_in_bulk(self, commands: Sequence[Command]) -> list[Any]:
        if not commands:
            return []
        async with self._bulk_reads:
            return await self._servers.execute(self.queue, *commands)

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
        """Run a script, with the arguments that `_call` describes."""
        call = self._call(arguments, reply_ids, payloads)
        return decoded(await self._servers.run(script, self.queue, *call, durable=durable, timeout=timeout))

    def _call(
        self, arguments: Mapping[str, object], reply_ids: Sequence[str], payloads: Command
    ) -> ScriptCall:
        """A call on the keys of the queue and of these replies. Arguments that are `None` are `nil`."""
        keys = [*self.queue.keys, *(key for each in reply_ids for key in self.queue.reply_keys(each))]
        given = {name: value for name, value in arguments.items() if value is not None}
        return ScriptCall(keys, (to_json(self._common | given), *payloads))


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


def _worker_status(fields: dict[str, Any]) -> WorkerStatus:
    """In one of several partitions, a worker's `slots` are only those that the others leave."""
    return _WORKER_STATUS.validate_python(fields | {"slots": fields.get("concurrency", fields["slots"])})


def milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


def decoded(reply: Any) -> Any:
    """A script's result with text in place of bytes."""
    if isinstance(reply, list):
        return [decoded(item) for item in reply]
    return reply.decode() if isinstance(reply, bytes) else reply
