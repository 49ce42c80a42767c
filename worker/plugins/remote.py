"""What OpenAPI and MCP plugins share."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn, Protocol

import jsonschema_rs

from worker.errors import ToolError
from worker.plugins.base import Tool
from worker.plugins.decorators import as_tool_name, unused_name
from worker.plugins.sources import Source
from worker.protocol import JsonObject
from worker.protocol.argument_check import ArgumentCheck

_SHARED_OPTIONS = ("only", "prefix", "timeout", "idempotent", "approval")
_SECRET = re.compile(r"\$\{secrets\.([^{}]+)\}")
_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1", "all", "always", "*"), True),
    **dict.fromkeys(("false", "no", "off", "0", "none", "never"), False),
}


class RemoteTool(Tool, Protocol):
    """A tool that a document or a server describes."""

    @property
    def own_name(self) -> str:
        """What it is called there, which may be no name for a tool."""

    @property
    def is_read_only(self) -> bool: ...


def has_secrets(template: str) -> bool:
    """Whether an option's value names one of a request's secrets, as `${secrets.NAME}`."""
    return bool(_SECRET.search(template))


def fill_secrets(template: str, secrets: Mapping[str, str]) -> str:
    """An option's value for one call. Raises `ToolError` if a secret is missing, or cannot be in a header."""

    def look_up(reference: re.Match[str]) -> str:
        name = reference[1]
        if not (value := secrets.get(name, "").strip()):
            raise ToolError(f"The call was not made: the request's secrets have none called {name}.")
        if not (value.isascii() and value.isprintable()):
            raise ToolError(
                f"The call was not made: the secret {name} has a character that HTTP cannot carry."
            )
        return value

    return _SECRET.sub(look_up, template)


def check_schema(schema: JsonObject) -> None:
    """Raise `ValueError` for a schema that would fail every reply that is offered its tool."""

    def refuse(uri: str) -> NoReturn:
        raise LookupError("a schema may refer only to itself")

    try:
        jsonschema_rs.validator_for(schema, retriever=refuse)
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(str(error)) from None
    ArgumentCheck(schema)  # A reply's own check refuses some valid schemas too.


class RemoteOptions:
    """The options of an OpenAPI or MCP plugin. Raises `ConfigError` for a bad one.

    `own` are the options of one kind only. One such as `header.NAME` stands for a whole family.
    """

    def __init__(self, source: Source, *own: str) -> None:
        self._source = source
        families = tuple(option.removesuffix("NAME") for option in own if option.endswith(".NAME"))
        source.check_options([*_SHARED_OPTIONS, *own], families)
        self.only, self._idempotent = self._names("only"), self._names("idempotent")
        self._left_out: set[str] = set()
        for option, value in source.options.items():
            if has_secrets(value) and not (option == "key" or option.startswith(("header.", "query."))):
                raise source.error(f"its {option} cannot hold a request's secret. Only HTTP credentials can.")
        if self._names("approval") == []:
            raise source.error("its approval is true, false, writes, or names of tools.")
        try:
            self._timeout = float(source.options.get("timeout", 30))
        except ValueError:
            self._timeout = math.nan
        if not 0 < self._timeout < math.inf:
            raise source.error("its timeout is a positive number of seconds.")

    def family(self, name: str) -> dict[str, str]:
        """The options that are called `name.KEY`, by their keys."""
        options, start = self._source.options, f"{name}."
        return {option.removeprefix(start): options[option] for option in options if option.startswith(start)}

    def switch(self, option: str, *, default: bool) -> bool:
        """An option that is true or false."""
        value = _SWITCHES.get(self._source.options.get(option, str(default)).strip().lower())
        if value is None:
            raise self._source.error(f"its {option} is true or false.")
        return value

    def wants(self, name: str) -> bool:
        return self.only is None or name in self.only or self._prefix + name in self.only

    def leave_out(self, name: str, reason: str) -> None:
        """Warn of a tool that cannot be offered. `reason` ends with the remedy."""
        self._left_out.add(name)
        if self.wants(name):
            self._source.warn(f"leaves out {name}: {reason}")

    def apply(self, tools: Sequence[RemoteTool]) -> list[Tool]:
        """Keep the tools that are wanted, and set their names and how they run by the options."""
        chosen = tools if self.only is None else self._called(self.only, tools)
        if not chosen:
            raise self._source.unusable("it has no tool that can be used.")
        asking = {tool.spec.name for tool in self._needing_approval(tools)}
        repeatable = {tool.spec.name for tool in self._called(self._idempotent or [], tools)}
        names: set[str] = set()
        for tool in chosen:
            spec = tool.spec
            # A prefix can push what told two long names apart past the limit.
            name = unused_name(as_tool_name(self._prefix + spec.name), names.__contains__)
            names.add(name)
            changes = {
                "name": name,
                "timeout": self._timeout,
                "idempotent": spec.idempotent if self._idempotent is None else spec.name in repeatable,
                "approval": spec.name in asking,
            }
            tool.spec = spec.model_copy(update=changes)
        return list(chosen)

    @property
    def _prefix(self) -> str:
        return self._source.options.get("prefix", "")

    def _needing_approval(self, tools: Sequence[RemoteTool]) -> Sequence[RemoteTool]:
        word = self._source.options.get("approval", "false").strip().lower()
        if word in _SWITCHES:
            return tools if _SWITCHES[word] else []
        if word == "writes":
            return [tool for tool in tools if not tool.is_read_only]
        names = self._names("approval") or []
        # Where a name could mean two tools, both ask.
        return [*self._called(names, tools), *(tool for tool in tools if tool.own_name in names)]

    def _called(self, names: list[str], tools: Sequence[RemoteTool]) -> list[RemoteTool]:
        """The tools that an option names: with or without the prefix, or else by their own names."""
        found = set()
        for name in names:
            spellings = (name, name.removeprefix(self._prefix))
            matches = [tool for tool in tools if tool.spec.name == name]
            matches = matches or [tool for tool in tools if {tool.spec.name, tool.own_name} & {*spellings}]
            if not matches and self._left_out.isdisjoint(spellings):
                remedy = " List a tool under its own server, as --tool-option SERVER.OPTION=NAMES."
                raise self._source.error(
                    f"it has no tool called {name}.{remedy if self._source.group else ''}"
                )
            found |= {tool.spec.name for tool in matches}
        return [tool for tool in tools if tool.spec.name in found]

    def _names(self, option: str) -> list[str] | None:
        """An option's list of names, written between commas or as a list in a TOML file."""
        if (text := self._source.options.get(option)) is None:
            return None
        with suppress(ValueError):
            if isinstance(names := json.loads(text), list):
                return list(map(str, names))
        return [name.strip() for name in text.split(",") if name.strip()]
