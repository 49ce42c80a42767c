"""`chat-worker chat`: the command's arguments. The chat itself is in `terminal`."""

import sys
from typing import Annotated

import typer

from worker.cli.flags import SecretFlag, parse_secrets, with_settings
from worker.cli.terminal import converse
from worker.errors import ConfigError
from worker.launch.process import run_async
from worker.settings import Settings, WorkerSettings, groups


@with_settings(groups.ChatSettings, WorkerSettings)
def chat(
    settings: Settings,
    text: Annotated[str | None, typer.Argument(help="One question, whose answer goes to stdout.")] = None,
    stay: Annotated[bool, typer.Option("--stay", help="On a terminal, go on chatting after TEXT.")] = False,
    secret: SecretFlag = None,
) -> None:
    """Chat in the terminal. Without --coordinator it brings its own queue and worker."""
    if settings.tool_choice == "required" and not settings.tools:
        raise ConfigError("--tool-choice required needs --tools.")
    secrets = parse_secrets(secret)
    on_terminal = sys.stdin.isatty()
    if text is None and not on_terminal:
        text = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    # Someone is watching, so a server that is down is reported soon, and only warnings are logged.
    settings = settings.with_defaults(log_level="warning")
    if settings.coordinator is None:
        settings = settings.with_defaults(startup_timeout=5.0)
    interactive = on_terminal and (stay or text is None)
    run_async(converse(settings, text, secrets, interactive=interactive), settings)
