"""A worker's Prometheus metrics. None is touched per token."""

import asyncio
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector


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

_WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAP_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


def counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"chat_worker_{name}", description, labels, registry=REGISTRY)


def gauge(name: str, description: str, *labels: str) -> Gauge:
    return Gauge(f"chat_worker_{name}", description, labels, registry=REGISTRY)


def histogram(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
    return Histogram(f"chat_worker_{name}_seconds", description, buckets=buckets, registry=REGISTRY)


SLOTS = gauge("slots", "Replies that this worker can make at once.")
RUNNING = gauge("running_replies", "Replies that this worker is making.")
BACKEND_UP = gauge("backend_up", "1 while the backend answers.")
CONNECTED = gauge("coordinator_connected", "1 while Redis or the Open-Assistant server answers.")

QUEUE_WAIT = histogram("queue_wait", "From a job's submission to its first claim.", _WAIT_BUCKETS)
FIRST_TOKEN = histogram("time_to_first_token", "From a claim to the backend's first token.", _WAIT_BUCKETS)
BETWEEN_TOKENS = histogram(
    "time_between_tokens", "Each reply's mean, for replies without tool calls.", _GAP_BUCKETS
)

REPLIES = counter("replies", "Replies that ended here without an error.", "finish_reason")
ERRORS = counter("errors", "Replies that ended here in an error.", "code")
PROMPT_TOKENS = counter("prompt_tokens", "Tokens in the prompts of the passes that began here.")
CACHED_TOKENS = counter("cached_tokens", "Prompt tokens that the backend reported as cached.")
GENERATED_TOKENS = counter("generated_tokens", "Tokens made here, counted when their reply leaves.")
FOLLOW_UPS = counter("follow_up_turns", "Later turns, by whether they ran where the last one did.", "place")
TAKEOVERS = counter("takeovers", "Replies continued from another worker's log.")
RETRIES = counter("backend_retries", "Attempts that failed and were made again.", "code")
RESETS = counter("resets", "Times that a reader was told to discard text.")
TOOL_CALLS = counter("tool_calls", "Calls to the worker's tools.", "outcome")


class Sampled(Collector):
    """A metric whose owner keeps the number, as the local engine does. Each scrape calls `read`."""

    def __init__(self, family: type[CounterMetricFamily | GaugeMetricFamily], name: str, about: str) -> None:
        self.read: Callable[[], float] = lambda: 0
        self._family = partial(family, f"chat_worker_{name}", about)
        REGISTRY.register(self)

    def collect(self) -> list[Metric]:
        return [self._family(value=self.read())]


KV_CACHE_USED = Sampled(
    GaugeMetricFamily, "kv_cache_used_ratio", "The share of the local engine's KV cache that replies hold."
)
PREFIX_HITS = Sampled(CounterMetricFamily, "prefix_cache_hit_tokens", "Prompt tokens found in the KV cache.")
PREFIX_QUERIES = Sampled(CounterMetricFamily, "prefix_cache_query_tokens", "Prompt tokens looked for there.")
DRAFTED = Sampled(CounterMetricFamily, "drafted_tokens", "Tokens that the local engine guessed ahead.")
ACCEPTED = Sampled(CounterMetricFamily, "accepted_draft_tokens", "Guessed tokens that saved a step.")
