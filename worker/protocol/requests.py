"""A request for a reply."""

from typing import Annotated, Self

from pydantic import (
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from worker.protocol.messages import Message
from worker.protocol.options import WorkParameters
from worker.protocol.values import JsonObject, Name, StoredModel, Text

Input = Annotated[
    Annotated[Text, Field(min_length=1), Tag("<prompt>")]
    | Annotated[list[Message], Field(min_length=1), Tag("<chat>")],
    Discriminator(lambda value: "<prompt>" if isinstance(value, str) else "<chat>"),
]


class WorkRequest(StoredModel):
    id: Name
    input: Input
    """A chat, or a raw prompt that reaches the model as it is."""
    parameters: WorkParameters = WorkParameters()
    tenant: Name = "default"
    user: Name | None = None
    metadata: JsonObject = {}
    """The caller's own data. Hooks and tools see it; the model never does."""
    trace: dict[Name, Text] = {}
    """The caller's trace context, as W3C headers."""

    @model_validator(mode="after")
    def _has_something_to_answer(self) -> Self:
        if not isinstance(self.input, str) and all(message.role == "system" for message in self.input):
            raise ValueError("input: a chat needs a message besides the system prompt")
        return self
