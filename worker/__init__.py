"""A chat inference worker whose replies outlive it."""

from worker.client import Client, Reply

__all__ = ["Client", "Reply"]
