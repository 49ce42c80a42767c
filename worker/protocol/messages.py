"""The messages of a chat, and the tools that a model may call."""

from typing import Annotated, Literal

from pydantic import (
    Discriminator,
    Tag,
)

from worker.protocol.values import JsonObject, Name, StoredModel, Text


class ToolCall(StoredModel):
    id: Name
    name: Name
    arguments: JsonObject = {}


class ToolDefinition(StoredModel):
    """A tool, as the model is told of it."""

    name: Name
    description: Text = ""
    parameters: JsonObject = {"type": "object", "properties": {}}
    """The JSON schema of its arguments."""


class NamedTool(StoredModel):
    name: Name


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<mode>")] | Annotated[NamedTool, Tag("<tool>")],
    Discriminator(lambda value: "<mode>" if isinstance(value, str) else "<tool>"),
]


class Message(StoredModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: Text
    tool_calls: list[ToolCall] = []
    tool_call_id: Name | None = None
