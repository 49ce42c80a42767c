"""Runs the engine on a thread of its own, and carries its results to the event loop."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from worker.engine.devices import first_line
from worker.engine.engine import Engine, Generated, StepResult
from worker.engine.loading import loader
from worker.engine.sequence import Sequence
from worker.errors import BackendUnavailable, ChatWorkerError, FatalError
from worker.interface import BackendOptions
from worker.telemetry.logs import log_exception

# Seconds to wait for the thread to end its step. After that it is left behind, as a daemon.
_STOP_TIMEOUT = 30.0

Results = asyncio.Queue[Generated | ChatWorkerError]
"""One sequence's results. The context length bounds the queue, so a slow reader need not delay the batch."""


class EngineThread:
    """The engine's thread, as the event loop sees it. Make it and call it on the loop.

    Commands go in by one queue, and each step's results come back in one callback, so neither side touches
    the other's state.
    """

    engine: Engine
    """Set once the model is loaded. Only the thread may change it."""

    def __init__(self, options: BackendOptions) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._readers: dict[Sequence, Results] = {}
        self._held: list[StepResult] = []
        """On a GPU, a step's results wait until the next step is launched. The event loop then handles them
        while the GPU works, and does not keep the interpreter's lock from the thread that feeds it."""
        self._failure: ChatWorkerError | None = None
        self._loaded: asyncio.Future[loader.ModelInfo] = self._loop.create_future()
        # The same thread loads and steps, as torch keeps a pool of workers for each calling thread.
        # launch/entry.py knows the thread by its name.
        self._thread = threading.Thread(target=self._main, args=(options,), name="engine", daemon=True)

    async def start(self) -> loader.ModelInfo:
        """Load the model. If this raises or is cancelled, there is no need to call `stop`.

        Nothing can interrupt a load, so after a cancel the thread ends only when the load does.
        """
        self._thread.start()
        try:
            return await self._loaded
        except asyncio.CancelledError:
            self._commands.put(None)
            raise

    async def stop(self) -> None:
        """End the thread after its current step, and fail the streams that are still open."""
        self._fail(BackendUnavailable("The engine has been stopped."))
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join, _STOP_TIMEOUT)

    def check(self) -> None:
        """Raise what ended the engine, if anything has."""
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args) from self._failure

    @contextlib.contextmanager
    def submit(self, sequence: Sequence) -> Iterator[Results]:
        """Generate for as long as the block lasts. Leaving it frees the slot before the next step."""
        self.check()
        results = self._readers[sequence] = Results()
        self._commands.put(partial(self.engine.scheduler.add, sequence))
        try:
            yield results
        finally:
            del self._readers[sequence]
            self._commands.put(partial(self.engine.remove, sequence))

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
            overlaps = any(device.type == "cuda" for device in self.engine.runner.devices)
            while self._run_commands():
                outcomes = self.engine.step(launched=self._flush)
                self._flush()
                self._held = outcomes
                if not overlaps:
                    self._flush()
        except ChatWorkerError as error:
            self._post(self._fail, error)
        except BaseException as error:
            log_exception("The engine failed", error)
            self._post(self._fail, FatalError(f"The engine failed: {first_line(error)}"))

    def _run_commands(self) -> bool:
        """Apply the commands that have come, and sleep while there is no work. False means stop."""
        while self.engine.scheduler.idle or not self._commands.empty():
            self._flush()
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _flush(self) -> None:
        if self._held:
            self._post(self._deliver, self._held)
            self._held = []

    def _post(self, callback: Callable[..., None], *arguments: Any) -> None:
        # The loop is closed if the process gave up waiting for this thread.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)
