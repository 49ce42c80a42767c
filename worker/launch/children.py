"""Runs workers as child processes, replaces those that die, and leaves none behind.

Each child runs this module. It ends when its standard input closes, which happens however the parent dies.
"""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic

from loguru import logger

from worker._util.background import Background
from worker.errors import ConfigError, FatalError
from worker.launch.entry import BAD_CONFIGURATION, as_main
from worker.launch.process import run_async
from worker.settings import Settings, load_settings
from worker.settings.sources import PREFIX

SHORT_LIFE = 60.0
MAX_EARLY_FAILURES = 5
FIRST_RESTART_DELAY = 0.25
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


class Children:
    """One worker for each of `environments`, which add to, and win over, `settings`."""

    def __init__(self, settings: Settings, environments: Sequence[Mapping[str, str]]) -> None:
        # The settings already hold what our own variables, `.env` and the TOML file said.
        inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(PREFIX)}
        given = settings.model_copy(update={"per_gpu": False}).as_environment()
        self._environments = [{**inherited, **given, **extra} for extra in environments]
        self._processes: set[asyncio.subprocess.Process] = set()
        self._draining = asyncio.Event()
        self._over = asyncio.Event()
        self._places = len(environments)

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self._processes}

    async def run(self) -> None:
        """Until drained. Cancelling it kills the workers.

        Raises `ConfigError` if one cannot run as it is set up, and `FatalError` if one keeps failing.
        """
        background = Background(on_failure=self._over.set)
        for environment in self._environments:
            background.start(self._keep_running(environment))
        try:
            await self._over.wait()
        finally:
            await background.stop()
        background.raise_failure()

    def drain(self) -> None:
        """Let the workers hand their replies over and exit. A second call kills them."""
        if self._draining.is_set():
            self._over.set()
        self._draining.set()
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.terminate()

    async def _keep_running(self, environment: Mapping[str, str]) -> None:
        failures = 0
        while not self._draining.is_set():
            started = monotonic()
            pid, status = await self._run_one(environment)
            if self._draining.is_set():
                break
            if status == BAD_CONFIGURATION:
                raise ConfigError("A worker cannot run as it is set up: see its message above.")
            # Any other signal is somebody's doing, and says nothing about whether a worker can start.
            has_failed = status > 0 or -status in _CRASHES
            failures = failures + 1 if has_failed and monotonic() - started < SHORT_LIFE else 0
            if failures == MAX_EARLY_FAILURES:
                raise FatalError(f"A worker failed {failures} times in a row: see its messages above.")
            ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            logger.warning("The worker with pid {} {}, and is being replaced", pid, ending)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._draining.wait(), FIRST_RESTART_DELAY * 2**failures)
        self._places -= 1
        if not self._places:
            self._over.set()

    async def _run_one(self, environment: Mapping[str, str]) -> tuple[int, int]:
        # In a session of its own, a worker gets Ctrl-C once, from us, and not from the terminal too.
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",
            "-m",
            __name__,
            env=environment,
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._processes.add(process)
        try:
            if self._draining.is_set():
                process.terminate()
            return process.pid, await process.wait()
        finally:
            self._processes.discard(process)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # and whatever its tools started
            await process.wait()


def _die_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)


def _be_a_worker() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with as_main():
        from worker.launch.serve import serve

        settings = load_settings({}, os.environ)
        run_async(serve(settings), settings)


if __name__ == "__main__":
    _be_a_worker()
