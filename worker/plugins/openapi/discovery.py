"""OpenAPI plugins that end users name. They get no credentials, and tight limits."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from loguru import logger
from yarl import URL

from worker._util.background import Background
from worker.errors import ToolError
from worker.net.endpoint import printable
from worker.net.web import AddressRefused, Web
from worker.plugins.base import Tool
from worker.plugins.openapi.api import Description, LoadLimits
from worker.plugins.openapi.operations import Rules
from worker.telemetry.logs import log_exception

LIMITS = LoadLimits(seconds=10, bytes=2**20, documents=8, effort=200_000, operations=64)
MAX_URL_CHARS = 2048
MAX_CACHED_PLUGINS = 64
CACHE_SECONDS = 300.0
FAILURE_CACHE_SECONDS = 5.0


@dataclass
class _Cached:
    """The loading of one plugin, which gives its tools, or `None` if it failed."""

    loading: asyncio.Task[Sequence[Tool] | None]
    since: float

    @property
    def is_stale(self) -> bool:
        if not self.loading.done():
            return False
        lifetime = CACHE_SECONDS if self.loading.result() else FAILURE_CACHE_SECONDS
        return time.monotonic() - self.since > lifetime


class Discovery:
    """Loads and caches the plugins that requests name by URL.

    An entry's `plugin_config` is never read: it is the end user's word, and could name any server.
    """

    def __init__(self, web: Web) -> None:
        self._web = web
        self._cache: dict[str, _Cached] = {}
        self._background = Background()

    async def close(self) -> None:
        await self._background.stop()

    async def __call__(self, urls: Sequence[str]) -> list[Sequence[Tool] | None]:
        loading = [self._loading(url[: MAX_URL_CHARS + 1]) for url in urls]
        # Shielded, since other replies may be waiting for the same description.
        return await asyncio.gather(*map(asyncio.shield, loading))

    def _loading(self, url: str) -> asyncio.Task[Sequence[Tool] | None]:
        cached = self._cache.pop(url, None)
        if cached is None or cached.is_stale:
            cached = _Cached(self._background.start(self._load(url)), time.monotonic())
        self._cache[url] = cached  # The end of the dict is the most recently used.
        if len(self._cache) > MAX_CACHED_PLUGINS:
            del self._cache[next(iter(self._cache))]
        return cached.loading

    async def _load(self, text: str) -> Sequence[Tool] | None:
        try:
            url = URL(text)
            shown = printable(url)[:200]
        except ValueError:
            url, shown = URL(), ""
        try:
            if len(text) > MAX_URL_CHARS:
                raise ToolError("Its URL is too long.")
            description = Description(self._web, LIMITS)
            await description.fetch(url, self._web.policy.allows_url)
            operations = await description.operations(Rules(patterns=False))
            if skipped := description.skipped:  # In one line, since a stranger chooses how many there are.
                logger.warning(
                    "A request's plugin {!r} leaves out {} of its operations, such as {}: {}",
                    shown,
                    len(skipped),
                    *next(iter(skipped.items())),
                )
            if not operations:
                raise ToolError("It has no operation that can be used.")
            return description.tools(operations)
        except ToolError as error:
            logger.warning(
                "A request's plugin {!r} is left out. {}{}", shown, error, self._remedy(url, error)
            )
        except Exception as error:
            log_exception("Loading a request's plugin failed", error)
        return None

    def _remedy(self, url: URL, error: ToolError) -> str:
        if isinstance(error, AddressRefused):
            return " --allow-plugin-network would allow it."
        return "" if self._web.policy.allows_url(url) else " --allow-plugin-url would allow it."
