"""All of a worker's tools and hooks, and which tools one request gets."""

from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from typing import Any

from loguru import logger
from yarl import URL

from worker.errors import ConfigError, UnknownTool
from worker.net.endpoint import printable
from worker.plugins.base import Hooks, SelectedTools, Tool
from worker.plugins.decorators import unused_name
from worker.plugins.sources import Plugin
from worker.protocol import WorkRequest

MAX_URLS = 8
"""How many plugins of its own one request may bring."""

Discover = Callable[[Sequence[str]], Awaitable[Sequence[Sequence[Tool] | None]]]
"""The tools behind each of an end user's URLs, or `None` for one that is not allowed or does not load."""


class LoadedToolbox:
    """The tools and hooks of the plugins that are loaded. Raises `ConfigError` if two tools share a name.

    With `by_url`, a request's entry that has the URL or name of one of the operator's plugins gets that
    plugin. Only Open-Assistant needs this, since it names no tools. Elsewhere it would be a way around a
    key's limits.
    """

    def __init__(
        self, plugins: Sequence[Plugin], discover: Discover | None = None, *, by_url: bool = False
    ) -> None:
        self.plugins = plugins
        self.tools: dict[str, Tool] = {}
        self._discover = discover
        self._by_url: dict[str, list[Tool]] = {}
        owners: dict[str, str] = {}
        for plugin in plugins:
            source = plugin.source
            for tool in plugin.tools:
                if (name := tool.spec.name) in owners:
                    raise ConfigError(
                        f"Two tools are called {name}, in {owners[name]} and in {source.name}. Rename one, "
                        "or give an OpenAPI or MCP plugin the option prefix."
                    )
                self.tools[name], owners[name] = tool, source.name
            if by_url:
                for url in (source.name, source.target) if source.is_url else (source.name,):
                    self._by_url.setdefault(url, []).extend(plugin.tools)
        by_stage: dict[str, list[Any]] = {}
        for plugin in plugins:
            for stage, hook in plugin.hooks:
                by_stage.setdefault(stage, []).append(hook)
        self.hooks = Hooks(**by_stage)
        self._by_name = self.names_by_plugin() | {name: [name] for name in self.tools}
        """What each name in a request's `plugins` stands for. A tool's own name comes before a plugin's."""

    def names_by_plugin(self) -> dict[str, list[str]]:
        """The names of the tools, by the name of their plugin, and of its `mcpServers` file."""
        names: dict[str, list[str]] = {}
        own = [(plugin.source.name, plugin) for plugin in self.plugins]
        groups = [(plugin.source.group, plugin) for plugin in self.plugins]
        taken = {name for name, _ in own}
        for name, plugin in (*(group for group in groups if group[0] not in taken), *own):
            if name is not None:
                names.setdefault(name, []).extend(tool.spec.name for tool in plugin.tools)
        return names

    async def select(self, request: WorkRequest) -> SelectedTools:
        chosen, urls = self._named(request)
        for plugin in self.plugins:
            first = next((tool for tool in plugin.tools if tool.spec.name in chosen), None)
            if plugin.instructions and first is not None:  # A prompt has no other place for them.
                description = f"{first.spec.description}\n\n{plugin.instructions}".strip()
                chosen[first.spec.name] = _changed(first, description=description)
        for wanted in request.parameters.require_approval:
            for name in chosen.keys() & self._by_name.get(wanted, ()):
                chosen[name] = _changed(chosen[name], approval=True)
        if not urls:
            return SelectedTools(chosen)
        if self._discover is None:
            logger.warning(
                "A request's plugin {!r} is left out. Load it with --tools, or pass --allow-plugin-url.",
                _shown(urls[0]),
            )
            return SelectedTools(chosen, incomplete=True)
        if len(urls) > MAX_URLS:
            logger.warning("A request's plugins after the first {} are left out.", MAX_URLS)

        found = await self._discover(urls[:MAX_URLS])
        # Hooks know a tool by its name, so an end user's tool never takes the name of an operator's.
        taken = {*self.tools, *(tool.name for tool in request.parameters.tools)}
        for tool in (tool for tools in found for tool in tools or ()):
            name = unused_name(tool.spec.name, taken.__contains__)
            taken.add(name)
            chosen[name] = _changed(tool, name=name)
        return SelectedTools(chosen, incomplete=len(urls) > MAX_URLS or None in found)

    def _named(self, request: WorkRequest) -> tuple[dict[str, Tool], list[str]]:
        """The operator's tools that a request names, and the URLs of the plugins that it brings."""
        chosen: dict[str, Tool] = {}
        urls = []
        for wanted in request.parameters.plugins:
            if isinstance(wanted, str):
                if not self._by_name.get(wanted):
                    raise UnknownTool(f"this worker has no tool called {wanted[:64]}", field="plugins")
                chosen |= {name: self.tools[name] for name in self._by_name[wanted]}
            elif wanted.enabled and wanted.url in self._by_url:
                chosen |= {tool.spec.name: tool for tool in self._by_url[wanted.url]}
            elif wanted.enabled and wanted.url not in urls:
                urls.append(wanted.url)
        return chosen, urls


def _changed(tool: Tool, **changes: object) -> Tool:
    """A copy with changes to its spec. Other replies share the tool itself."""
    changed = copy(tool)
    changed.spec = tool.spec.model_copy(update=changes)
    return changed


def _shown(url: str) -> str:
    """An end user's URL for the log, without what may be a credential."""
    try:
        return printable(URL(url[:2048]))[:200]
    except ValueError:
        return ""
