"""Opens what the operator named, and nothing else. A kind of plugin is imported only if it is used."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from typing import TYPE_CHECKING

from loguru import logger

from worker.errors import ConfigError
from worker.net.policy import Policy
from worker.plugins.decorators import as_tool_name, unused_name
from worker.plugins.sources import Plugin, Source, UnusablePlugin
from worker.plugins.toolbox import LoadedToolbox

if TYPE_CHECKING:
    from aiohttp.abc import AbstractResolver

    from worker.net.web import Web


@asynccontextmanager
async def open_toolbox(
    sources: Sequence[Source],
    policy: Policy | None = None,
    *,
    by_url: bool = False,
    resolver: "AbstractResolver | None" = None,
) -> AsyncIterator[LoadedToolbox]:
    """Set plugins up in order, and tear them down in reverse. Raises `ConfigError`."""
    policy = policy or Policy()
    async with AsyncExitStack() as stack:

        @cache
        def shared_web() -> "Web":
            from worker.net.web import Web

            web = Web(policy, resolver)
            stack.push_async_callback(web.close)
            return web

        async def load(source: Source) -> Plugin:
            if source.kind == "openapi":
                from worker.plugins.openapi.configured import load_api

                return await load_api(source, shared_web())
            if source.kind == "mcp":
                if find_spec("mcp") is None:
                    raise ConfigError.missing_extra(f"The plugin {source.name}", "mcp")
                from worker.plugins.mcp.tools import open_mcp

                return await stack.enter_async_context(open_mcp(source))
            from worker.plugins.python.modules import open_python

            return await stack.enter_async_context(open_python(source))

        plugins: list[Plugin] = []
        expanded = [each for source in sources for each in source.expand()]
        for group, members in groupby(expanded, lambda source: source.group):
            if group is None:
                plugins += [await load(source) for source in members]
            else:
                plugins += await _load_group(group, [load(source) for source in members])
        _rename_clashes(plugins)
        discovery = None
        if policy.allows_some_url:
            from worker.plugins.openapi.discovery import Discovery

            discovery = Discovery(shared_web())
            stack.push_async_callback(discovery.close)
        yield LoadedToolbox(plugins, discovery, by_url=by_url)


async def _load_group(group: str, loads: list[Awaitable[Plugin]]) -> list[Plugin]:
    """Start the servers of one file together. As in a desktop client, one that fails leaves the others."""
    plugins = []
    for outcome in await asyncio.gather(*loads, return_exceptions=True):
        if isinstance(outcome, UnusablePlugin):
            logger.warning("{} It is left out until the worker starts again.", outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
        elif outcome.tools:
            plugins.append(outcome)
    if not plugins:
        raise ConfigError(
            f"The plugin {group}: each server in its file is disabled, or left out as logged above."
        )
    return plugins


def _rename_clashes(plugins: list[Plugin]) -> None:
    """Put its server's name before each tool from an `mcpServers` file whose name another tool has too."""
    counts = Counter(tool.spec.name for plugin in plugins for tool in plugin.tools)
    for plugin in (plugin for plugin in plugins if plugin.source.group):
        source = plugin.source
        for tool in (tool for tool in plugin.tools if counts[tool.spec.name] > 1):
            name = unused_name(as_tool_name(f"{source.name}_{tool.spec.name}"), counts.__contains__)
            counts[name] = 1
            remedy = f"To fix its name, give --tool-option {source.name}.prefix=TEXT"
            source.warn(
                f"offers {tool.spec.name} as {name}, since another plugin has that name too. {remedy}"
            )
            tool.spec = tool.spec.model_copy(update={"name": name})
