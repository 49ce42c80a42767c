"""Connections to one Redis server. Replies are raw RESP2, and redis-py's errors end here."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NoReturn

from hiredis import pack_command
from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection

from worker.errors import ConfigError, QueueFull, QueueUnavailable
from worker.queue.connection.address import HostPort
from worker.queue.connection.forks import keep_from_forks

Command = Sequence[bytes | str | int | float]

CONNECT_TIMEOUT = 2.0
COMMAND_TIMEOUT = 5.0
SUBSCRIPTION_PING_INTERVAL = 2.0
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
            # `execute` times the whole exchange. redis-py would add a task for every write.
            "socket_timeout": None,
        }
        self.endpoint = endpoint
        self.info: dict[str, str] = {}
        self.takes_wait = False
        """Whether WAIT has been seen to work."""
        self._clock_offset = time.time() - time.monotonic()
        # redis-py's pool only makes and checks connections. Handing one back to it safely takes three
        # turns of the event loop, which on a busy worker is longer than the exchange.
        self._maker = ConnectionPool(**settings)
        self._connections: set[AbstractConnection] = set()
        self._idle: list[AbstractConnection] = []
        self._exchanges = asyncio.Semaphore(MAX_CONNECTIONS)
        self._timeouts = 0
        self._replica_seen = -math.inf
        self._closed = False

    @property
    def has_replica(self) -> bool:
        return time.monotonic() - self._replica_seen < REPLICA_GRACE_SECONDS

    def clock_ms(self) -> int:
        """The server's time. It errs on the late side, by the time that the last probe took to get there."""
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
            self._clock_offset = int(clock[0]) + int(clock[1]) / 1e6 - sent_at
        text = b"".join(info for info in infos if isinstance(info, bytes)).decode()
        self.info = dict(line.split(":", 1) for line in text.splitlines() if ":" in line)
        if any(int(lag) <= _MAX_HEALTHY_LAG_SECONDS for lag in _ONLINE_REPLICA_LAG.findall(text)):
            self._replica_seen = time.monotonic()

    async def listen(
        self, subscribe: Command, on_subscribed: Callable[[], None], on_message: Callable[[bytes], None]
    ) -> NoReturn:
        """Deliver messages until the connection fails, which raises `QueueUnavailable`."""
        connection = self._new_connection()
        keep_from_forks(connection)
        try:
            with self._translated():
                async with asyncio.timeout(COMMAND_TIMEOUT):
                    await connection.send_command(*subscribe)
                pinged = False
                while not self._closed:
                    message = await connection.read_response(timeout=SUBSCRIPTION_PING_INTERVAL)
                    if message is None and pinged:
                        break
                    pinged = message is None
                    if pinged:
                        await connection.send_command("PING")
                    elif message[0].endswith(b"message"):
                        on_message(message[2])
                    elif message[0].endswith(b"unsubscribe"):  # the slot moved to another server
                        break
                    elif message[0].endswith(b"subscribe") and message[2] == len(subscribe) - 1:
                        on_subscribed()
                raise QueueUnavailable("The subscription to Redis ended.")
        finally:
            self._connections.discard(connection)
            await connection.disconnect(nowait=True)

    async def close(self) -> None:
        self._closed = True
        for connection in list(self._connections):
            with suppress(exceptions.RedisError, OSError):  # it was broken already
                await connection.disconnect(nowait=connection not in self._idle)

    def _new_connection(self) -> AbstractConnection:
        connection: AbstractConnection = self._maker.make_connection()
        self._connections.add(connection)
        return connection

    async def _exchange(self, commands: Sequence[Command], timeout: float, *, required: int) -> list[Any]:
        """The replies. An error is raised for one of the first `required` commands, and else returned."""
        with self._translated():
            async with self._turn(), asyncio.timeout(timeout):
                connection = self._idle.pop() if self._idle else self._new_connection()
                try:
                    await self._maker.ensure_connection(connection)
                    # redis-py would first convert each argument in Python, at a tenth of a relay's CPU time.
                    packed = [pack_command(tuple(command)) for command in commands]  # type: ignore[arg-type]
                    await connection.send_packed_command(packed)
                    replies = [await _read_reply(connection) for _ in commands]
                except BaseException:
                    # An unread reply would be handed to the next caller.
                    await connection.disconnect(nowait=True)
                    raise
                finally:
                    if self._closed:
                        await connection.disconnect(nowait=True)
                    else:
                        self._idle.append(connection)
            for reply in replies[:required]:
                if isinstance(reply, Exception):
                    raise reply
            return replies

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Wait for a free connection. That has no timeout of its own, or a burst of calls would look like
        an outage. Instead all the calls that wait fail when one that has a connection times out."""
        timeouts_before = self._timeouts
        async with self._exchanges:
            if self._timeouts != timeouts_before:
                raise TimeoutError
            try:
                yield
            except (TimeoutError, exceptions.TimeoutError):
                self._timeouts += 1
                raise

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


def _refusal_in(reply: object) -> str | None:
    if not isinstance(reply, exceptions.ResponseError):
        return None
    words = str(reply).partition(", with args")[0]  # Those may quote a chat.
    return words if isinstance(reply, exceptions.NoPermissionError) or _REFUSAL.search(words) else None


async def _read_reply(connection: AbstractConnection) -> Any:
    try:
        return await connection.read_response()
    except exceptions.ResponseError as error:
        return error
