"""The interface between the reply pipeline and whatever makes tokens."""

from collections.abc import AsyncGenerator
from typing import Protocol, Self

from worker.interface import (
    BackendOptions,
    BackendSettings,
    Capabilities,
    GenerateStreamRequest,
    GenerateStreamResponse,
)

__all__ = ["Backend", "BackendOptions", "BackendSettings"]


class Backend(Protocol):
    """A source of tokens: a model, or a server that runs one. Subclass it for empty `async with` methods."""

    async def ready(self) -> Capabilities:
        """Check once that it can serve. Called at start and then every second, so keep it cheap.

        The fingerprint has to be that of the model which would answer now, so that a change is noticed.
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
