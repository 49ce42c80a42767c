"""Threads that cannot hold up the process's exit."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _DaemonExecutor(ThreadPoolExecutor):
    """An executor with a daemon thread for each call. A pool's own threads would be joined at exit."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = Future[T]()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except StopIteration:  # An asyncio future cannot carry it.
                future.set_exception(RuntimeError("the function raised StopIteration"))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="daemon call", daemon=True).start()
        return future


DAEMONS = _DaemonExecutor()


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Run a function on a daemon thread of its own."""
    return asyncio.get_running_loop().run_in_executor(DAEMONS, contextvars.copy_context().run, function)
