"""A gateway's Prometheus metrics: its own requests, and the fleet's gauges."""

from prometheus_client import Counter, Gauge, Histogram

from worker.queue.metrics import QUEUE_GAUGES
from worker.telemetry import metrics

REGISTRY = metrics.process_registry()
for _gauge in QUEUE_GAUGES:
    REGISTRY.register(_gauge)

REQUESTS = Counter(
    "chat_worker_gateway_requests",
    "Requests that ended. Status 499 is a caller that left.",
    ("route", "method", "status"),
    registry=REGISTRY,
)
DURATION = Histogram(
    "chat_worker_gateway_request_seconds",
    "From a request's start to its last byte.",
    ("route",),
    buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 5, 10, 30, 60, 300),
    registry=REGISTRY,
)
ERRORS = Counter(
    "chat_worker_gateway_errors", "Errors sent to callers, inside a stream too.", ("code",), registry=REGISTRY
)
FALLBACKS = Counter(
    "chat_worker_gateway_fallbacks",
    "Requests that another model took over.",
    ("model", "to"),
    registry=REGISTRY,
)
OPEN_STREAMS = Gauge("chat_worker_gateway_open_streams", "Event streams that are open.", registry=REGISTRY)
