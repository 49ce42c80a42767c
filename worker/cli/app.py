"""Gathers the commands, and turns our errors into one line and an exit status."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from worker.cli import chat, doctor, gateway, run, status, tools
from worker.errors import ChatWorkerError, ConfigError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
# Each module imports what its commands need only when they run, so that a worker starts quickly.
for module in (run, chat, gateway, status, doctor, tools):
    module.register(app)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("chat-worker"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A chat inference worker whose replies outlive it."""


def main() -> None:
    # Otherwise transformers greets every relay worker with a warning that torch is missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="chat-worker")
    except ChatWorkerError as error:
        print(f"chat-worker: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
