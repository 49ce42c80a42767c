"""The `chat-worker` command."""

import gc
import sys

from worker.launch.entry import as_main


def main() -> None:
    with as_main():
        gc.disable()  # What the imports make is there to stay, so looking through it is wasted.
        from worker.cli.app import COMMANDS, build_app

        named = [word for word in sys.argv[1:2] if word in COMMANDS]
        app = build_app(named or COMMANDS)
        gc.freeze()
        gc.enable()
        app(prog_name="chat-worker")
