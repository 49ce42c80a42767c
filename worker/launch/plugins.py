"""Loads the operator's tools and hooks."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from loguru import logger

from worker.errors import ConfigError
from worker.plugins.base import Hooks, Toolbox
from worker.plugins.loading import open_toolbox
from worker.plugins.openapi.policy import Policy
from worker.plugins.sources import read_sources
from worker.plugins.toolbox import LoadedToolbox
from worker.settings import Settings


@dataclass(frozen=True)
class LoadedPlugins:
    toolbox: Toolbox
    tool_names: tuple[str, ...]
    hooks: Hooks


@asynccontextmanager
async def open_plugins(settings: Settings) -> AsyncIterator[LoadedPlugins]:
    async with AsyncExitStack() as stack:
        toolbox = await stack.enter_async_context(toolbox_of(settings))
        hooks = toolbox.hooks
        if settings.safety_url:
            from worker.coordinators.oasst.safety import SafetyHook

            safety = await stack.enter_async_context(SafetyHook(settings.safety_url))
            # First, since the prompt that it reports is stored for the end user to see.
            hooks = replace(hooks, before_prompt=[safety, *hooks.before_prompt])
        if toolbox.tools:
            logger.info("Tools: {}", ", ".join(toolbox.tools))
        yield LoadedPlugins(toolbox, tuple(toolbox.tools), hooks)


def toolbox_of(settings: Settings) -> AbstractAsyncContextManager[LoadedToolbox]:
    options = {name: _expanded(name, value) for name, value in settings.tool_option.items()}
    policy = Policy(settings.allow_plugin_url, settings.allow_plugin_network)
    return open_toolbox(read_sources(settings.tools, options), policy, by_url=settings.is_open_assistant)


def _expanded(option: str, value: str) -> str:
    def look_up(reference: re.Match[str]) -> str:
        if not (found := os.environ.get(reference[1])):
            raise ConfigError(f"--tool-option {option}: the variable {reference[1]} is not set.")
        return found

    return re.sub(r"\$\{(\w+)\}", look_up, value)
