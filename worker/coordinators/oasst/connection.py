"""One socket to the server, and the jobs that end when it closes."""

import asyncio
import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from types import MappingProxyType
from typing import Any

from loguru import logger
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from worker.coordinators.base import Interruption
from worker.coordinators.oasst import frames
from worker.coordinators.oasst.hardware import Monitor
from worker.coordinators.oasst.ledger import Ledger
from worker.coordinators.oasst.outbox import MAX_BUFFERED_BYTES, Outbox
from worker.coordinators.oasst.plugin_report import PluginReport
from worker.errors import InvalidRequest, JobLost
from worker.protocol import ErrorResponse, Event, Final, WorkRequest
from worker.protocol.decisions import Decision

PROTOCOL_VERSION = "1"
# The server overshoots its slots by one or two. Far more than that is answered with an error.
MAX_EXCESS_WORK = 256

Frame = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The timeout and intervals of a connection, in seconds."""

    connect_timeout: float = 10
    close_timeout: float = 2
    first_retry: float = 0.5
    longest_retry: float = 15
    keepalive_interval: float = 20
    keepalive_timeout: float = 120
    """How long the server has to answer a keep-alive. It is long, because a busy server answers late, and
    giving up on it aborts every reply."""
    ping_crossing: float = 1
    """A ping this soon after our last frame may have left before that frame arrived."""
    ping_timeout: float = 30
    """While winding down, silence this long stands in for the ping, which is due after 3 s."""
    exit_timeout: float = 5
    """How long leaving without a finished drain waits for a safe moment to close."""


@dataclass(frozen=True)
class ConnectionOptions:
    """What every connection of one worker shares."""

    slots: int
    read_work: Callable[[Frame], WorkRequest]
    monitor: Monitor
    timing: Timing
    changed: Callable[[], None]
    """Called whenever a job may have become claimable, or a flag of the connection has changed."""


class Ending(Enum):
    """Why a connection ended."""

    WOUND_DOWN = auto()
    LOST = auto()
    WRONG_KEY = "refused the key: check --coordinator-key (API_KEY)"
    WRONG_VERSION = f"does not speak protocol version {PROTOCOL_VERSION}: upgrade this worker"


REFUSALS = {"wrong_api_key": Ending.WRONG_KEY, "upgrade_protocol": Ending.WRONG_VERSION}
"""The frames by which the server turns a worker away. Each ending's value completes "The server ..."."""


class Connection:
    """The worker's side of one socket: reads the server's frames, and sends the events of its jobs."""

    def __init__(self, socket: ClientConnection, options: ConnectionOptions) -> None:
        self.accepted = False
        """Whether the server took the handshake. It never says so, but then sends a ping or work."""
        self.told_to_terminate = False
        self.outbox = Outbox()
        self._socket = socket
        self._options = options
        self._ledger = Ledger(options.slots)
        self._jobs: dict[str, OasstJob] = {}
        self._told_to_reconnect = False
        self._abandoned = False

    async def run(self, handshake: str) -> Ending:
        """Serve until the connection ends. Its jobs are lost by then, and the caller closes the socket."""
        self.outbox.put(handshake)
        writer = asyncio.create_task(self.outbox.write_to(self._socket))
        try:
            return await self._read()
        except ConnectionClosed:
            return Ending.LOST
        finally:
            writer.cancel()
            self.outbox.close()
            for job in self._jobs.values():
                job.lose()
            self._jobs.clear()

    def wind_down(self, wanted: bool) -> None:
        self._ledger.winding_down = wanted or self._told_to_reconnect

    def take(self) -> "OasstJob | None":
        """The next job that may start. Work that cannot be read gets its error on the way."""
        while self._ledger.can_start and not self.outbox.closed:
            request_id, frame = self._ledger.start()
            try:
                request = self._options.read_work(frame)
            except InvalidRequest as error:
                logger.bind(reply_id=request_id).warning("Refused: {}", error)
                self._fail(request_id, str(error), error.code)
            else:
                job = self._jobs[request_id] = OasstJob(request, self)
                return job
        return None

    def emit(self, request_id: str, event: Event, report: PluginReport | None = None) -> bool:
        """Queue the event's frame, if it has one. False when the request is no longer open here."""
        if self.outbox.closed or request_id not in self._ledger.started:
            return False
        frame = frames.from_event(event, request_id, self._options.monitor.metrics, report)
        if frame is not None:
            self.outbox.put(frame)
        if isinstance(event, Final):
            self._ledger.finish(request_id)
            self._jobs.pop(request_id, None)
        return True

    def abandon(self) -> None:
        """Nothing will serve jobs any more. From now on, answer with an error what cannot be handed back."""
        self._abandoned = True
        self.wind_down(True)
        for job in list(self._jobs.values()):
            job.lose()
        self._fail_unserved()

    async def leave_now(self) -> None:
        """Settle the held work without waiting for the server's ping. Call it after `abandon`."""
        self._settle()
        await self.outbox.flush()

    async def _read(self) -> Ending:
        """Handles the server's frames. It waits only for the socket, so keep-alives are always answered."""
        while True:
            frame = await self._receive()
            match frame.get("request_type"):
                case "work":
                    self.accepted = True
                    self._accept(frame)
                case "ping" if not self._ledger.winding_down:
                    self.accepted = True
                    self.outbox.put(frames.pong(frame.get("id"), self._options.monitor.metrics))
                case "ping":
                    if self.outbox.quiet_for >= self._options.timing.ping_crossing and self._settle():
                        return Ending.WOUND_DOWN
                case str(kind) if kind in REFUSALS:
                    return REFUSALS[kind]
                case "terminate":
                    self.told_to_terminate = True
                case "error":
                    logger.warning("The Open-Assistant server reports {!r:.400}", frame.get("error"))
                    self._told_to_reconnect = True
                    self.wind_down(True)
                case _:
                    logger.warning("Ignored a frame of no known kind from the Open-Assistant server")
            self._options.changed()

    async def _receive(self) -> Frame:
        """The next frame; empty if it is not a JSON object."""
        since, timeout = time.monotonic(), self._options.timing.ping_timeout
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout / 10):
                    message = await self._socket.recv()
                    break
            if self._ledger.winding_down and min(time.monotonic() - since, self.outbox.quiet_for) >= timeout:
                return {"request_type": "ping"}
        with suppress(ValueError, RecursionError):
            if isinstance(frame := json.loads(message), dict):
                return frame
        return {}

    def _accept(self, frame: Frame) -> None:
        request_id = frame.get("id")
        if not isinstance(request_id, str) or request_id in self._ledger:
            # An error frame for it would drop the socket, or end the other request.
            logger.warning("Ignored a work frame whose id is missing or in use")
        elif len(self._ledger.held) >= self._options.slots + MAX_EXCESS_WORK:
            self._ledger.started.add(request_id)
            self._fail(request_id, "The worker is overloaded. Please try again.", "queue_full")
        else:
            self._ledger.arrive(request_id, frame)

    def _settle(self) -> bool:
        may_close = self._ledger.caught_up()
        if self._abandoned and not may_close:
            self._fail_unserved()
        return may_close

    def _fail_unserved(self) -> None:
        while self._ledger.can_start:
            self._ledger.start()
        for request_id in list(self._ledger.started):
            self._fail(request_id, "The worker stopped before it finished. Please try again.", JobLost.code)

    def _fail(self, request_id: str, message: str, code: str) -> None:
        self.emit(request_id, ErrorResponse(request_id=request_id, error=message, code=code))


class OasstJob:
    """A job from the server. It ends with its connection, since its id means nothing on any other."""

    history: Sequence[Event] = ()
    waited = 0.0
    birth = ""
    route = None
    can_reset = False
    pause_for: Collection[str] = ()
    decisions: Mapping[int, Decision] = MappingProxyType({})

    def __init__(self, request: WorkRequest, connection: Connection) -> None:
        self.request = request
        self._report = PluginReport(request)
        self._connection = connection
        self._lost = asyncio.Event()

    async def send(self, event: Event) -> None:
        if self._connection.emit(self.request.id, event, self._report):
            await self._connection.outbox.flush(leaving=MAX_BUFFERED_BYTES)

    async def commit(self, event: Event) -> None:
        """The server acknowledges nothing, so this promises only that the socket took the event."""
        is_queued = self._connection.emit(self.request.id, event, self._report)
        if not (is_queued and await self._connection.outbox.flush()):
            raise JobLost("The Open-Assistant server no longer expects this reply.")

    async def interrupted(self) -> Interruption:
        await self._lost.wait()
        return Interruption.LOST

    async def release(self, *, force: bool = False) -> bool:
        return False

    def lose(self) -> None:
        self._lost.set()
