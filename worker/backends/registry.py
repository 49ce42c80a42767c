"""From the operator's settings to a backend."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import entry_points

from loguru import logger
from yarl import URL

from worker.backends.base import Backend, BackendOptions
from worker.backends.pool import Pool
from worker.errors import ChatWorkerError, ConfigError
from worker.net.endpoint import printable

ENTRY_POINT_GROUP = "chat_worker.backends"

BackendFactory = Callable[[BackendOptions], Backend]


async def create_backend(kind: str | None, options: BackendOptions) -> Backend:
    """The backend, not yet entered. With no kind it is the local one, or whatever answers at the URLs.

    Raises `ConfigError`, or `BackendUnavailable` while no server is up to show its kind: call again then.
    """
    if kind is None:
        kind = await _detect(options) if options.urls else "local"
    factory = load_kind(kind)
    if len(options.urls) < 2:
        return factory(options)

    backends: dict[str, Backend] = {}
    for url in dict.fromkeys(options.urls):
        name = _printable(url)
        # URLs may differ only in a secret.
        backends[f"{name} ({len(backends) + 1})" if name in backends else name] = factory(
            replace(options, urls=(url,))
        )
    return Pool(backends)


def load_kind(kind: str) -> BackendFactory:
    """Imports this kind of backend, and no other."""
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if kind not in installed.names:
        raise ConfigError(
            f"There is no backend {kind!r}. Choose from {', '.join(sorted(installed.names))}. "
            "For vLLM, SGLang, llama.cpp and Ollama, use openai."
        )
    try:
        factory: BackendFactory = installed[kind].load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"The {kind} backend cannot be loaded: {error}.") from error
    return factory


async def _detect(options: BackendOptions) -> str:
    """The kind of the first server to show it. All are taken to be of that kind."""
    # Imported here to spare the local backend aiohttp.
    from worker.backends.remote.detect import detect_kind

    async def identify(url: str) -> tuple[str, str]:
        return url, await detect_kind(url, options)

    probes = [asyncio.create_task(identify(url)) for url in options.urls]
    problems: list[ChatWorkerError] = []
    try:
        for probe in asyncio.as_completed(probes):
            try:
                url, kind = await probe
            except ChatWorkerError as problem:
                problems.append(problem)
            else:
                logger.info("Found a server for --backend {} at {}.", kind, _printable(url))
                return kind
    finally:
        for task in probes:
            task.cancel()
        await asyncio.gather(*probes, return_exceptions=True)
    raise next((problem for problem in problems if isinstance(problem, ConfigError)), problems[0])


def _printable(url: str) -> str:
    try:
        return printable(URL(url.strip())).rstrip("/")
    except ValueError:
        raise ConfigError("A --backend-url is not a valid URL.") from None
