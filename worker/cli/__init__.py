"""The `chat-worker` command."""

import gc
import sys

from worker.launch.entry import as_main


def main() -> None:
    with as_main():
        from worker.cli.app import COMMANDS, build_app

        named = [word for word in sys.argv[1:2] if word in COMMANDS]
        app = build_app(named or COMMANDS)
        gc.freeze()  # What the imports made is there to stay, so looking through it again is wasted.
        app(prog_name="chat-worker")
