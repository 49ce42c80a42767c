"""A look at every queue and its workers."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from worker.queue.connection.servers import Servers
from worker.queue.layout import Queue, any_queue_key


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    activity: str
    """`ready`, `paused` (its backend is down), `draining` or `missing`."""
    running: int
    slots: int
    tools: list[str]
    tokens: int
    """Generated since it started."""


@dataclass(frozen=True, kw_only=True)
class QueueStatus:
    model: str
    jobs_key: str
    """A hash whose length is waiting plus running, for autoscalers."""
    waiting: int
    running: int
    tokens: int
    """A running count, which starts again after the queue has had neither jobs nor workers."""
    workers: list[WorkerStatus]
    poisoned: list[str]
    """Replies that were given up because they kill workers."""

    @property
    def tools(self) -> set[str]:
        """Those that any of its live workers has."""
        return {tool for worker in self.workers if worker.activity != "missing" for tool in worker.tools}


async def read_status(servers: Servers, models: Iterable[str] | None) -> list[QueueStatus]:
    if models is None:
        keys = await servers.scan(any_queue_key("state")) | await servers.scan(any_queue_key("poisoned"))
        statuses = [await _read_queue(servers, queue) for queue in set(map(Queue.of_key, keys))]
    else:
        statuses = [await _read_queue(servers, Queue.of_model(model), model) for model in set(models)]
    return sorted(statuses, key=lambda status: status.model)


async def _read_queue(servers: Servers, queue: Queue, name: str | None = None) -> QueueStatus:
    key = queue.prefix
    [(seconds, microseconds)] = await servers.execute(queue, ("TIME",))
    now = int(seconds) * 1000 + int(microseconds) // 1000
    (model, tokens), jobs, held, roster, leased, missing, poisoned = await servers.execute(
        queue,
        ("HMGET", key + "state", "model", "tokens"),
        ("HLEN", key + "jobs"),
        ("ZCARD", key + "held"),
        ("HGETALL", key + "roster"),
        ("ZRANGEBYSCORE", key + "workers", now, "+inf"),
        ("HKEYS", key + "missing"),
        ("ZRANGEBYSCORE", key + "poisoned", now, "+inf"),
    )
    if model is None and poisoned:
        [model] = await servers.execute(queue, ("HGET", queue.reply_keys(poisoned[-1].decode())[0], "model"))

    records = sorted(zip(roster[::2], roster[1::2], strict=True))
    counts = [("ZLEXCOUNT", key + "held", b"[" + worker, b"(" + worker + b"~") for worker, _ in records]
    present = set(leased) - set(missing)
    workers = []
    for (worker, record), running in zip(
        records, await servers.execute(queue, *counts) if counts else [], strict=True
    ):
        _, activity, _, description = record.decode().split(" ", 3)
        about = json.loads(description)
        workers.append(
            WorkerStatus(
                id=worker.decode(),
                host=about["host"],
                pid=about["pid"],
                activity=activity if worker in present else "missing",
                running=running,
                slots=about["slots"],
                tools=about["tools"],
                tokens=about["tokens"],
            )
        )
    return QueueStatus(
        model=name or (model.decode() if model else queue.tag),
        jobs_key=key + "jobs",
        waiting=max(jobs - held, 0),
        running=held,
        tokens=int(tokens or 0),
        workers=workers,
        poisoned=[reply_id.decode() for reply_id in poisoned],
    )
