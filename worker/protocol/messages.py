"""The messages of a chat, and the tools that a model may call."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, TypeAdapter, model_validator

from worker.protocol.values import JsonObject, Name, StoredModel, Text, Trait, declare


class ToolCall(StoredModel):
    """A model's call of a tool."""

    id: Name
    name: Name
    arguments: JsonObject = {}
    raw_arguments: Text = declare("", Trait.ADDED)
    """The arguments of a call in a chat's history, as they were written, if they are no JSON object."""
    server_data: JsonObject = declare({}, Trait.ADDED)
    """What the model's server attached to this call, and expects back with it. Only its backend reads it."""


class ToolDefinition(StoredModel):
    """A tool, as the model is told of it."""

    name: Name
    description: Text = ""
    parameters: JsonObject = {"type": "object", "properties": {}}
    """The JSON schema of its arguments."""
    strict: bool | None = declare(None, Trait.ADDED)
    """Whether a server that makes the calls must enforce that schema, as the caller said."""


class NamedTool(StoredModel):
    """The `tool_choice` that makes the model call this one tool."""

    name: Name


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<mode>")] | Annotated[NamedTool, Tag("<tool>")],
    Discriminator(lambda value: "<mode>" if isinstance(value, str) else "<tool>"),
]


class TextPart(StoredModel):
    """A run of text in a message."""

    type: Literal["text"]
    text: Text


class ImagePart(StoredModel):
    """An image in a message. Only a backend whose `Capabilities.media` has `image` is given one."""

    type: Literal["image"]
    media_type: Annotated[str, Field(pattern=r"^image/[\w.+-]{1,64}$")]
    data: Annotated[Text, Field(pattern=r"^[A-Za-z0-9+/]+={0,2}$")]
    """The image's bytes, in base64."""


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
_PARTS = TypeAdapter(list[Part])


class Message(StoredModel):
    """One message of a chat. Give it `content`, or `parts` if it holds more than text."""

    role: Literal["system", "user", "assistant", "tool"]
    content: Text
    """All of its text. With parts, that is their texts on a line each."""
    tool_calls: list[ToolCall] = []
    tool_call_id: Name | None = None
    parts: list[Part] = declare([], Trait.ADDED)
    """Its text and its media, in order. Empty when it has only text."""
    reasoning: Text = declare("", Trait.ADDED)
    """What the model thought before it wrote this message."""
    server_data: JsonObject = declare({}, Trait.ADDED)
    """What the model's server attached to this turn, and expects back with it. Only its backend reads it."""

    @model_validator(mode="before")
    @classmethod
    def _content_from_parts(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or not given.get("parts"):
            return given
        fields = _fields_of(_PARTS.validate_python(given["parts"]))
        if given.get("content", fields["content"]) != fields["content"]:
            raise ValueError("its content is not the text of its parts. Give only one of them")
        return {**given, **fields}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy in which new `content` replaces the text parts too, so that no redacted text lives on."""
        if self.parts and update and "content" in update and "parts" not in update:
            media = [part for part in self.parts if not isinstance(part, TextPart)]
            update = {**update, **_fields_of([*media, TextPart(type="text", text=update["content"])])}
        return super().model_copy(update=update, deep=deep)

    def map_text(self, change: Callable[[str], str]) -> Self:
        """A copy with `change` applied to each run of text. Its media and other fields stay as they are."""
        if not self.parts:
            return self.model_copy(update={"content": change(self.content)})
        parts = [
            TextPart(type="text", text=change(part.text)) if isinstance(part, TextPart) else part
            for part in self.parts
        ]
        return self.model_copy(update=_fields_of(parts))

    def joined(self, more: "Message | str", separator: str) -> Self:
        """A copy that goes on with more text, or with the text and media of another message."""
        other = Message(role=self.role, content=more) if isinstance(more, str) else more
        if not (self.parts or other.parts):
            return self.model_copy(update={"content": self.content + separator + other.content})
        parts = [
            part for it in (self, other) for part in it.parts or [TextPart(type="text", text=it.content)]
        ]
        return self.model_copy(update=_fields_of(parts))


def _fields_of(parts: list[Part]) -> dict[str, Any]:
    """A message's `content` and `parts`. Text alone needs no parts, so that any worker can read it."""
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    return {"content": "\n".join(texts), "parts": parts if len(texts) < len(parts) else []}


def media_in(chat: str | Iterable[Message]) -> set[str]:
    """The types of the parts that are not text."""
    if isinstance(chat, str):
        return set()
    return {part.type for message in chat for part in message.parts if not isinstance(part, TextPart)}
