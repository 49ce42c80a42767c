"""A snapshot of a queue and its workers."""

from dataclasses import dataclass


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


@dataclass(frozen=True, kw_only=True)
class QueueStatus:
    """One model's queue: how many jobs it has, and who works on them."""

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
        """The tools that any of its live workers has."""
        return {tool for worker in self.workers if worker.activity != "missing" for tool in worker.tools}
