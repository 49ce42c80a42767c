"""The settings of tools and hooks."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from worker.settings.base import Group, Items, Pairs


def _flattened(value: Any, prefix: str = "") -> Any:
    """Join nested tables into dotted names, since TOML reads `weather.key = "..."` as a table in a table."""
    if not isinstance(value, dict):
        return value
    flat: dict[str, Any] = {}
    for name, item in value.items():
        if isinstance(item, dict):
            flat |= _flattened(item, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = json.dumps(item, default=str) if isinstance(item, list) else item
    return flat


class PluginSettings(Group, title="Tools"):
    """Which plugins load, their options, and what they may reach."""

    tools: Items = Field([], repr=False)
    """A plugin to load: an installed one such as calculator or clock, a module, a Python file, an OpenAPI
    document's file or URL, an mcpServers file, mcp:URL or mcp:COMMAND. NAME= in front names it.
    Repeatable."""
    tool_option: Annotated[Pairs, BeforeValidator(_flattened)] = Field({}, repr=False)
    """PLUGIN.OPTION=VALUE, where ${NAME} stands for an environment variable, and
    ${secrets.NAME} in an HTTP credential for one of the request's secrets. Repeatable."""
    max_result_chars: int = Field(8000, ge=100, le=2**22)
    """How much of a tool's result the model reads. A longer one is cut, and JSON stays valid."""
    allow_plugin_url: Items = Field([])
    """Let requests bring OpenAPI plugins of their own from under this URL, or from anywhere with *.
    Repeatable."""
    allow_plugin_network: Items = Field([])
    """A private address or network, such as 10.1.0.0/16, that OpenAPI plugins may reach. Repeatable."""
