"""The content blocks of a request to Anthropic's API. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from worker.errors import InvalidRequest
from worker.gateway.bodies import Json, RequestModel, short_call_id
from worker.protocol import Name, attachments

T = TypeVar("T")
Piece = str | attachments.Attachment
_CallId = Annotated[str, Field(min_length=1), AfterValidator(short_call_id)]


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _or_string(schema: Json) -> None:
    blocks = {name: schema.pop(name) for name in ("type", "items")}
    schema["anyOf"] = [{"type": "string"}, blocks]


Content = Annotated[list[T], Field(fail_fast=True, json_schema_extra=_or_string), BeforeValidator(_as_blocks)]
"""A list of blocks, or a string that stands for one text block."""


def _tag_of(block: Json) -> str:
    return f"<{block['type']}>"  # Errors leave a tag in angle brackets out of a field's name.


_BY_TYPE = Discriminator(_tag_of)


def _only(*types: str) -> BeforeValidator:
    """Refuses a block of any other type, by its name."""

    def check(block: Any) -> Any:
        if not isinstance(block, dict) or not isinstance(kind := block.get("type"), str):
            raise ValueError("each block must be an object with a type")
        if kind not in types:
            raise ValueError(f"blocks of type {kind[:64]} are not supported here, only {', '.join(types)}")
        return block

    return BeforeValidator(check)


class Block(RequestModel):
    """What every block has. Clients send back the blocks that they got, with fields that no model reads."""

    without_effect: ClassVar[Collection[str]] = ("cache_control", "signature", "caller", "parsed_output")

    def pieces(self, field: str) -> Iterator[Piece]:
        """What the block adds to a user's message or a tool's result. Errors name the block as `field`."""
        raise InvalidRequest("only the assistant's messages have such blocks", field=field)


def pieces_of(blocks: Sequence[Block], field: str) -> Iterator[Piece]:
    for index, block in enumerate(blocks):
        yield from block.pieces(f"{field}.{index}")


class Text(Block):
    """A run of text."""

    without_effect: ClassVar[Collection[str]] = (*Block.without_effect, "citations")

    type: Literal["text"]
    text: str

    def pieces(self, field: str) -> Iterator[Piece]:
        yield self.text


class _Source(RequestModel):
    """Where an image or a file is."""

    without_effect: ClassVar[Collection[str]] = ("file_id",)

    type: Literal["base64", "url", "file"]
    media_type: str = ""
    data: str = ""
    url: str = ""

    def located(self, field: str) -> tuple[str, str]:
        """Its base64 or its URL, and the name of the field that holds that."""
        if self.type == "file":
            raise InvalidRequest("no files are stored here. Send base64", field=f"{field}.source.file_id")
        if self.type == "url":
            return self.url, f"{field}.source.url"
        return self.data, f"{field}.source.data"


class Image(Block):
    """An image."""

    type: Literal["image"]
    source: _Source

    def pieces(self, field: str) -> Iterator[Piece]:
        source, field = self.source.located(field)
        yield attachments.image(source, field=field)


_TextOrImage = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[Image, Tag("<image>")], _BY_TYPE, _only("text", "image")
]


class _DocumentSource(_Source):
    """Where a document is. It can also be plain text, or blocks."""

    type: Literal["base64", "url", "file", "text", "content"]  # type: ignore[assignment]
    content: Content[_TextOrImage] = Field([])


class Document(Block):
    """A file such as a PDF, or a text. The model reads its title and its context first."""

    type: Literal["document"]
    source: _DocumentSource
    title: str = ""
    context: str = ""

    def pieces(self, field: str) -> Iterator[Piece]:
        yield from filter(None, [self.title, self.context])
        if self.source.type == "content":
            yield from pieces_of(self.source.content, f"{field}.source.content")
        elif self.source.type == "text":
            if not self.source.data:
                raise InvalidRequest("give the document's text", field=f"{field}.source.data")
            yield self.source.data
        else:
            source, field = self.source.located(field)
            yield attachments.file(source, field=field, media_type=self.source.media_type)


class SearchResult(Block):
    """Text that the caller found, with its origin."""

    type: Literal["search_result"]
    title: str
    source: str
    content: Content[Text]

    def pieces(self, field: str) -> Iterator[Piece]:
        yield f"{self.title} ({self.source})"
        yield from pieces_of(self.content, f"{field}.content")


_MATERIAL_TYPES = ("text", "image", "document", "search_result")
_Material = (
    Annotated[Text, Tag("<text>")]
    | Annotated[Image, Tag("<image>")]
    | Annotated[Document, Tag("<document>")]
    | Annotated[SearchResult, Tag("<search_result>")]
)


class ToolResult(Block):
    """The result of a call. It is a block of the user's message."""

    type: Literal["tool_result"]
    tool_use_id: _CallId
    content: Content[Annotated[_Material, _BY_TYPE, _only(*_MATERIAL_TYPES)]] = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def pieces(self, field: str) -> Iterator[Piece]:
        pieces = list(pieces_of(self.content, f"{field}.content"))
        if self.is_error or self.status == "failed":  # A model learns of a failure only from the text.
            first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else "the tool failed."
            yield first if str(first).startswith("Error") else f"Error: {first}"
        yield from pieces


class ToolUse(Block):
    """A call that the assistant made."""

    type: Literal["tool_use"]
    id: _CallId
    name: Name
    input: Json = Field({})


class Thinking(Block):
    """What the assistant thought."""

    type: Literal["thinking"]
    thinking: str = ""


class RedactedThinking(Block):
    """A thought that only Anthropic's servers can read."""

    type: Literal["redacted_thinking"]
    data: str = ""


AnyBlock = Annotated[
    _Material
    | Annotated[ToolResult, Tag("<tool_result>")]
    | Annotated[ToolUse, Tag("<tool_use>")]
    | Annotated[Thinking, Tag("<thinking>")]
    | Annotated[RedactedThinking, Tag("<redacted_thinking>")],
    _BY_TYPE,
    _only(*_MATERIAL_TYPES, "tool_use", "tool_result", "thinking", "redacted_thinking"),
]
