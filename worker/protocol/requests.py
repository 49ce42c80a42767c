"""A request for a reply."""

from typing import Annotated

from pydantic import (
    Discriminator,
    Field,
    Tag,
)

from worker.protocol.messages import Message
from worker.protocol.options import WorkParameters
from worker.protocol.secrets import Secrets
from worker.protocol.values import JsonObject, Name, StoredModel, Text, Trait, declare

Input = Annotated[
    Annotated[Text, Field(min_length=1), Tag("<prompt>")]
    | Annotated[list[Message], Field(min_length=1), Tag("<chat>")],
    Discriminator(lambda value: "<prompt>" if isinstance(value, str) else "<chat>"),
]


class WorkRequest(StoredModel):
    """What a caller asks of a worker: the input to reply to, the options, and whose request it is."""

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
    secrets: Secrets = declare({}, Trait.ADDED, exclude=True)
    """The user's credentials, for tools. No dump has them: they are stored apart, until the reply ends."""
