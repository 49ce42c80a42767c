"""`chat-worker chat`."""

import sys
from typing import Annotated

import typer

from worker.cli.flags import with_settings
from worker.cli.terminal import converse
from worker.errors import ConfigError
from worker.launch.process import run_async
from worker.settings import WORKER_GROUPS, Settings, groups

# Someone is watching, so a server that is down is reported soon, and only warnings are logged.
_DEFAULTS = {"startup_timeout": 5.0, "log_level": "warning"}


def register(app: typer.Typer) -> None:
    app.command()(chat)


@with_settings(groups.ChatSettings, groups.QueueSettings, *WORKER_GROUPS)
def chat(
    settings: Settings,
    text: Annotated[str | None, typer.Argument(help="One question, whose answer goes to stdout.")] = None,
    stay: Annotated[bool, typer.Option("--stay", help="On a terminal, go on chatting after TEXT.")] = False,
) -> None:
    """Chat in the terminal. Without --coordinator it brings its own queue and worker."""
    if settings.tool_choice == "required" and not settings.tools:
        raise ConfigError("--tool-choice required needs --tools.")
    on_terminal = sys.stdin.isatty()
    if text is None and not on_terminal:
        text = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    defaults = {name: value for name, value in _DEFAULTS.items() if name not in settings.model_fields_set}
    settings = settings.model_copy(update=defaults)
    run_async(converse(settings, text, interactive=on_terminal and (stay or text is None)), settings)
