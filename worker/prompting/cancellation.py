"""Lets the building of a prompt, which runs in a thread, stop once nobody waits for it."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

T = TypeVar("T")

_CANCELLED: ContextVar[Event | None] = ContextVar("cancelled", default=None)


def run_until(cancelled: Event, work: Callable[[], T]) -> T:
    """Run `work`, which ends in `CancelledError` at its first `checkpoint` after the event is set."""
    _CANCELLED.set(cancelled)
    return work()


def checkpoint() -> None:
    if (cancelled := _CANCELLED.get()) is not None and cancelled.is_set():
        raise CancelledError
