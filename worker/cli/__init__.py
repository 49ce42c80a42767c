"""The `chat-worker` command."""

from worker.launch.entry import as_main


def main() -> None:
    with as_main():
        from worker.cli.app import app

        app(prog_name="chat-worker")
