"""A chat on the terminal. Answers go to stdout, and everything else to stderr."""

from worker.cli.terminal.conversation import converse
from worker.cli.terminal.printing import ReplyPrinter

__all__ = ["ReplyPrinter", "converse"]
