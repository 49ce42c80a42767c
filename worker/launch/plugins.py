"""Loads the operator's tools and hooks."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from worker.errors import ConfigError
from worker.net.policy import Policy
from worker.plugins.loading import open_toolbox
from worker.plugins.sources import read_sources
from worker.plugins.toolbox import LoadedToolbox
from worker.settings import Settings


@asynccontextmanager
async def open_plugins(settings: Settings) -> AsyncIterator[LoadedToolbox]:
    """Set up what `--tools` names, and the hook of `--safety-url`. Raises `ConfigError`."""
    options = {name: _expanded(name, value) for name, value in settings.tool_option.items()}
    sources = read_sources(settings.tools, options)
    policy = Policy(settings.allow_plugin_url, settings.allow_plugin_network)
    async with open_toolbox(sources, policy, by_url=settings.is_open_assistant) as toolbox:
        if not settings.safety_url:
            yield toolbox
            return
        from worker.coordinators.oasst.safety import SafetyHook

        async with SafetyHook(settings.safety_url) as safety:
            # First, since the prompt that it reports is stored for the end user to see.
            toolbox.hooks = replace(toolbox.hooks, before_prompt=[safety, *toolbox.hooks.before_prompt])
            yield toolbox


def _expanded(option: str, value: str) -> str:
    """An option's value, with each `${NAME}` replaced by that environment variable."""

    def look_up(reference: re.Match[str]) -> str:
        if not (found := os.environ.get(reference[1])):
            raise ConfigError(f"--tool-option {option}: the variable {reference[1]} is not set.")
        return found

    return re.sub(r"\$\{(\w+)\}", look_up, value)
