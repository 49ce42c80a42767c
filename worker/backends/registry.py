"""From the operator's settings to a backend."""

from collections.abc import Callable
from importlib.metadata import entry_points

from worker.backends.base import Backend, BackendOptions
from worker.errors import ConfigError

ENTRY_POINT_GROUP = "chat_worker.backends"

BackendFactory = Callable[[BackendOptions], Backend]


async def create_backend(kind: str | None, options: BackendOptions) -> Backend:
    """The backend, not yet entered. Raises `ConfigError`."""
    if kind is None and options.urls:
        raise ConfigError("Give --backend, to say what kind of server --backend-url is.")
    return load_kind(kind or "local")(options)


def load_kind(kind: str) -> BackendFactory:
    """Imports this kind of backend, and no other."""
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if kind not in installed.names:
        raise ConfigError(f"There is no backend {kind!r}. Choose from {', '.join(sorted(installed.names))}.")
    try:
        factory: BackendFactory = installed[kind].load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"The {kind} backend cannot be loaded: {error}.") from error
    return factory
