"""The servers in an `mcpServers` file, in the spellings of the clients that keep such files."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from dotenv import dotenv_values
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_VARIABLE = re.compile(r"\$\{(?:(env|input):)?([\w-]+)(?::-([^{}]*))?\}")


def _as_text(value: object) -> object:
    """A number or a switch as text, since a port or `true` is often written without quotes."""
    return str(value).lower() if isinstance(value, int | float) else value


def _without_nulls(value: object) -> object:
    return (
        {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value
    )


_Text = Annotated[str, BeforeValidator(_as_text)]
_Table = Annotated[dict[str, _Text], BeforeValidator(_without_nulls)]


class Entry(BaseModel):
    """One server's entry. Variables in it are not yet replaced."""

    model_config = ConfigDict(extra="allow")

    command: str | list[_Text] = ""
    args: list[_Text] = []
    env: _Table = Field({}, validation_alias=AliasChoices("env", "environment"))
    env_file: str = Field("", validation_alias="envFile")
    cwd: str = ""
    url: str = Field("", validation_alias=AliasChoices("httpUrl", "url", "serverUrl"))
    headers: _Table = {}
    transport: str = Field("", validation_alias=AliasChoices("type", "transport", "transportType"))
    disabled: bool = False
    enabled: bool = True
    include: list[str] = Field([], validation_alias=AliasChoices("includeTools", "allowedTools", "tools"))
    exclude: list[str] = Field([], validation_alias=AliasChoices("excludeTools", "disabledTools"))

    _drop_nulls = model_validator(mode="before")(_without_nulls)

    @property
    def ignored(self) -> list[str]:
        """The keys that say something which a worker does not act on."""
        labels = ("name", "description", "source", "version", "gallery")
        return [key for key, value in (self.model_extra or {}).items() if value and key not in labels]


class Variables:
    """Replaces the variables in the entries of the file at `path`. Methods raise `ValueError`."""

    def __init__(self, path: Path) -> None:
        folder = path.parent
        self.workspace = folder.parent if folder.name in (".vscode", ".cursor", ".gemini", ".roo") else folder
        """The folder in which the file's client would run its servers."""
        self._built_in = {
            "workspaceFolder": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
        }

    def replace(self, text: str) -> str:
        return _VARIABLE.sub(self._look_up, text)

    def replace_all(self, table: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
        """A table with its variables replaced. What is overridden is not read, so it cannot fail."""
        overridden = set(map(str.lower, overrides))
        own = {name: self.replace(value) for name, value in table.items() if name.lower() not in overridden}
        return {**own, **overrides}

    def path(self, text: str) -> Path:
        return self.workspace / Path(self.replace(text)).expanduser()

    def read_env_file(self, text: str) -> dict[str, str]:
        if not (path := self.path(text)).is_file():
            raise ValueError(f"its envFile {path} does not exist")
        values = dotenv_values(path, encoding="utf-8-sig")
        return {name: value for name, value in values.items() if value is not None}

    def _look_up(self, reference: re.Match[str]) -> str:
        kind, name, default = reference.groups()
        if kind == "input":
            raise ValueError(
                f"a worker cannot prompt for {reference[0]}. Write ${{VARIABLE}} there, and set that"
            )
        value = (None if kind else self._built_in.get(name)) or os.environ.get(name) or default
        if value is None:
            raise ValueError(f"the variable {name} is not set. Set it, or write ${{{name}:-DEFAULT}}")
        return value
