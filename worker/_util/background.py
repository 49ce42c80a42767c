"""Tasks that run for as long as their owner is open."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    """A set of background tasks that remembers its first failure.

    Unlike a `TaskGroup`, it never cancels the owner's caller, nor wraps that caller's errors.
    """

    def __init__(self, on_failure: Callable[[], None] = lambda: None) -> None:
        self.failure: BaseException | None = None
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._note_end)
        return task

    def raise_failure(self) -> None:
        """Raise what the first failed task raised."""
        if self.failure is not None:
            raise self.failure

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for the tasks that run now, and cancel none of them."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.wait()

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None and self.failure is None:
            self.failure = task.exception()
            self._on_failure()
