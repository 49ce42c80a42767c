"""Commands and replies on a connection that redis-py has opened.

redis-py knows how to connect and log in. Its own reading and writing go through a dozen coroutines and a
timer, which cost several times as much as the rest of a round trip.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, cast

from hiredis import Reader, pack_command
from redis import exceptions
from redis._parsers import BaseParser
from redis.asyncio.connection import AbstractConnection

Command = Sequence[bytes | str | int | float]

MAX_COPIED_BYTES = 2**20


def pack(commands: Sequence[Command]) -> list[bytes]:
    """The commands as they are sent, in pieces. A large argument is a piece of its own, and is not copied."""
    pieces = []
    for command in commands:
        if not any(type(it) is bytes and len(it) > MAX_COPIED_BYTES for it in command):
            pieces.append(pack_command(tuple(command)))  # type: ignore[arg-type]
            continue
        pieces.append(b"*%d\r\n" % len(command))
        for argument in command:
            data = argument if isinstance(argument, bytes) else str(argument).encode()
            pieces += (b"$%d\r\n" % len(data), data, b"\r\n")
    return pieces


class Wire(asyncio.Protocol):
    """Takes over the socket of a connection that is logged in. Close it through that `connection`."""

    def __init__(self, connection: AbstractConnection) -> None:
        if connection._writer is None:
            raise exceptions.ConnectionError("Connection closed while logging in")
        self.connection = connection
        self._transport = cast(asyncio.Transport, connection._writer.transport)
        self._earlier_protocol = self._transport.get_protocol()
        self._parser = Reader(protocolError=exceptions.InvalidResponse, replyError=BaseParser.parse_error)
        self._take: Callable[[Any], bool] | None = None
        self._done: asyncio.Future[None] | None = None
        self._transport.set_protocol(self)

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def send(self, packed: list[bytes]) -> None:
        """Raises redis-py's `ConnectionError` if the connection has closed."""
        if not self.is_open:
            raise exceptions.ConnectionError("Connection closed by server")
        self._transport.writelines(packed)

    def receive(self, take: Callable[[Any], bool]) -> asyncio.Future[None]:
        """Give `take` each reply as it arrives, until it returns true. Call this right after `send`.

        An error reply is passed as redis-py's exception. The future fails if the connection does, or `take`.
        """
        self._take, self._done = take, asyncio.get_running_loop().create_future()
        return self._done

    def abort(self) -> None:
        """Close the socket at once, without sending what is left. Whoever waits for replies has left."""
        if self._done is not None:
            self._done.cancel()
        if self.is_open:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._parser.feed(data)
        try:
            while (reply := self._parser.gets()) is not False:
                if isinstance(reply, exceptions.ConnectionError):  # such as a server that is still loading
                    raise reply
                if self._take is None:
                    raise exceptions.ConnectionError("Redis sent a reply that nobody asked for")
                if self._take(reply):
                    self._finish(None)
        except Exception as error:
            self._finish(error)
            self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(exceptions.ConnectionError(str(exc or "Connection closed by server")))
        self._earlier_protocol.connection_lost(exc)  # redis-py waits there for the socket to close.

    def _finish(self, error: Exception | None) -> None:
        done, self._done, self._take = self._done, None, None
        if done is None or done.done():
            return
        if error is None:
            done.set_result(None)
        else:
            done.set_exception(error)
            done.exception()  # Its task may be cancelled before it looks, which asyncio would report.
