"""Connections to one Redis server. Replies are raw RESP2, and redis-py's errors end here."""

import asyncio
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection

from worker.errors import ConfigError, QueueFull, QueueUnavailable
from worker.queue.connection.address import HostPort
from worker.queue.connection.forks import keep_from_forks
from worker.queue.connection.wire import Command as Command
from worker.queue.connection.wire import Wire, pack

CONNECT_TIMEOUT = 2.0
COMMAND_TIMEOUT = 5.0
SUBSCRIPTION_PING_INTERVAL = 2.0
MIN_BYTES_PER_SECOND = 4 * 2**20
"""A request with images can take longer to send than any timeout, so timeouts grow at this rate."""
MAX_CONNECTIONS = 6
# A master that has just been replaced also sees its replica leave. Waiting for the replica a
# little longer keeps writes unconfirmed until the new master is known.
REPLICA_GRACE_SECONDS = 3.0
_MAX_HEALTHY_LAG_SECONDS = 2
_ONLINE_REPLICA_LAG = re.compile(r"^slave\d+:.*state=online.*lag=(\d+)", re.MULTILINE)
_REFUSAL = re.compile(
    r"unknown (\w+ )?(sub)?command|not allowed from script"
    r"|can't (run|access|publish)|ACL failure|no permissions",
    re.IGNORECASE,
)
"""How Redis and its kin say that a command is missing or denied. Inside a script that has no error code."""


class ScriptMissing(QueueUnavailable):
    """The server's script cache was emptied."""


class Node:
    """A small pool of connections to one server, and what its last probe showed."""

    def __init__(self, endpoint: HostPort, options: dict[str, Any]) -> None:
        host, port = endpoint
        settings = {
            "socket_connect_timeout": CONNECT_TIMEOUT,
            **options,
            **({"host": host, "port": port, "socket_keepalive": True} if port else {}),
            "protocol": 2,
            "decode_responses": False,
            "socket_timeout": None,  # `execute` times the whole exchange.
        }
        self.endpoint = endpoint
        self.info: dict[str, str] = {}
        self.takes_wait = False
        """Whether WAIT has been seen to work."""
        self._clock_offset = time.time() - time.monotonic()
        self._knows_clock = False
        # redis-py's pool only makes connections. Handing one back to it safely takes three
        # turns of the event loop, which on a busy worker is longer than the exchange.
        self._maker = ConnectionPool(**settings)
        self._connections: set[AbstractConnection] = set()
        self._idle: list[Wire] = []
        self._exchanges = asyncio.Semaphore(MAX_CONNECTIONS)
        self._timeouts = 0
        self._replica_seen = -math.inf
        self._closed = False

    @property
    def has_replica(self) -> bool:
        return time.monotonic() - self._replica_seen < REPLICA_GRACE_SECONDS

    def clock_ms(self) -> int:
        """The server's time. It errs on the early side, by the time that the quickest probe's answer took."""
        return round((time.monotonic() + self._clock_offset) * 1000)

    def memory(self) -> tuple[int, int]:
        """The bytes that the server may use, and those that it cannot free. Both are 0 without INFO."""
        limit = int(self.info.get("maxmemory", 0))
        evicts = limit and self.info.get("maxmemory_policy") != "noeviction"
        used = 0 if evicts else int(self.info.get("used_memory", 0))
        return limit or int(self.info.get("total_system_memory", 0)), used

    async def refusals(self, commands: Sequence[Command]) -> list[str | None]:
        """Run commands. Returns for each the server's words if it lacks or denies it, and else `None`."""
        return list(map(_refusal_in, await self._exchange(commands, COMMAND_TIMEOUT, required=0)))

    async def execute(self, *commands: Command, timeout: float = COMMAND_TIMEOUT) -> list[Any]:
        """Send commands in one round trip, on one connection, once."""
        return await self._exchange(commands, timeout, required=len(commands))

    async def probe(self, timeout: float) -> None:
        """Refresh `info`. It stays empty for a server that lacks or forbids INFO."""
        sections = ("server", "memory", "persistence", "replication", "cluster")
        commands, sent_at = [("PING",), ("TIME",), *(("INFO", name) for name in sections)], time.monotonic()
        _, clock, *infos = await self._exchange(commands, timeout, required=1)
        if isinstance(clock, list):
            # The server read its clock between the sending and now, which bounds the offset on both sides.
            server_time = int(clock[0]) + int(clock[1]) / 1e6
            known = self._clock_offset if self._knows_clock else -math.inf
            self._clock_offset = min(max(known, server_time - time.monotonic()), server_time - sent_at)
            self._knows_clock = True
        text = b"".join(info for info in infos if isinstance(info, bytes)).decode()
        self.info = dict(line.split(":", 1) for line in text.splitlines() if ":" in line)
        if any(int(lag) <= _MAX_HEALTHY_LAG_SECONDS for lag in _ONLINE_REPLICA_LAG.findall(text)):
            self._replica_seen = time.monotonic()

    async def listen(
        self, subscribe: Command, on_subscribed: Callable[[], None], on_message: Callable[[bytes], None]
    ) -> NoReturn:
        """Deliver messages until the connection fails, which raises `QueueUnavailable`."""
        heard_at = pinged_at = -math.inf

        def hear(message: Any) -> bool:
            nonlocal heard_at
            heard_at = time.monotonic()
            if isinstance(message, Exception):
                raise message
            if message[0].endswith(b"message"):
                on_message(message[2])
            elif message[0].endswith(b"unsubscribe"):  # the slot moved to another server
                return True
            elif message[0].endswith(b"subscribe") and message[2] == len(subscribe) - 1:
                on_subscribed()
            return False

        connection = self._maker.make_connection()
        keep_from_forks(connection)
        with self._translated():
            async with asyncio.timeout(COMMAND_TIMEOUT):
                wire = await self._connect(connection)
            try:
                heard_at = time.monotonic()
                wire.send(pack([subscribe]))
                ended = wire.receive(hear)
                while heard_at > pinged_at and not (ended.done() or self._closed):
                    quiet_left = heard_at + SUBSCRIPTION_PING_INTERVAL - time.monotonic()
                    if quiet_left <= 0:
                        pinged_at, quiet_left = time.monotonic(), SUBSCRIPTION_PING_INTERVAL
                        wire.send(pack([("PING",)]))
                    await asyncio.wait([ended], timeout=quiet_left)
                if ended.done():
                    ended.result()
            finally:
                await self._drop(wire)
        raise QueueUnavailable("The subscription to Redis ended.")

    async def close(self) -> None:
        self._closed = True
        idle = [wire.connection for wire in self._idle]
        for connection in list(self._connections):
            with suppress(exceptions.RedisError, OSError):  # it was broken already
                await connection.disconnect(nowait=connection not in idle)

    async def _connect(self, connection: AbstractConnection) -> Wire:
        self._connections.add(connection)
        try:
            await connection.connect()
            return Wire(connection)
        except BaseException:
            self._connections.discard(connection)
            await connection.disconnect(nowait=True)
            raise

    async def _drop(self, wire: Wire) -> None:
        wire.abort()
        self._connections.discard(wire.connection)
        await wire.connection.disconnect(nowait=True)

    async def _exchange(self, commands: Sequence[Command], timeout: float, *, required: int) -> list[Any]:
        """The replies. An error is raised for one of the first `required` commands, and else returned.

        The wait for a free connection has no timeout of its own, or a burst of calls would look like an
        outage. Instead all the calls that wait fail when one that has a connection times out.
        """
        if not commands:
            return []
        timeouts_before = self._timeouts
        with self._translated():
            async with self._exchanges:
                if self._timeouts != timeouts_before:
                    raise TimeoutError
                packed = pack(commands)
                try:
                    async with asyncio.timeout(timeout + transfer_time(packed)):
                        replies = await self._round_trip(packed, len(commands))
                except (TimeoutError, exceptions.TimeoutError):
                    self._timeouts += 1
                    raise
            for reply in replies[:required]:
                if isinstance(reply, Exception):
                    raise reply
        return replies

    async def _round_trip(self, packed: list[bytes], count: int) -> list[Any]:
        replies: list[Any] = []

        def take(reply: Any) -> bool:
            replies.append(reply)
            return len(replies) == count

        while self._idle and not self._idle[-1].is_open:
            await self._drop(self._idle.pop())
        wire = self._idle.pop() if self._idle else await self._connect(self._maker.make_connection())
        try:
            wire.send(packed)
            await wire.receive(take)
        except BaseException:
            await self._drop(wire)  # An unread reply would be handed to the next caller.
            raise
        if self._closed:
            await self._drop(wire)
        else:
            self._idle.append(wire)
        return replies

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except exceptions.AuthenticationError as error:
            raise ConfigError(
                "Redis refused the password. Put the right one in the URL, or in --coordinator-key."
            ) from error
        except exceptions.NoPermissionError as error:
            raise ConfigError(f"The Redis user lacks a permission: {error}") from error
        except exceptions.OutOfMemoryError as error:
            raise QueueFull("Redis is out of memory, and takes no new job.") from error
        except exceptions.NoScriptError as error:
            raise ScriptMissing("Redis lost its scripts.") from error
        except (exceptions.AskError, exceptions.TryAgainError) as error:
            raise QueueUnavailable("The queue is moving to another server of the Redis cluster.") from error
        except (TimeoutError, exceptions.TimeoutError) as error:
            raise QueueUnavailable("Redis did not answer in time.") from error
        except (exceptions.RedisError, OSError) as error:
            if refusal := _refusal_in(error):
                raise ConfigError(f"Redis lacks a command, or its user a permission: {refusal}") from error
            raise QueueUnavailable(f"Redis is unavailable: {str(error).rstrip('.')}.") from error
        except (AttributeError, RuntimeError) as error:
            if not self._closed:
                raise
            # redis-py trips over a connection that is closed under it.
            raise QueueUnavailable("The connection to Redis was closed.") from error


def transfer_time(payloads: Command) -> float:
    """How long sending these may take, in seconds."""
    return sum(len(it) for it in payloads if type(it) is bytes) / MIN_BYTES_PER_SECOND


def _refusal_in(reply: object) -> str | None:
    if not isinstance(reply, exceptions.ResponseError):
        return None
    words = str(reply).partition(", with args")[0]  # Those may quote a chat.
    return words if isinstance(reply, exceptions.NoPermissionError) or _REFUSAL.search(words) else None
