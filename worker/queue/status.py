"""A snapshot of a queue and its workers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from worker.queue.layout import Queue
from worker.queue.partitions import Partitioning


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """A worker, as its last heartbeat described it."""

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
    plugins: dict[str, list[str]] = field(default_factory=dict)
    """Its tools, by the name of their plugin. A worker of the first release does not say."""
    backend_is_gone: bool = False
    """Its backend has been down for longer than its `--retry-timeout`."""


@dataclass(frozen=True, kw_only=True)
class PartitionStatus:
    """One of the queues over which a model is spread."""

    jobs_key: str
    waiting: int
    running: int
    is_retired: bool
    """No live worker's `--partitions` gives it new jobs. Those that it has are still served."""
    is_down: bool
    """Its shard does not answer, so its jobs are in no count."""


@dataclass(frozen=True, kw_only=True)
class QueueStatus:
    """One model's queue: how many jobs it has, and who works on them."""

    model: str
    jobs_key: str
    """A hash whose length is waiting plus running, for autoscalers. With partitions, it is the first's."""
    waiting: int
    running: int
    tokens: int
    """A running count, which starts again after the queue has had neither jobs nor workers."""
    workers: list[WorkerStatus]
    poisoned: list[str]
    """Replies that were given up because they kill workers."""
    paused: int = 0
    """Replies that wait for their users. They count neither as waiting nor as running."""
    partitions: list[PartitionStatus] = field(default_factory=list)
    """Empty for a model without partitions. Otherwise the other fields cover all of them."""

    @property
    def tools(self) -> set[str]:
        """The tools that any of its live workers has."""
        return {tool for worker in self.workers if worker.activity != "missing" for tool in worker.tools}

    @property
    def plugins(self) -> dict[str, set[str]]:
        """Those tools, by the name of their plugin."""
        found: dict[str, set[str]] = {}
        for worker in self.workers:
            for name, tools in worker.plugins.items() if worker.activity != "missing" else ():
                found.setdefault(name, set()).update(tools)
        return found


def merged(partitioning: Partitioning, statuses: Mapping[Queue, QueueStatus]) -> QueueStatus:
    """One status for a model, from those of its partitions that answered."""
    parts = list(statuses.values())
    views: dict[str, list[WorkerStatus]] = {}
    for part in parts:
        for worker in part.workers:
            views.setdefault(worker.id, []).append(worker)
    return replace(
        parts[0],
        jobs_key=partitioning.first.prefix + "jobs",
        waiting=sum(part.waiting for part in parts),
        running=sum(part.running for part in parts),
        paused=sum(part.paused for part in parts),
        tokens=sum(part.tokens for part in parts),
        workers=[_merged_worker(views[worker_id]) for worker_id in sorted(views)],
        poisoned=[reply_id for part in parts for reply_id in part.poisoned],
        partitions=[
            PartitionStatus(
                jobs_key=queue.prefix + "jobs",
                waiting=statuses[queue].waiting if queue in statuses else 0,
                running=statuses[queue].running if queue in statuses else 0,
                is_retired=queue not in partitioning.current,
                is_down=queue not in statuses,
            )
            for queue in partitioning.known
        ],
    )


def _merged_worker(views: list[WorkerStatus]) -> WorkerStatus:
    """A worker is ready if any partition finds it so. It drains from one that it has only visited."""
    best = min(views, key=lambda view: (view.activity == "missing", view.activity == "draining"))
    return replace(best, running=sum(it.running for it in views), tokens=sum(it.tokens for it in views))
