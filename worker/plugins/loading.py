"""Opens what the operator named, and nothing else. A kind of plugin is imported only if it is used."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from worker.errors import ConfigError
from worker.net.policy import Policy
from worker.plugins.sources import Plugin, Source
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

        plugins = [await load(source) for source in sources]
        discovery = None
        if policy.allows_some_url:
            from worker.plugins.openapi.discovery import Discovery

            discovery = Discovery(shared_web())
            stack.push_async_callback(discovery.close)
        yield LoadedToolbox(plugins, discovery, by_url=by_url)
