"""The `chat-worker` command."""

from worker.cli.app import main

__all__ = ["main"]
