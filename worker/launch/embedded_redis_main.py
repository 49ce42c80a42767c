"""The process that holds an embedded queue: `python embedded_redis_main.py SOCKET [SERVER_PROGRAM]`.

The process serves until its standard input closes, which happens however its parent ends, and then removes
the socket's folder. It runs as a script and imports nothing of ours, so that it starts at once.
"""

import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path
from typing import Any

SERVER_CHECK_INTERVAL = 0.2
WRITE_TIMEOUT = 86400.0


def run_real_server(path: Path, program: str) -> int:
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


def run_fake_server(path: Path) -> int:
    from fakeredis import TcpFakeServer

    class Server(TcpFakeServer):
        """fakeredis on a Unix socket."""

        address_family = socket.AF_UNIX
        request_queue_size = 128
        numbers = count()

        def get_request(self) -> tuple[socket.socket, Any]:
            # fakeredis tells clients apart by their address, and on a Unix socket they have none.
            return self.socket.accept()[0], ("client", next(self.numbers))

    server = Server(str(path))  # type: ignore[arg-type]

    class Handler(server.RequestHandlerClass):  # type: ignore[name-defined,misc]
        """Serves one connection."""

        def setup(self) -> None:
            super().setup()
            # fakeredis writes to its non-blocking socket once, which would cut a large reply short. With a
            # timeout, a copy of that socket waits for room.
            with self.connection.dup() as output:
                output.settimeout(WRITE_TIMEOUT)
                self.writer.writer = self.wfile = output.makefile("wb")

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
        return run_real_server(path, program) if program else run_fake_server(path)
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
