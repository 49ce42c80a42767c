"""What OpenAPI and MCP plugins share."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import jsonschema_rs

from worker.plugins.base import Tool
from worker.plugins.decorators import as_tool_name
from worker.plugins.sources import Source
from worker.protocol import JsonObject
from worker.protocol.argument_check import ArgumentCheck

_SHARED_OPTIONS = ("only", "prefix", "timeout", "idempotent")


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

    def wants(self, name: str) -> bool:
        return self.only is None or name in self.only

    def apply(self, tools: Sequence[Tool]) -> list[Tool]:
        """Keep the tools that are wanted, and set their names, timeouts and idempotence by the options."""
        names = [tool.spec.name for tool in tools]
        for name in (*(self.only or ()), *(self._idempotent or ())):
            if name not in names:
                raise self._source.error(f"it has no tool called {name}.")
        chosen = [tool for tool in tools if self.wants(tool.spec.name)]
        if not chosen:
            raise self._source.error("it has no tool that can be used.")
        for tool in chosen:
            spec = tool.spec
            changes = {
                "name": as_tool_name(self._source.options.get("prefix", "") + spec.name),
                "timeout": self._timeout,
                "idempotent": spec.idempotent if self._idempotent is None else spec.name in self._idempotent,
            }
            tool.spec = spec.model_copy(update=changes)
        return chosen

    def _names(self, option: str) -> list[str] | None:
        """An option's list of names, written between commas or as a list in a TOML file."""
        if (text := self._source.options.get(option)) is None:
            return None
        with suppress(ValueError):
            if isinstance(names := json.loads(text), list):
                return list(map(str, names))
        return [name.strip() for name in text.split(",") if name.strip()]
