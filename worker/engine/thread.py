"""Runs the engine on a thread of its own, and carries its results to the event loop."""

import asyncio
import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from worker.engine.devices import first_line
from worker.engine.engine import Engine, Generated, StepResult
from worker.engine.loading import loader
from worker.engine.sequence import Sequence
from worker.errors import BackendUnavailable, ChatWorkerError, FatalError
from worker.interface import BackendOptions
from worker.telemetry.logs import log_exception

# Seconds to wait for the thread to end. Past these it is left behind, as a daemon.
_STEP_TIMEOUT = 30.0
_ABANDONED_LOAD_TIMEOUT = 2.0

Results = asyncio.Queue[Generated | ChatWorkerError]
"""Bounded by the context length, so a slow reader need not hold the batch up."""
_Command = tuple[Callable[[Engine, Sequence], None], Sequence]


class EngineThread:
    """Make and call it on the event loop. Commands go in by one queue, and each step's outcomes come
    back in one callback, so neither side touches the other's state."""

    engine: Engine
    """Set once loaded. It belongs to the thread."""

    def __init__(self, options: BackendOptions) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        self._readers: dict[Sequence, Results] = {}
        self._failure: ChatWorkerError | None = None
        self._loaded: asyncio.Future[loader.ModelInfo] = self._loop.create_future()
        self._ended = asyncio.Event()
        # The same thread loads and steps, as torch keeps a pool of workers for each calling thread.
        self._thread = threading.Thread(target=self._main, args=(options,), name="engine", daemon=True)

    async def start(self) -> loader.ModelInfo:
        """Load the model. If this raises or is cancelled, there is no need to call `stop`."""
        self._thread.start()
        try:
            return await self._loaded
        except asyncio.CancelledError:
            self._interrupt()
            await self.stop(_ABANDONED_LOAD_TIMEOUT)
            raise

    async def stop(self, timeout: float = _STEP_TIMEOUT) -> None:
        """End the thread after its current step, and fail the streams that are still open."""
        self._fail(BackendUnavailable("The engine has been stopped."))
        self._commands.put(None)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), timeout)

    def check(self) -> None:
        """Raise what ended the engine, if anything has."""
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args) from self._failure

    @contextlib.contextmanager
    def submit(self, sequence: Sequence) -> Iterator[Results]:
        """Generate for as long as the block lasts. Leaving it frees the slot before the next step."""
        self.check()
        results = self._readers[sequence] = Results()
        self._commands.put((Engine.add, sequence))
        try:
            yield results
        finally:
            del self._readers[sequence]
            self._commands.put((Engine.remove, sequence))

    def _interrupt(self) -> None:
        """A load has no way to be cancelled, so raise in its thread, as Ctrl-C does in the main one.
        transformers then drops its queued reads, which Python would otherwise finish before exiting."""
        if self._thread.ident is not None and self._thread.is_alive():
            thread_id = ctypes.c_ulong(self._thread.ident)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))

    def _announce(self, info: loader.ModelInfo) -> None:
        if not self._loaded.done():
            self._loaded.set_result(info)

    def _deliver(self, outcomes: list[StepResult]) -> None:
        for sequence, result in outcomes:
            if (results := self._readers.get(sequence)) is not None:
                results.put_nowait(result)

    def _fail(self, failure: ChatWorkerError) -> None:
        if self._failure is not None:
            return
        self._failure = failure
        if not self._loaded.done():
            self._loaded.set_exception(failure)
        for results in self._readers.values():
            results.put_nowait(type(failure)(*failure.args))

    # The rest runs on the thread.

    def _main(self, options: BackendOptions) -> None:
        try:
            self.engine, info = loader.load(options)
            self._post(self._announce, info)
            while self._obey():
                if outcomes := self.engine.step():
                    self._post(self._deliver, outcomes)
        except ChatWorkerError as error:
            self._post(self._fail, error)
        except BaseException as error:
            if isinstance(error, Exception):
                log_exception("The engine failed", error)
            self._post(self._fail, FatalError(f"The engine failed: {first_line(error)}"))
        finally:
            self._post(self._ended.set)

    def _obey(self) -> bool:
        """Apply the commands that have come, and sleep while there is no work. False means stop."""
        while self.engine.scheduler.idle or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            action, sequence = command
            action(self.engine, sequence)
        return True

    def _post(self, callback: Callable[..., None], *arguments: Any) -> None:
        # The loop is closed if the process gave up waiting for this thread.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)
