"""How each of our processes begins and ends. This module imports little, so it can come first."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from worker._util.terminal_text import printable
from worker.errors import ChatWorkerError, ConfigError

BAD_CONFIGURATION = 2
"""The exit status that says that starting again will not help."""


@contextmanager
def as_main() -> Iterator[None]:
    """Wraps a process's main function, and turns our errors into one line and an exit status."""
    # We make few cycles. At the default of 700, looking for them slows start-up and pauses every stream.
    gc.set_threshold(50_000)
    # Otherwise transformers greets every relay worker with a warning that torch is missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        yield
    except ChatWorkerError as error:
        print(printable(f"chat-worker: {error}"), file=sys.stderr)
        sys.exit(BAD_CONFIGURATION if isinstance(error, ConfigError) else 1)
    finally:
        # An engine that is still there was stopped while it loaded. Python would wait for its downloads.
        if any(thread.name == "engine" for thread in threading.enumerate()):
            _exit_at_once(sys.exception())


def _exit_at_once(ending: BaseException | None) -> None:
    """Ends the process with the status that `ending` would give it. A bug is left to print its traceback."""
    if ending is None or (isinstance(ending, SystemExit) and isinstance(ending.code, int)):
        sys.stdout.flush()
        os._exit(getattr(ending, "code", 0))
