"""`Client` for programs without an event loop. Each method is derived from the one that it waits for."""

import asyncio
import inspect
import os
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from worker.client import DEFAULT_MAX_WAITING, DEFAULT_TIMEOUT, Client, Reply
from worker.queue.connection.servers import Closed

P = ParamSpec("P")
T = TypeVar("T")
CLOSE_TIMEOUT = 10.0
_END = object()


class _ThreadPerCall(ThreadPoolExecutor):
    """Runs the loop's blocking work, such as looking up a host.

    A real pool takes no work once the main thread has ended, while a program's other threads can run on.
    """

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(call(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return future


class _LoopThread:
    """An event loop in a thread of its own, which starts with the first call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="chat-worker-client", daemon=True)
        self._is_closed = False

    def start(self, call: Callable[[], Awaitable[T]]) -> Future[T]:
        async def run() -> T:
            return await call()

        with self._lock:
            if self._is_closed:
                raise Closed
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_default_executor(_ThreadPerCall())
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def close(self, client: Client) -> None:
        async def stop() -> None:
            try:
                await client.__aexit__()
            finally:
                asyncio.get_running_loop().stop()

        with self._lock:
            if self._loop is not None and not self._is_closed:
                asyncio.run_coroutine_threadsafe(stop(), self._loop)
            self._is_closed = True
        # The garbage collector can call this from any thread, the loop's own included, and under any lock,
        # which the loop may need in order to end.
        if self._loop is not None and self._thread is not threading.current_thread():
            self._thread.join(CLOSE_TIMEOUT)

    def _serve(self) -> None:
        loop = self._loop
        assert loop is not None
        # On exit, the runner cancels the calls that are left.
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()


class _Bridge:
    """Runs a client's coroutines for other threads. It closes when it is collected, or the program ends."""

    def __init__(self, client: Client) -> None:
        self._threads: dict[int, _LoopThread] = {}
        """By process id, since a forked child has none of its parent's threads."""
        self._finalizer = weakref.finalize(self, _close, self._threads, client)
        self._client = client

    def close(self) -> None:
        self._finalizer.detach()
        _close(self._threads, self._client)

    def convert(self, result: Any) -> Any:
        """What a blocking method returns, where the asynchronous one returns this."""
        if isinstance(result, Reply):
            return SyncReply(result, self)
        if isinstance(result, list):
            return list(map(self.convert, result))
        if isinstance(result, AsyncIterator):
            return self._iterate(result)
        return result

    def wait(self, call: Callable[[], Awaitable[T]]) -> T:
        future = _thread_in(self._threads).start(call)
        try:
            return future.result()
        except CancelledError:
            raise Closed from None
        finally:
            future.cancel()  # After a KeyboardInterrupt, so that a submit is taken back.

    def _iterate(self, items: AsyncIterator[T]) -> Generator[Any, None, None]:
        """Reads nothing ahead. If it is left early, the loop closes `items` once they are collected."""
        while (item := self.wait(lambda: anext(items, _END))) is not _END:
            yield item


def _thread_in(threads: dict[int, _LoopThread]) -> _LoopThread:
    return threads.get(os.getpid()) or threads.setdefault(os.getpid(), _LoopThread())


def _close(threads: dict[int, _LoopThread], client: Client) -> None:
    _thread_in(threads).close(client)


@overload
def _blocking(
    method: Callable[Concatenate[Any, P], Reply | Coroutine[Any, Any, Reply]],
) -> Callable[Concatenate[Any, P], "SyncReply"]: ...
@overload
def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, list[Reply]]],
) -> Callable[Concatenate[Any, P], "list[SyncReply]"]: ...
@overload
def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]: ...
@overload
def _blocking(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]: ...
def _blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `Client` or `Reply` as one that blocks, with the same arguments and docstring."""

    @wraps(method)
    def call(self: "SyncClient | SyncReply", /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(method):
            return self._bridge.convert(self._bridge.wait(lambda: method(self._inner, *args, **kwargs)))
        return self._bridge.convert(method(self._inner, *args, **kwargs))

    return call


class SyncClient:
    """A `Client` whose methods block. Share one among a process's threads, and `close` it or use `with`.

    Its connections are served by a thread of its own. A process that forks gets new ones.
    """

    def __init__(
        self,
        url: str,
        *,
        password: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        max_waiting: int = DEFAULT_MAX_WAITING,
    ) -> None:
        self._inner = Client(url, password=password, timeout=timeout, max_waiting=max_waiting)
        self._bridge = _Bridge(self._inner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """End its connections and its thread. Calls that wait raise `QueueUnavailable`. Safe to repeat."""
        self._bridge.close()

    submit = _blocking(Client.submit)
    submit_copies = _blocking(Client.submit_copies)
    follow = _blocking(Client.follow)
    cancel = _blocking(Client.cancel)
    approve = _blocking(Client.approve)
    deny = _blocking(Client.deny)
    answer = _blocking(Client.answer)
    delete = _blocking(Client.delete)
    finished = _blocking(Client.finished)
    finished_page = _blocking(Client.finished_page)
    open_replies = _blocking(Client.open_replies)
    models = _blocking(Client.models)
    status = _blocking(Client.status)


class SyncReply:
    """A `Reply` whose methods block. A plain `for` gives its events."""

    def __init__(self, reply: Reply, bridge: _Bridge) -> None:
        self.id = reply.id
        self._inner = reply
        self._bridge = bridge

    __iter__ = _blocking(Reply.__aiter__)
    result = _blocking(Reply.result)
    position = _blocking(Reply.position)
    info = _blocking(Reply.info)
    pending = _blocking(Reply.pending)
    snapshot = _blocking(Reply.snapshot)
    pages = _blocking(Reply.pages)
    final = _blocking(Reply.final)
    is_long_read = _blocking(Reply.is_long_read)
