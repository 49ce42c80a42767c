"""Runs a plugin's code away from the worker's event loop, on threads that cannot hold up its exit."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from worker._util.threads import DAEMONS, in_thread

T = TypeVar("T")

MAX_THREADS = 64
"""The limit for each function. A thread cannot be stopped, so a call that hangs keeps its place."""


class PluginLoop:
    """One plugin's own event loop, so that even an `async def` that blocks stalls nothing else."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DAEMONS)
        self._closing = False
        threading.Thread(target=self._serve, name=f"plugin {name}", daemon=True).start()

    async def run(self, start: Callable[[], Awaitable[T]]) -> T:
        """Await `start()` on this loop. A cancel reaches the work, but does not wait for it to stop."""

        async def attempt() -> tuple[Any, BaseException | None]:
            await asyncio.sleep(0)  # A call that was given up while the loop was blocked must not begin.
            try:
                return await start(), None
            except asyncio.CancelledError:
                raise
            except Exception as error:
                return None, error
            except BaseException as error:  # `sys.exit` in a plugin ends neither this loop nor the worker.
                return None, RuntimeError(repr(error)).with_traceback(error.__traceback__)

        result, error = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(attempt(), self._loop))
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        self._closing = True
        self._loop.stop()

    def _serve(self) -> None:
        # Leaving the runner cancels the tasks that the plugin left behind.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            while not self._closing:
                with suppress(SystemExit, KeyboardInterrupt):
                    runner.get_loop().run_forever()


class ThreadedCall:
    """A plugin's function, sync or async, as something that the worker can await."""

    def __init__(self, function: Callable[..., Any], loop: PluginLoop, *, is_async: bool) -> None:
        self._function = function
        self._is_async = is_async
        self._loop = loop
        self._places = asyncio.Semaphore(MAX_THREADS)

    async def __call__(self, arguments: dict[str, Any]) -> Any:
        if self._is_async:
            return await self._loop.run(lambda: self._function(**arguments))
        await self._places.acquire()
        try:
            running = in_thread(lambda: self._function(**arguments))
        except RuntimeError:  # The system has no thread to give.
            self._places.release()
            raise
        running.add_done_callback(self._free_place)
        await asyncio.wait([running])  # Unlike a plain await, this leaves it running when we are cancelled.
        if (error := running.exception()) is not None and not isinstance(error, Exception):
            raise RuntimeError(repr(error)).with_traceback(error.__traceback__)
        result = running.result()
        # A sync decorator around an async function gives its coroutine.
        return await self._loop.run(lambda: result) if inspect.isawaitable(result) else result

    def _free_place(self, running: asyncio.Future[Any]) -> None:
        self._places.release()
        if not running.cancelled():
            running.exception()  # Nobody may be left to ask, and asyncio would log its message.
