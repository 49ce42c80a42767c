"""The seam between the reply pipeline and whatever makes tokens."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse
from worker.protocol import JsonObject


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """The operator's settings. A `chat_worker.backends` entry point is called with these."""

    model: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    max_context: int | None = None
    concurrency: int = 16
    settings: Mapping[str, str] = field(default_factory=dict)
    """`--backend-option NAME=VALUE`, for what only one kind of backend has. Refuse unknown names."""

    urls: tuple[str, ...] = ()
    route: str | None = None
    """Replaces the path of the streaming route."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    extra: JsonObject = field(default_factory=dict)
    """Sent with every request, under the job's own `extra`."""
    key: str | None = field(default=None, repr=False)
    basic_auth: tuple[str, str] | None = field(default=None, repr=False)

    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    """`int8` or `nf4`."""
    kv_memory: int | None = None
    """In bytes. `None` sizes the cache from free memory."""
    threads: int | None = None


class Backend(Protocol):
    """Subclass it for do-nothing `async with` methods."""

    async def ready(self) -> Capabilities:
        """Check once that it can serve. Called at start and then every second, so keep it cheap.

        Raises `BackendUnavailable` if waiting can help, `ConfigError` if the set-up is wrong, and
        `FatalError` if this process must be replaced.
        """
        ...

    def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        """Make one attempt, ending in a response with `details`.

        The caller owns retries, stop sequences and timeouts between tokens. Closing the generator,
        or cancelling its reader, must stop the work. Raises `BackendError`, `InvalidRequest`, `Refusal`
        or `FatalError`. If it refuses to continue a reply, it is asked for the whole reply again.
        """
        ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        return None
