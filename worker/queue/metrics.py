"""Prometheus gauges for the queues. Every worker and gateway reports the same, so aggregate with `max`."""

from collections.abc import Iterable

from worker.queue.status import QueueStatus
from worker.telemetry.metrics import gauge

WAITING = gauge("queue_waiting_jobs", "Jobs that wait for a worker.", "model")
RUNNING = gauge("queue_running_jobs", "Jobs that a worker holds.", "model")
WORKERS = gauge("queue_ready_workers", "Workers that take jobs.", "model")
POISONED = gauge("queue_poisoned_jobs", "Jobs given up for killing workers, while they are kept.", "model")
PAUSED = gauge("queue_paused_jobs", "Replies that wait for their users.", "model")
DOWN = gauge("queue_partitions_down", "Partitions whose shard does not answer.", "model")
QUEUE_GAUGES = (WAITING, RUNNING, PAUSED, WORKERS, POISONED, DOWN)


def show_queues(queues: Iterable[QueueStatus]) -> None:
    """Replace the gauges' values with what `Client.status` gave."""
    for metric in QUEUE_GAUGES:
        metric.clear()
    for queue in queues:
        WAITING.labels(queue.model).set(queue.waiting)
        RUNNING.labels(queue.model).set(queue.running)
        WORKERS.labels(queue.model).set(sum(worker.activity == "ready" for worker in queue.workers))
        POISONED.labels(queue.model).set(len(queue.poisoned))
        PAUSED.labels(queue.model).set(queue.paused)
        DOWN.labels(queue.model).set(sum(partition.is_down for partition in queue.partitions))
