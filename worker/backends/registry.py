"""Creates the backend that the operator's settings ask for."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import entry_points

from yarl import URL

from worker.backends.base import Backend, BackendOptions
from worker.backends.pool import Pool
from worker.errors import ConfigError
from worker.net.endpoint import printable

ENTRY_POINT_GROUP = "chat_worker.backends"

BackendFactory = Callable[[BackendOptions], Backend]


async def create_backend(kind: str | None, options: BackendOptions) -> Backend:
    """The backend, not yet entered. With no kind it is the local one, or whatever answers at the URLs.

    Raises `ConfigError`, or `BackendUnavailable` while no server is up to show its kind: call again then.
    """
    if kind is None and options.urls:
        # Imported here to spare the local backend aiohttp.
        from worker.backends.remote.detect import detect_kind

        kind = await detect_kind(options)
    factory = load_kind("local" if kind is None else kind)
    if len(options.urls) < 2:
        return factory(options)

    backends: dict[str, Backend] = {}
    for url in dict.fromkeys(options.urls):
        name = _printable(url)
        if name in backends:  # URLs may differ only in a secret.
            name = f"{name} ({len(backends) + 1})"
        backends[name] = factory(replace(options, urls=(url,)))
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


def _printable(url: str) -> str:
    try:
        return printable(URL(url.strip())).rstrip("/")
    except ValueError:
        raise ConfigError("A --backend-url is not a valid URL.") from None
