"""Gathers the commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from worker.cli import chat, doctor, gateway, run, status, tools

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
