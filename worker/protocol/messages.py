"""The messages of a chat, and the tools that a model may call."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self, get_args

import pybase64
from pydantic import Discriminator, Field, Tag, TypeAdapter, model_validator

from worker.protocol.values import JsonObject, Name, StoredModel, Text, Trait, declare

MAX_PART_BYTES = 24 * 2**20
"""The limit for one image or file."""
MEDIA_TYPE = r"^[a-z]{1,32}/[a-zA-Z0-9_.+-]{1,128}$"
IMAGE_NOTE = "[image, which cannot be shown as text]"
"""Stands for an image of a tool's result, where there is only text."""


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


class _Media(StoredModel):
    """What an image and a file have in common."""

    type: str
    media_type: Annotated[str, Field(pattern=MEDIA_TYPE)]
    data: Annotated[
        str, Field(max_length=MAX_PART_BYTES // 3 * 4, pattern=r"^[A-Za-z0-9+/]+={0,2}$", repr=False)
    ]
    """Its bytes, in base64."""

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> Self:
        [kind] = get_args(cls.model_fields["type"].annotation)
        encoded = pybase64.b64encode_as_string(data)
        # Matching megabytes against the pattern would only confirm what the encoder promises.
        sample = encoded if len(data) > MAX_PART_BYTES else encoded[:4]
        return cls(type=kind, media_type=media_type, data=sample).model_copy(update={"data": encoded})

    def read(self) -> bytes:
        return pybase64.b64decode(self.data)

    @property
    def size(self) -> int:
        """How many bytes it has, to within two."""
        return len(self.data) * 3 // 4

    @property
    def digest(self) -> str:
        """Equal between parts with the same bytes."""
        return hashlib.sha256(self.data.encode()).hexdigest()

    @property
    def url(self) -> str:
        """Its bytes as a data URL."""
        return f"data:{self.media_type};base64,{self.data}"


class ImagePart(_Media):
    """An image in a message. Only a backend whose `Capabilities.media` has `image` is given one."""

    type: Literal["image"]
    media_type: Annotated[str, Field(pattern=r"^image/[A-Za-z0-9_.+-]{1,64}$")]
    detail: Annotated[str, Field(pattern=r"^[a-z]{0,16}$")] = declare("", Trait.ADDED)
    """How closely the model is to look, such as `low`, for a server that has this hint."""


class CheckedImage(ImagePart):
    """An image that `ImageChecker` has passed in this process, so that no later step decodes it again."""


class FilePart(_Media):
    """A file in a message, such as a PDF. Only a backend whose `Capabilities.media` has `file` gets one."""

    type: Literal["file"]
    filename: Annotated[str, Field(max_length=256)] = ""


MediaPart = ImagePart | FilePart
Part = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")]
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

    @property
    def media(self) -> list[MediaPart]:
        """Its images and files, in order."""
        return [part for part in self.parts if not isinstance(part, TextPart)]

    def with_parts(self, parts: Iterable[Part | str]) -> Self:
        """A copy that has these parts in place of its own text and media."""
        typed = [TextPart(type="text", text=part) if isinstance(part, str) else part for part in parts]
        return self.model_copy(update=_fields_of(typed))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy in which new `content` replaces the text parts too, so that no redacted text lives on."""
        if self.parts and update and "content" in update and "parts" not in update:
            update = {**update, **_fields_of([*self.media, TextPart(type="text", text=update["content"])])}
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


def media_of(chat: str | Iterable[Message]) -> list[MediaPart]:
    """A chat's images and files, in order."""
    return [] if isinstance(chat, str) else [part for message in chat for part in message.media]


def media_in(chat: str | Iterable[Message]) -> set[str]:
    """The types of the parts that are not text."""
    return {part.type for part in media_of(chat)}
