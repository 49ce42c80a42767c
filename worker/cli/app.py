"""Gathers the commands. Each is a function, or a group of them, in the module of its own name."""

from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from worker.cli.help import Command

COMMANDS = ("run", "chat", "gateway", "up", "status", "doctor", "tools")


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    """The program with these commands. Only their modules are imported, so that a worker starts quickly."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in commands:
        command = getattr(import_module(f"worker.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            for subcommand in command.registered_commands:
                subcommand.cls = Command
            app.add_typer(command, name=name)
        else:
            app.command(cls=Command)(command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("chat-worker"))
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A chat inference worker whose replies outlive it.

    To try it, run `chat-worker chat`, or `chat-worker up --workers 2` for a fleet with a page.
    """
