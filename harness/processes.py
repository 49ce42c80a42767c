"""Real `chat-worker` processes.

async with worker(coordinator=redis.url, backend="lorem", backend_option=["delay=0.01"]) as process:
    ...                       # it is ready, and takes jobs
    process.signal(signal.SIGTERM)
    assert await process.wait() == 0
"""

import asyncio
import os
import re
import signal
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from harness.waiting import DEADLINE, soon, until

ROOT = Path(__file__).parents[1]
START_DEADLINE = 6 * DEADLINE  # It may have a model to download.
_OURS = re.compile("CHAT_WORKER_|OTEL_|BACKEND_URL|API_KEY|MODEL_CONFIG_NAME|INFERENCE_SERVER", re.IGNORECASE)


def as_flags(settings):
    """`backend_url=["a", "b"], trust_remote_code=True` as a command line. `None` is left out."""
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            flags += [f"--{flag}={item}" for item in (value if isinstance(value, list | tuple) else [value])]
    return flags


def clean_environment(extra=None):
    return {name: value for name, value in os.environ.items() if not _OURS.match(name)} | (extra or {})


class Process:
    """Output goes to files, so a process never waits for a test to read it."""

    def __init__(self, process, folder):
        self._process = process
        self._folder = folder
        self.pid = process.pid
        self.url = None

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text(errors="replace")

    @property
    def log(self):
        return (self._folder / "stderr").read_text(errors="replace")

    @property
    def returncode(self):
        return self._process.returncode

    def signal(self, number):
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def kill(self):
        self.signal(signal.SIGKILL)
        await self.wait()

    async def wait(self, *, deadline=DEADLINE):
        return await soon(self._process.wait(), deadline=deadline)

    async def says(self, pattern, *, deadline=DEADLINE):
        """Wait for a match in its output. Fails if it exits without one."""

        def search():
            has_exited = self.returncode is not None
            found = re.search(pattern, self.log + self.stdout)
            assert found or not has_exited, f"it exited with {self.returncode}:\n{self.log}"
            return found

        return await until(search, deadline=deadline)

    async def get(self, route):
        """The status and text of one of its HTTP routes."""
        async with aiohttp.ClientSession() as session, session.get(self.url + route) as response:
            return response.status, await response.text()

    async def listening(self):
        self.url = (await self.says(r"are at (http://[\d.]+:\d+)", deadline=START_DEADLINE))[1]

    async def ready(self):
        await self.listening()
        await self.says("Serving ", deadline=START_DEADLINE)

        async def is_ready():
            assert self.returncode is None, self.log
            with suppress(aiohttp.ClientError):
                return (await self.get("/ready"))[0] == 200

        await until(is_ready)


@asynccontextmanager
async def command(*arguments, env=None, cwd=None, stdin=None, **settings):
    """Any command, in an empty folder unless `cwd` is given. It is killed if it outlives the block."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
            started = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "worker", *map(str, arguments), *as_flags(settings)),
                env=clean_environment({"PYTHONPATH": str(ROOT), **(env or {})}),
                cwd=cwd or folder,
                stdin=asyncio.subprocess.DEVNULL if stdin is None else asyncio.subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
            )
        if stdin is not None:
            started.stdin.write(stdin.encode())
            started.stdin.close()
        process = Process(started, folder)
        try:
            yield process
        except Exception:
            print(f"--- log of {arguments[0]}, pid {process.pid}\n{process.log[-6000:]}", file=sys.stderr)
            raise
        finally:
            await process.kill()


@asynccontextmanager
async def worker(*, wait=True, **options):
    """`chat-worker run`, with probes on a free port. Without `wait`, await its `ready()` yourself."""
    async with command("run", **{"port": 0, **options}) as process:
        if wait:
            await process.ready()
        yield process


@dataclass(frozen=True)
class Outcome:
    returncode: int
    stdout: str
    stderr: str


async def run_to_end(*arguments, **options):
    async with command(*arguments, **options) as process:
        return Outcome(await process.wait(deadline=START_DEADLINE), process.stdout, process.log)
