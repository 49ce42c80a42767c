"""What every command's process sets up: the event loop, signals and telemetry."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from worker.launch.tracing import export_traces
from worker.settings import Settings
from worker.telemetry.logs import configure_logs

T = TypeVar("T")


def run_async(main: Coroutine[Any, Any, T], settings: Settings) -> T:
    """Run a command's coroutine, with logs and traces set up as `settings` say."""
    configure_logs(settings.log_level, as_json=settings.log_format == "json")
    _allow_many_sockets()
    try:
        from uvloop import new_event_loop
    except ImportError:
        from asyncio import new_event_loop  # type: ignore[assignment]
    runner = asyncio.Runner(loop_factory=new_event_loop)
    # Closing `main` spares a warning about a coroutine that never ran, if tracing cannot start.
    with closing(main), export_traces(settings.otlp_endpoint), runner:
        return runner.run(main)


@contextmanager
def on_signals(handler: Callable[[], object], *numbers: signal.Signals) -> Iterator[None]:
    """Call `handler` on the event loop at each of these signals, or at SIGINT and SIGTERM."""
    loop = asyncio.get_running_loop()
    before = {
        number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(handler))
        for number in numbers or (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


async def until_signal(work: Coroutine[Any, Any, None]) -> None:
    """Run `work` until SIGINT or SIGTERM cancels it. A second signal cuts its clean-up short."""
    task = asyncio.create_task(work)
    with on_signals(task.cancel), suppress(asyncio.CancelledError):
        await task


def _allow_many_sockets() -> None:
    """Raise the limit on open files, since each stream is a socket and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
