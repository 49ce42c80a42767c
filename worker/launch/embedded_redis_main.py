"""The process that holds an embedded queue: `python embedded_redis_main.py SOCKET [SERVER_PROGRAM]`.

It serves until its standard input closes, which happens however its parent ends, and then removes
the socket's folder. It runs as a script and imports nothing of ours, so that it starts at once.
"""

import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

SERVER_CHECK_INTERVAL = 0.2


def keep_real_server(path: Path, program: str) -> int:
    options = ("--port", "0", "--unixsocket", path, "--unixsocketperm", "700", "--dir", path.parent)
    server = subprocess.Popen(
        [program, *options, "--save", "", "--loglevel", "warning"], stdin=subprocess.DEVNULL
    )
    try:
        while server.poll() is None:
            if select.select([sys.stdin], [], [], SERVER_CHECK_INTERVAL)[0]:
                return 0
        return 1
    finally:
        server.kill()
        server.wait()


def keep_fake_server(path: Path) -> int:
    from fakeredis import TcpFakeServer

    class Output:
        """fakeredis writes to a non-blocking socket once, which would cut a large reply short."""

        def __init__(self, connection: socket.socket) -> None:
            self._connection = connection

        def write(self, data: bytes) -> None:
            rest = memoryview(data)
            while rest:
                select.select([], [self._connection], [])
                with suppress(BlockingIOError):
                    rest = rest[self._connection.send(rest) :]

        def flush(self) -> None:
            pass

    class Server(TcpFakeServer):
        address_family = socket.AF_UNIX
        request_queue_size = 128
        numbers = count()

        def get_request(self) -> tuple[socket.socket, Any]:
            # fakeredis tells clients apart by their address, and on a Unix socket they have none.
            return self.socket.accept()[0], ("client", next(self.numbers))

    server = Server(str(path))  # type: ignore[arg-type]

    class Handler(server.RequestHandlerClass):  # type: ignore[name-defined,misc]
        def setup(self) -> None:
            super().setup()
            self.writer.writer = Output(self.connection)

        def finish(self) -> None:
            # fakeredis keeps a closed connection's sharded subscriptions, which would hide a worker's death.
            self.current_client.send_command("SUNSUBSCRIBE")
            super().finish()

    server.RequestHandlerClass, server.daemon_threads = Handler, True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
    return 0


def main(socket_path: str, program: str | None = None) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    path = Path(socket_path)
    try:
        return keep_real_server(path, program) if program else keep_fake_server(path)
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
