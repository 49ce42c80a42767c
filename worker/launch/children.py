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

from worker.errors import ChatWorkerError, ConfigError, FatalError
from worker.launch.entry import BAD_CONFIGURATION, as_main
from worker.launch.process import run_async
from worker.settings import Settings, load_settings
from worker.settings.sources import PREFIX

MAX_EARLY_SECONDS = 60.0
"""A worker that fails sooner than this after its start has failed early."""
MAX_EARLY_FAILURES = 5
FIRST_RESTART_DELAY = 0.25
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


class Children:
    """Supervises one worker process for each of `environments`, whose variables win over `settings`."""

    def __init__(self, settings: Settings, environments: Sequence[Mapping[str, str]]) -> None:
        # The settings already hold what our own variables, `.env` and the TOML file said.
        inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(PREFIX)}
        given = settings.model_copy(update={"per_gpu": False}).as_environment()
        self._environments = [{**inherited, **given, **extra} for extra in environments]
        self._processes: set[asyncio.subprocess.Process] = set()
        self._draining = asyncio.Event()

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self._processes}

    async def run(self) -> None:
        """Keep the workers running until they are drained. Cancelling this kills them.

        Raises `ConfigError` if one cannot run as it is set up, and `FatalError` if one keeps failing.
        """
        try:
            async with asyncio.TaskGroup() as group:
                for environment in self._environments:
                    group.create_task(self._keep_running(environment))
        except* ChatWorkerError as errors:
            raise errors.exceptions[0] from None

    def drain(self) -> None:
        """Let the workers hand their replies over and exit. A second call kills them."""
        number = signal.SIGKILL if self._draining.is_set() else signal.SIGTERM
        self._draining.set()
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.send_signal(number)

    def kill(self, pid: int) -> None:
        """End one worker at once, as a crash would. A pid that is no worker's is left alone."""
        for process in self._processes:
            if process.pid == pid:
                with suppress(ProcessLookupError):
                    process.kill()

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
            failures = failures + 1 if has_failed and monotonic() - started < MAX_EARLY_SECONDS else 0
            if failures == MAX_EARLY_FAILURES:
                raise FatalError(f"A worker failed {failures} times in a row: see its messages above.")
            ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            logger.warning("The worker with pid {} {}, and is being replaced", pid, ending)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._draining.wait(), FIRST_RESTART_DELAY * 2**failures)

    async def _run_one(self, environment: Mapping[str, str]) -> tuple[int, int]:
        """Run a worker to its end. Returns its pid and its exit status."""
        # In a session of its own, a worker gets Ctrl-C once, from us, and not from the terminal too.
        command = [sys.executable, "-P", "-m", __name__]
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=subprocess.PIPE, start_new_session=True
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


def _child_main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with as_main():
        from worker.launch.serve import serve

        settings = load_settings({}, os.environ)
        run_async(serve(settings), settings)


if __name__ == "__main__":
    _child_main()
