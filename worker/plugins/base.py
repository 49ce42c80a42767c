"""The seam between the reply pipeline and plugins."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from worker.protocol import JsonObject, Message, WorkRequest


@dataclass(frozen=True)
class PromptContext:
    request: WorkRequest
    input: str | list[Message]
    """The request's input, after earlier hooks."""
    render: Callable[[str | list[Message]], Awaitable[str]]
    """An input as the text that the model would read."""


@dataclass(frozen=True)
class Rewrite:
    input: str | list[Message]
    details: JsonObject = field(default_factory=dict)
    """Why, for the reply's reader."""


class PromptHook(Protocol):
    name: str

    async def before_prompt(self, context: PromptContext) -> Rewrite | None:
        """Replace the input, or leave it with `None`. Raising blocks the reply."""
        ...
