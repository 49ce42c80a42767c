"""Keeps a connection to the server for as long as this worker wants work."""

import asyncio
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from loguru import logger
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from worker._util.backoff import jittered_delays
from worker.coordinators.base import Coordinator, Job
from worker.coordinators.oasst import frames
from worker.coordinators.oasst.connection import (
    PROTOCOL_VERSION,
    Connection,
    ConnectionOptions,
    Ending,
    Timing,
)
from worker.coordinators.oasst.hardware import Monitor
from worker.coordinators.oasst.model_configs import ModelConfig
from worker.coordinators.oasst.work import read_work
from worker.errors import ConfigError, FatalError
from worker.net.endpoint import header_value, parse_url, printable

_ROUTE = "/workers/work"
_NAME = "Open-Assistant server"
# A frame holds a whole thread, and refusing one would close the socket under every other reply.
_MAX_FRAME_BYTES = 64 * 2**20


class Disconnected(Exception):
    """A failure to connect, or to stay connected, that may pass. The message completes "The server ..."."""


class _Dropped(Disconnected):
    """A connection that had been working ended, so the backoff starts over."""


class _Connect(connect):
    """Opens a websocket, and follows no redirect: the key would go along to wherever it points."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class OasstCoordinator(Coordinator):
    """Takes jobs from an Open-Assistant server.

    The first `claim` connects, since the server sends work from that moment on. Keep claiming while the
    coordinator is paused or draining: work that cannot be handed back must be served.
    """

    def __init__(
        self,
        url: str,
        *,
        key: str,
        model_config: ModelConfig,
        concurrency: int,
        reconnect: bool = True,
        stop: Sequence[str] = (),
        startup_timeout: float = 600,
        timing: Timing | None = None,
    ) -> None:
        base = parse_url(url, name=_NAME, schemes=("ws", "wss"))
        self._url = base.with_path(base.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE).with_query(base.query)
        self._server = f"The {_NAME} at {printable(self._url)}"
        self._headers = {"X-API-Key": header_value(key, name=_NAME), "X-Protocol-Version": PROTOCOL_VERSION}
        self._model_config = model_config
        self._reconnect = reconnect
        self._startup_timeout = startup_timeout
        self._timing = timing or Timing()
        self._monitor = Monitor()
        read = partial(read_work, max_total_length=model_config.max_total_length, stop=tuple(stop))
        self._options = ConnectionOptions(concurrency, read, self._monitor, self._timing, self._changed)

        self._task: asyncio.Task[None] | None = None
        self._connection: Connection | None = None
        self._startup: asyncio.Timeout | None = None
        self._has_worked = False
        self._draining = False
        self._paused = False
        self._change = asyncio.Event()

    @property
    def connected(self) -> bool:
        return self._connection is not None

    async def claim(self) -> Job | None:
        if self._task is None:
            self._task = asyncio.create_task(self._run())
            self._task.add_done_callback(lambda _: self._changed())
        while True:
            if self._task.done():
                return None if self._task.cancelled() else self._task.result()
            if self._connection is None:
                if self._draining:
                    return None
            elif (job := self._connection.take()) is not None:
                return job
            await self._next_change()

    def drain(self) -> None:
        self._draining = True
        self._changed()

    def pause(self) -> None:
        self._paused = True
        self._changed()

    def resume(self) -> None:
        self._paused = False
        self._changed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.drain()
        if self._task is None:
            return
        try:
            if (connection := self._connection) is not None:
                connection.abandon()
                if not await self._wait_for(lambda: not self.connected, self._timing.exit_timeout):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(connection.leave_now(), self._timing.close_timeout)
        finally:
            self._task.cancel()
            # `claim` is where its failure is reported.
            await asyncio.gather(self._task, return_exceptions=True)

    @property
    def _wants_work(self) -> bool:
        return not (self._draining or self._paused)

    def _changed(self) -> None:
        if (connection := self._connection) is not None:
            if connection.told_to_terminate and not self._draining:
                logger.info("{} told this worker to stop", self._server)
                self._draining = True
            if connection.accepted and not self._has_worked:
                self._has_worked = True
                if self._startup is not None and not self._startup.expired():
                    self._startup.reschedule(None)
            connection.wind_down(not self._wants_work)
        self._change.set()

    async def _next_change(self) -> None:
        self._change.clear()
        await self._change.wait()

    async def _wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._next_change()
        return condition()

    async def _run(self) -> None:
        handshake = frames.handshake(self._model_config, self._options.slots, await self._monitor.describe())
        monitoring = asyncio.create_task(self._monitor.run())
        try:
            while not self._draining:
                await self._stay_connected(handshake)
                await self._wait_for(lambda: self._draining or not self._paused)
        finally:
            monitoring.cancel()

    async def _stay_connected(self, handshake: str) -> None:
        """Connect and reconnect, until work is no longer wanted."""
        backoff = partial(jittered_delays, self._timing.first_retry, self._timing.longest_retry)
        delays, problem = backoff(), "sent nothing"
        try:
            async with asyncio.timeout(None if self._has_worked else self._startup_timeout) as self._startup:
                while self._wants_work:
                    socket = None
                    try:
                        socket = await self._connect()
                        await self._serve(socket, handshake)
                    except Disconnected as error:
                        problem = str(error)
                        if self._draining:
                            logger.warning("{} {}", self._server, problem)
                            return
                        if not self._reconnect and (self._has_worked or socket is not None):
                            raise FatalError(f"{self._server} {problem}, and reconnecting is off.") from None
                        if isinstance(error, _Dropped):
                            delays = backoff()
                        delay = next(delays)
                        logger.warning("{} {}; trying again in {:.1f} s", self._server, problem, delay)
                        await self._wait_for(lambda: self._draining, delay)
        except TimeoutError:
            raise ConfigError(
                f"{self._server} {problem}, and {self._startup_timeout:g} s have passed: "
                "check --coordinator (BACKEND_URL)."
            ) from None
        finally:
            self._startup = None

    async def _connect(self) -> ClientConnection:
        try:
            return await _Connect(
                str(self._url),
                additional_headers=self._headers,
                compression=None,  # Frames of one token gain nothing from it.
                max_size=_MAX_FRAME_BYTES,
                open_timeout=self._timing.connect_timeout,
                close_timeout=self._timing.close_timeout,
                ping_interval=self._timing.keepalive_interval,
                ping_timeout=self._timing.keepalive_timeout,
            )
        except InvalidStatus as error:
            status = error.response.status_code
            problem = f"answered HTTP {status} in place of a websocket"
            may_pass = status >= 500 or status in (408, 429)
        except ssl.SSLCertVerificationError:
            problem, may_pass = "has a TLS certificate that is not trusted", False
        except (OSError, WebSocketException) as error:
            problem, may_pass = f"cannot be reached ({type(error).__name__})", True
        if may_pass or self._has_worked:
            raise Disconnected(problem)
        raise ConfigError(f"{self._server} {problem}: check --coordinator (BACKEND_URL).")

    async def _serve(self, socket: ClientConnection, handshake: str) -> None:
        """Serves one socket. Returns if the connection wound down, and raises if it ended otherwise."""
        connection = Connection(socket, self._options)
        ending = Ending.WOUND_DOWN
        try:
            if self._wants_work:  # That can have changed while connecting.
                self._connection = connection
                logger.info("Connected to {}", printable(self._url))
                ending = await connection.run(handshake)
        finally:
            try:
                # After a refusal the server answers no close frame.
                if ending is Ending.WOUND_DOWN:
                    await socket.close()
            finally:
                socket.transport.abort()
                self._connection = None
                self._changed()

        match ending:
            case Ending.LOST:
                failure = _Dropped if connection.accepted else Disconnected
                raise failure(f"closed the connection (code {socket.close_code})")
            case Ending.WRONG_KEY if self._has_worked and self._reconnect:
                raise Disconnected("refused a key that it took before")
            case Ending.WRONG_KEY | Ending.WRONG_VERSION:
                raise ConfigError(f"{self._server} {ending.value}.")
