"""A snapshot of a queue and its workers."""

from dataclasses import dataclass, field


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
    paused: int = 0
    """Replies that wait for their users. They count neither as waiting nor as running."""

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
