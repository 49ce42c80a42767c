"""Makes a command's flags from groups of settings, so that each option is defined once."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from worker.cli.help import show_all_help
from worker.errors import ConfigError
from worker.settings import load_settings
from worker.settings.base import FromJson, Group
from worker.settings.sources import flag_of, with_dotenv
from worker.telemetry.logs import configure_logs

CommandFunction = Callable[..., None]
SecretFlag = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="One of the user's secrets. Repeatable.")
]

_CONFIG = typer.Option("--config", metavar="FILE", help="A TOML file of settings, named like the flags.")
_HELP_ALL = typer.Option("--help-all", hidden=True, is_eager=True, callback=show_all_help)


def parse_secrets(flags: list[str] | None) -> dict[str, str]:
    """A request's `secrets`, from the values of `--secret`. Raises `ConfigError`, which quotes no value."""
    if not all("=" in flag for flag in flags or []):
        raise ConfigError("--secret: write NAME=VALUE.")
    return dict(flag.split("=", 1) for flag in flags or [])


def with_settings(
    *groups: type[Group], old_names: bool = False
) -> Callable[[CommandFunction], CommandFunction]:
    """Give a command a flag for each setting in `groups`, `--config` and `--help-all`.

    The command's first parameter gets the `Settings`, and Typer reads any others as usual. With `old_names`,
    Open-Assistant's variables count too.
    """
    panels = [panel for group in groups for panel in group.groups()]
    flags = [_flag(name, field, panel) for panel in panels for name, field in panel.model_fields.items()]

    def decorate(command: CommandFunction) -> CommandFunction:
        def run(config: Path | None, help_all: None, **values: Any) -> None:
            configure_logs("info", as_json=False)
            # Libraries and plugins read their own variables, such as HF_TOKEN, so `.env` is for them too.
            os.environ.update(with_dotenv(os.environ, Path(".env")))
            given = {flag.name: values.pop(flag.name) for flag in flags}
            command(load_settings(given, os.environ, config=config, old_names=old_names), **values)

        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = [*own, _keyword("config", Annotated[Path | None, _CONFIG]), *flags]
        parameters.append(_keyword("help_all", Annotated[bool | None, _HELP_ALL]))
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def default_of(field: FieldInfo) -> str | None:
    """A setting's default as an operator would write it, or `None` if it is empty."""
    if field.default in (None, [], {}):
        return None
    return f"{field.default:g}" if isinstance(field.default, float) else str(field.default).lower()


def _flag(name: str, field: FieldInfo, group: type[Group]) -> inspect.Parameter:
    """A setting as a parameter for Typer. Its value stays text, and is checked with the other sources'."""
    flag, default = flag_of(name), default_of(field)
    is_repeatable = get_origin(field.annotation) in (list, dict) and FromJson not in field.metadata
    kind: Any = list[str] if is_repeatable else str
    if field.annotation is bool:
        kind, flag = bool, f"{flag}/--no-{flag[2:]}"
    option = typer.Option(
        flag,
        help=" ".join((field.description or "").split()) + (f" Default: {default}." if default else ""),
        metavar="" if kind is bool else "VALUE",
        show_default=False,
        rich_help_panel=group.model_config["title"],
    )
    return _keyword(name, Annotated[kind | None, option])


def _keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
