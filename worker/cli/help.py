"""A command's help, which opens with examples and the few flags that most people need.

Most commands have dozens of settings. `--help` only names the others, and `--help-all` explains them too.
"""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:  # Every command imports this module, and only its help needs rich.
    from rich.console import Console

_MAX_WIDTH = 110
_INDENT = (0, 0, 0, 2)


class Guide(NamedTuple):
    """What a command's help opens with."""

    examples: tuple[str, ...]
    main_flags: str = ""


GUIDES = {
    "run": Guide(
        (
            "run --coordinator redis://localhost --model HuggingFaceTB/SmolLM2-360M-Instruct",
            "run --served-name chat --backend-url http://gpu-1:8000",
        ),
        "--model --backend-url --served-name --coordinator --concurrency --tools",
    ),
    "chat": Guide(
        (
            "chat",
            'chat --tools calculator --tool-choice required "What is 17*23?"',
            "chat --coordinator redis://localhost",
        ),
        "--model --backend-url --coordinator --system --max-tokens --tools --tool-choice",
    ),
    "gateway": Guide(
        ("gateway --coordinator redis://localhost", "gateway --host 0.0.0.0 --keys-file keys.toml"),
        "--coordinator --host --port --keys-file --model",
    ),
    "up": Guide(
        ("up --workers 2 --tools calculator", "up --backend-url http://localhost:11434/v1 --model qwen3"),
        "--workers --model --backend-url --tools --port",
    ),
    "status": Guide(("status --coordinator redis://localhost",), "--coordinator"),
    "doctor": Guide(
        ("doctor --coordinator redis://localhost --backend-url http://gpu-1:8000",),
        "--model --backend-url --coordinator --tools",
    ),
    "tools list": Guide(("tools list --tools my_tools.py",), "--tools --tool-option"),
    "tools call": Guide(
        ("""tools call --tools calculator calculator '{"expression": "17*23"}'""",), "--tools --tool-option"
    ),
}


class Command(TyperCommand):
    """A command with our help. Typer keeps the classes of contexts and parameters private, hence `Any`."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _print_help(ctx, explain_all=False)


def show_all_help(context: typer.Context, wanted: bool) -> None:
    if wanted:
        _print_help(context, explain_all=True)
        raise typer.Exit


def _print_help(context: Any, *, explain_all: bool) -> None:
    from rich.console import Console

    guide = GUIDES[context.command_path.partition(" ")[2]]
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = min(console.width, _MAX_WIDTH)
    main, groups = _sort_parameters(context.command.params, guide.main_flags.split())

    console.print(" ".join(context.command.help.split()))
    console.print("\nExamples", style="bold")
    for example in guide.examples:
        console.print(f"  chat-worker {example}", soft_wrap=True)
    for title, parameters in {"Main options": main, **(groups if explain_all else {})}.items():
        console.print(f"\n{title}", style="bold")
        _print_rows(console, [(_spelling(it), it.help or "") for it in parameters], "cyan")
    if not explain_all:
        console.print("\nMore options, which --help-all explains", style="bold")
        rows = [(title, " ".join(it.opts[0] for it in parameters)) for title, parameters in groups.items()]
        _print_rows(console, rows, "none")


def _sort_parameters(parameters: list[Any], main_flags: list[str]) -> tuple[list[Any], dict[str, list[Any]]]:
    """The command's own parameters with its main settings, and the other settings by their groups."""
    by_flag = {parameter.opts[0]: parameter for parameter in parameters if not parameter.hidden}
    main = [by_flag.pop(flag) for flag in main_flags]
    groups: defaultdict[str, list[Any]] = defaultdict(list)
    for parameter in by_flag.values():
        groups[parameter.rich_help_panel or ""].append(parameter)
    own = groups.pop("", [])
    arguments = [parameter for parameter in own if not parameter.opts[0].startswith("-")]
    return [*arguments, *main, *(parameter for parameter in own if parameter not in arguments)], groups


def _spelling(parameter: Any) -> str:
    flag: str = parameter.opts[0]
    if not flag.startswith("-"):
        return str(parameter.metavar or flag.upper())
    if parameter.is_flag:
        return ", ".join([flag, *parameter.secondary_opts])
    return f"{flag} {parameter.metavar or 'VALUE'}"


def _print_rows(console: "Console", rows: list[tuple[str, str]], style: str) -> None:
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(style=style, max_width=32, overflow="fold")
    table.add_column(overflow="fold")
    for name, meaning in rows:
        table.add_row(Text(name), Text(meaning))
    for line in console.render_lines(Padding(table, _INDENT)):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()  # A table fills its lines with spaces.
        console.print(text)
