"""The `chat-worker` command."""

import sys

from worker.launch.entry import as_main


def main() -> None:
    with as_main():
        from worker.cli.app import COMMANDS, build_app

        named = [word for word in sys.argv[1:2] if word in COMMANDS]
        build_app(named or COMMANDS)(prog_name="chat-worker")
