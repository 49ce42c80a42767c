"""The `chat-worker` command."""

import gc
import os
import sys

from worker.errors import ChatWorkerError, ConfigError


def main() -> None:
    """Turns our errors into one line and an exit status."""
    # We make few cycles. At the default of 700, looking for them slows start-up and pauses every stream.
    gc.set_threshold(50_000)
    # Otherwise transformers greets every relay worker with a warning that torch is missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from worker.cli.app import app

    try:
        app(prog_name="chat-worker")
    except ChatWorkerError as error:
        print(f"chat-worker: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
