"""Reads settings from files and variables, in the forms that people and their editors save."""

import codecs
import difflib
import io
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from worker.errors import ConfigError

PREFIX = "CHAT_WORKER_"
# Kubernetes sets these in every pod, for each Service whose name begins like ours.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP)(_\w+)?)")


class Given(NamedTuple):
    value: Any
    source: str
    """How to name it to the operator."""


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_text(path: Path) -> str:
    """With or without a byte order mark, in UTF-8 or UTF-16, and with any line ends."""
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
    """The environment, and what the file adds to it."""
    if not path.is_file():
        return dict(environment)
    text = read_text(path)
    for line in parse_stream(io.StringIO(text)):
        if line.error or (line.key and line.value is None):
            number = line.original.line + line.original.string.removesuffix(
                line.original.string.lstrip()
            ).count("\n")
            raise ConfigError(f"{path}, line {number}: write NAME=VALUE.")
    taken = {name.upper() for name, value in environment.items() if value}
    added = {name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value}
    return {**environment, **{name: value for name, value in added.items() if name.upper() not in taken}}


def normalized(environment: Mapping[str, str]) -> dict[str, str]:
    """Names in capitals, and no empty values. `docker --env-file` leaves quotes in, so they go too."""
    variables = {
        name.upper(): re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip())
        for name, value in environment.items()
    }
    return {name: value for name, value in variables.items() if value}


def from_variables(variables: Mapping[str, str], names: Collection[str]) -> dict[str, Given]:
    given = {}
    for variable, value in variables.items():
        name = variable.removeprefix(PREFIX).lower().replace("-", "_")
        if not variable.startswith(PREFIX) or name == "config":
            continue
        if _SERVICE_LINK.fullmatch(variable) or (variable.endswith("_PORT") and value.startswith("tcp://")):
            continue
        if name not in names:
            raise unknown_key(variable, name, names, spell=lambda known: PREFIX + known.upper())
        given[name] = Given(value, variable)
    return given


def from_toml(path: Path, names: Collection[str]) -> dict[str, Given]:
    table = read_toml(path)
    if len(table) == 1 and isinstance(inner := table.get("chat-worker", table.get("chat_worker")), dict):
        table = inner
    given: dict[str, Given] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_").removeprefix(PREFIX.lower())
        if name not in names:
            raise unknown_key(f"{key} in {path}", name, names)
        if name in given:
            raise ConfigError(f"{key} is given twice in {path}.")
        if (value := value.strip() if isinstance(value, str) else value) != "":
            given[name] = Given(value, f"{key} in {path}")
    return given


def unknown_key(
    source: str, name: str, names: Collection[str], *, spell: Callable[[str], str] = str
) -> ConfigError:
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    return ConfigError(
        f"{source} is not a setting." + (f" Did you mean {spell(nearest[0])}?" if nearest else "")
    )
