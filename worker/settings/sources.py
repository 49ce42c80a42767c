"""Reads settings from files and variables, in the forms that people and their editors save."""

import codecs
import io
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from worker.errors import ConfigError, did_you_mean

PREFIX = "CHAT_WORKER_"
# Kubernetes sets these in every pod, for each Service whose name begins like ours.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP)(_\w+)?)")


class Given(NamedTuple):
    """A setting's value as it was written, before it is checked."""

    value: Any
    source: str
    """The flag, variable or key that gave the value, for error messages."""


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_text(path: Path) -> str:
    """Read a file in UTF-8 or UTF-16, with or without a byte order mark, and with any line ends."""
    try:
        data = path.expanduser().read_bytes()
        text = data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"Cannot read {path}: save it as UTF-8.") from None
    return re.sub("\r\n?", "\n", text)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None


def with_dotenv(environment: Mapping[str, str], path: Path) -> dict[str, str]:
    """The environment, with the variables of a `.env` file that it does not set itself."""
    if not path.is_file():
        return dict(environment)
    text = read_text(path)
    for line in parse_stream(io.StringIO(text)):
        if line.error or (line.key and line.value is None):
            written = line.original.string  # begins with the blank lines above it
            number = line.original.line + written.removesuffix(written.lstrip()).count("\n")
            raise ConfigError(f"{path}, line {number}: write NAME=VALUE.")
    taken = {name.upper() for name, value in environment.items() if value}
    added = {name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value}
    return {**environment, **{name: value for name, value in added.items() if name.upper() not in taken}}


def normalized(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that have a value, named in capitals, without the quotes that Docker leaves in."""
    variables = {
        name.upper(): re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip())
        for name, value in environment.items()
    }
    return {name: value for name, value in variables.items() if value}


def from_variables(variables: Mapping[str, str], names: Collection[str]) -> dict[str, Given]:
    """The settings among normalized variables. Raises `ConfigError` for our prefix on an unknown name."""
    given = {}
    for variable, value in variables.items():
        name = _as_name(variable)
        if not variable.startswith(PREFIX) or name == "config":
            continue
        if _SERVICE_LINK.fullmatch(variable) or (variable.endswith("_PORT") and value.startswith("tcp://")):
            continue
        if name not in names:
            advice = did_you_mean(name, names, spell=lambda known: PREFIX + known.upper())
            raise ConfigError(f"{variable} is not a setting{advice or '.'}")
        given[name] = Given(value, variable)
    return given


def from_toml(path: Path, names: Collection[str]) -> dict[str, Given]:
    """The settings in a TOML file, at its top or in a table named like the program."""
    table = read_toml(path)
    if len(table) == 1:
        inner = table.get("chat-worker", table.get("chat_worker"))
        table = inner if isinstance(inner, dict) else table
    given = {}
    for name, value in with_known_names(table, names, str(path)).items():
        value = value.strip() if isinstance(value, str) else value
        if value != "":
            given[name] = Given(value, f"{name} in {path}")
    return given


def with_known_names(table: Mapping[str, Any], names: Collection[str], place: str) -> dict[str, Any]:
    """A table with its keys spelled as in `names`. Raises `ConfigError` for an unknown or repeated key."""
    known: dict[str, Any] = {}
    for key, value in table.items():
        name = _as_name(key)
        if name in known:
            raise ConfigError(f"{place}: {name} is given twice.")
        if name not in names:
            if advice := did_you_mean(name, names):
                raise ConfigError(f"{place}: {key} is not a setting{advice}")
            # What resembles no name may be a secret, written where a name belongs.
            raise ConfigError(f"{place} has an unknown setting. It may have: {', '.join(names)}.")
        known[name] = value
    return known


def _as_name(key: str) -> str:
    return key.strip().lower().replace("-", "_").removeprefix(PREFIX.lower())
