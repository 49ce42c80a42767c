"""A worker's Prometheus metrics. None is touched per token."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


def process_registry() -> CollectorRegistry:
    """A registry that starts with what shows a leak: memory, files and tasks."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    Gauge("process_asyncio_tasks", "Unfinished asyncio tasks.", registry=registry).set_function(_count_tasks)
    return registry


def _count_tasks() -> int:
    try:
        return len(asyncio.all_tasks())
    except RuntimeError:  # There is no event loop.
        return 0


REGISTRY = process_registry()

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"chat_worker_{name}", description, labels, registry=REGISTRY)


def _gauge(name: str, description: str, *labels: str) -> Gauge:
    return Gauge(f"chat_worker_{name}", description, labels, registry=REGISTRY)


def _histogram(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
    return Histogram(f"chat_worker_{name}_seconds", description, buckets=buckets, registry=REGISTRY)


SLOTS = _gauge("slots", "Replies that this worker can make at once.")
RUNNING = _gauge("running_replies", "Replies that it is making.")
BACKEND_UP = _gauge("backend_up", "1 while its backend answers.")
CONNECTED = _gauge("coordinator_connected", "1 while it reaches Redis or the Open-Assistant server.")

QUEUE_WAIT = _histogram("queue_wait", "From a job's submission to its first claim.", _WAITS)
FIRST_TOKEN = _histogram("time_to_first_token", "From a claim to the backend's first token.", _WAITS)
BETWEEN_TOKENS = _histogram(
    "time_between_tokens", "Each reply's mean, for replies without tool calls.", _GAPS
)

REPLIES = _counter("replies", "Replies that ended here without an error.", "finish_reason")
ERRORS = _counter("errors", "Replies that ended here in an error.", "code")
PROMPT_TOKENS = _counter("prompt_tokens", "Tokens in the prompts of the passes that began here.")
GENERATED_TOKENS = _counter("generated_tokens", "Tokens made here, counted when their reply leaves.")
TAKEOVERS = _counter("takeovers", "Replies continued from another worker's log.")
RETRIES = _counter("backend_retries", "Attempts that failed and were made again.", "code")
RESETS = _counter("resets", "Times that a reader was told to discard text.")
TOOL_CALLS = _counter("tool_calls", "Calls to the worker's tools.", "outcome")

KV_CACHE_USED = _gauge("kv_cache_used_ratio", "The share of the local engine's KV cache that replies hold.")
PREFIX_HITS = _counter("prefix_cache_hit_tokens", "Prompt tokens that the local engine found in its cache.")
PREFIX_QUERIES = _counter("prefix_cache_query_tokens", "Prompt tokens that it looked for there.")

# These describe the fleet, so every worker and gateway reports the same. Aggregate them with max.
QUEUE_WAITING = _gauge("queue_waiting_jobs", "Jobs that wait for a worker.", "model")
QUEUE_RUNNING = _gauge("queue_running_jobs", "Jobs that a worker holds.", "model")
QUEUE_WORKERS = _gauge("queue_ready_workers", "Workers that take jobs.", "model")
QUEUE_POISONED = _gauge(
    "queue_poisoned_jobs", "Jobs given up for killing workers, while they are kept.", "model"
)


class QueueFigures(Protocol):
    @property
    def model(self) -> str: ...
    @property
    def waiting(self) -> int: ...
    @property
    def running(self) -> int: ...
    @property
    def workers(self) -> Sequence[Any]: ...
    @property
    def poisoned(self) -> Sequence[str]: ...


def show_queues(queues: Iterable[QueueFigures]) -> None:
    """Replace the fleet's gauges with what `Client.status` gave."""
    for gauge in (QUEUE_WAITING, QUEUE_RUNNING, QUEUE_WORKERS, QUEUE_POISONED):
        gauge.clear()
    for queue in queues:
        QUEUE_WAITING.labels(queue.model).set(queue.waiting)
        QUEUE_RUNNING.labels(queue.model).set(queue.running)
        QUEUE_WORKERS.labels(queue.model).set(sum(worker.activity == "ready" for worker in queue.workers))
        QUEUE_POISONED.labels(queue.model).set(len(queue.poisoned))


class EngineMetrics:
    """Copies the local engine's running totals at each scrape."""

    def __init__(self) -> None:
        self._seen = {"prefix_cache_hit_tokens": 0.0, "prefix_cache_query_tokens": 0.0}

    def update(self, statistics: Mapping[str, float]) -> None:
        KV_CACHE_USED.set(statistics.get("kv_cache_used_ratio", 0))
        for counter, (name, seen) in zip((PREFIX_HITS, PREFIX_QUERIES), self._seen.items(), strict=True):
            self._seen[name] = statistics.get(name, seen)
            counter.inc(self._seen[name] - seen)
