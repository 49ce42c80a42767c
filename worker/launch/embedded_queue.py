"""A private queue, for commands that are given no coordinator."""

import asyncio
import re
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, gettempdir
from typing import IO
from urllib.parse import quote

from worker.errors import ConfigError

START_TIMEOUT = 30.0
STOP_TIMEOUT = 5.0
_MAIN = Path(__file__).with_name("embedded_redis_main.py")
_MAX_TEMP_PATH_BYTES = 70  # a Unix socket's whole path has room for about 100 bytes


@asynccontextmanager
async def embedded_queue() -> AsyncIterator[str]:
    """The URL of a queue that only this user's processes can reach, and that stores nothing on disk.

    The queue ends with the block, or with this process however that dies. Ctrl-C does not reach it, so
    that workers can still drain. Raises `ConfigError` if it cannot start.
    """
    program = await asyncio.to_thread(_find_server)
    if program is None and not (find_spec("fakeredis") and find_spec("lupa")):
        raise ConfigError(
            "There is no queue to use. Install redis-server 7 or later, or run "
            "`pip install 'fakeredis[lua]'`, or name a Redis with --coordinator."
        )
    too_deep = len(gettempdir().encode()) > _MAX_TEMP_PATH_BYTES
    folder = TemporaryDirectory(prefix="chat-worker-", dir="/tmp" if too_deep else None)  # mode 0700
    path = f"{folder.name}/queue"
    command = [sys.executable, "-P", str(_MAIN), path, program or ""]
    with folder, TemporaryFile() as output:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
        try:
            await _wait_until_open(path, process, output)
            yield f"unix://{quote(path)}" + ("" if program else "?script_flags=no")
        finally:
            await _stop(process)


def _find_server() -> str | None:
    for program in filter(None, map(shutil.which, ("redis-server", "valkey-server"))):
        with suppress(OSError, subprocess.TimeoutExpired):
            banner = subprocess.run([program, "--version"], capture_output=True, timeout=START_TIMEOUT).stdout
            version = re.search(rb"v=(\d+)", banner)
            if version and int(version[1]) >= 7:
                return program
    return None


async def _wait_until_open(path: str, process: asyncio.subprocess.Process, output: IO[bytes]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(START_TIMEOUT):
            while process.returncode is None:
                with suppress(FileNotFoundError, ConnectionError):
                    _, connection = await asyncio.open_unix_connection(path)
                    connection.close()
                    return
                await asyncio.sleep(0.01)
    output.seek(0)
    last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise ConfigError(f"The embedded queue did not start. {last_line}".strip())


async def _stop(process: asyncio.subprocess.Process) -> None:
    try:
        await asyncio.wait_for(process.communicate(b""), STOP_TIMEOUT)  # closes its standard input
    except TimeoutError:
        process.terminate()
