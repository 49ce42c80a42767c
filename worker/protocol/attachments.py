"""Images and files as callers give them, and how they become the parts that are stored. No I/O.

Reading a request only notes each one as an `Attachment`, which is cheap. An `AttachmentLoader` decodes and
checks it later, in a thread, and by then a gateway has fetched it if it is a URL.
"""

import binascii
import mimetypes
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

import pybase64

from worker.errors import InvalidRequest
from worker.protocol.messages import MAX_PART_BYTES, MEDIA_TYPE, CheckedImage, FilePart, MediaPart
from worker.protocol.values import storable

MAX_ATTACHMENTS = 500
MAX_CHAT_BYTES = 48 * 2**20
"""The limit for a chat's images and files together."""

_DATA_URL = re.compile(r"\s*data:([^,;]{0,256})([^,]{0,1024}),", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*([a-z][a-z0-9+.-]{0,31}):", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_MAX_FILENAME_CHARS = 256
_MAX_PERCENT_ESCAPES = 2**20
"""Decoding takes a hundred bytes of memory for each."""

Json = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Attachment:
    """An image or a file of a request, before it is checked."""

    kind: Literal["image", "file"]
    source: str | bytes
    """A data URL, base64, an http or https URL, or the bytes themselves."""
    field: str
    """Where the request has it, in the caller's own words."""
    filename: str = ""
    media_type: str = ""
    detail: str = ""

    @property
    def is_link(self) -> bool:
        """Whether its bytes have yet to be fetched."""
        found = _OTHER_URL.match(self.source) if isinstance(self.source, str) else None
        return found is not None and found[1].lower() in ("http", "https")


Piece = str | Attachment | CheckedImage | FilePart


def image(source: object, *, field: str, detail: object = None) -> Attachment:
    """An image. Its bytes say what type it is, since callers often declare the wrong one."""
    if detail not in (None, "", "auto", "low", "high", "original"):
        raise InvalidRequest("its detail must be auto, low, high or original", field=field)
    hint = "" if detail in (None, "auto") else str(detail)
    return Attachment("image", _source(source, field), field, detail=hint)


def file(source: object, *, field: str, filename: str = "", media_type: str = "") -> Attachment:
    """A file, such as a PDF."""
    return Attachment("file", _source(source, field), field, filename, media_type)


def _source(source: object, field: str) -> str | bytes:
    if not source or not isinstance(source, str | bytes):
        raise InvalidRequest("give a data URL, base64, or an http or https URL", field=field)
    return source


def content(pieces: Sequence[Piece]) -> Json:
    """The `content` of a message with these pieces, and its `parts` unless all of them are text."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return {"content": "\n".join(texts)}
    parts = [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces]
    return {"content": "\n".join(texts), "parts": parts}


def read_parts(parts: Iterable[object], *, field: str) -> list[Piece]:
    """A message's parts, each in our own shape or in that of OpenAI's chats. Raises `InvalidRequest`."""
    return [_read_part(part, field, index) for index, part in enumerate(parts)]


def _read_part(part: object, holder: str, index: int) -> Piece:
    field = f"{holder}.{index}"
    if isinstance(part, Attachment | CheckedImage | FilePart):
        return part
    match part if isinstance(part, Mapping) else getattr(part, "__dict__", None):
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "text" | "refusal" as kind}:
            raise InvalidRequest(f"a {kind} part needs a string as its {kind}", field=holder)
        case {"type": "image_url", "image_url": {"url": url, **about}}:
            return image(url, field=f"{field}.image_url", detail=about.get("detail"))
        case {"type": "image_url", "image_url": url}:
            return image(url, field=f"{field}.image_url")
        case {"type": "image", "data": data, **about}:
            return image(data, field=f"{field}.data", detail=about.get("detail"))
        case {"type": "file", "file": {"file_id": str()}}:
            raise InvalidRequest("files are not kept here. Send file_data", field=f"{field}.file.file_id")
        case {"type": "file", "file": {"file_data": data, **about}}:
            return _described_file(data, about, f"{field}.file")
        case {"type": "file", "data": data, **about}:
            return _described_file(data, about, f"{field}.data")
        case {"type": "image_url" | "image" | "file" as kind}:
            raise InvalidRequest(f"this {kind} part has no data", field=field)
        case {"type": str(kind)}:
            problem = f"parts of type {kind[:32]} are not supported: only text, images and files are"
            raise InvalidRequest(problem, field=holder)
    raise InvalidRequest("each part must be an object with a type", field=holder)


def _described_file(source: object, about: Mapping[object, object], field: str) -> Attachment:
    filename, media_type = (str(about.get(name) or "") for name in ("filename", "media_type"))
    return file(source, field=field, filename=filename, media_type=media_type)


def attachments_in(chat: Iterable[object]) -> list[Attachment]:
    """The attachments among a chat's parts. Raises `InvalidRequest` if it has too many."""
    found = [part for part in _parts_in(chat) if isinstance(part, Attachment)]
    if len(found) > MAX_ATTACHMENTS:
        problem = f"a chat may have at most {MAX_ATTACHMENTS} images and files"
        raise InvalidRequest(problem, field=found[MAX_ATTACHMENTS].field)
    return found


def with_parts(chat: Iterable[Any], loaded: Mapping[Attachment, MediaPart]) -> list[Any]:
    """The chat with each attachment replaced by its part."""
    return [
        {**message, "parts": [loaded[it] if isinstance(it, Attachment) else it for it in message["parts"]]}
        if any(isinstance(part, Attachment) for part in _parts_in([message]))
        else message
        for message in chat
    ]


def check_totals(parts: Sequence[MediaPart], *, field: str | None = None) -> None:
    """Raises `InvalidRequest` if these are too many or too large for one chat."""
    if len(parts) > MAX_ATTACHMENTS:
        raise InvalidRequest(f"a chat may have at most {MAX_ATTACHMENTS} images and files", field=field)
    if sum(part.size for part in parts) > MAX_CHAT_BYTES:
        raise too_large_together(field)


def too_large_together(field: str | None) -> InvalidRequest:
    problem = f"a chat's images and files may have {MAX_CHAT_BYTES // 2**20} MiB together"
    return InvalidRequest(problem, field=field)


def too_large(attachment: Attachment) -> InvalidRequest:
    problem = f"the {attachment.kind} is larger than {MAX_PART_BYTES // 2**20} MiB"
    return InvalidRequest(problem, field=attachment.field)


def _parts_in(chat: Iterable[object]) -> Iterator[object]:
    for message in chat:
        if isinstance(message, Mapping) and isinstance(message.get("parts"), list):
            yield from message["parts"]


class AttachmentLoader:
    """Turns the attachments of one chat into parts, within the limits for a chat.

    `earlier` are the parts that the chat has already.
    """

    def __init__(self, earlier: Sequence[MediaPart] = ()) -> None:
        from worker.protocol.images import ImageChecker  # Most processes never need Pillow.

        self._images = ImageChecker()
        self._parts = list(earlier)

    def load(self, attachment: Attachment) -> MediaPart:
        """Decode and check an attachment. Blocks, and raises `InvalidRequest`."""
        attachment, data = _decoded(attachment)
        if not data:
            raise InvalidRequest(f"the {attachment.kind} is empty", field=attachment.field)
        if len(data) > MAX_PART_BYTES:
            raise too_large(attachment)
        media_type = _file_type(attachment, data) if attachment.kind == "file" else "image/"
        part: MediaPart
        if media_type.startswith("image/"):
            part = self._images.check(data, field=attachment.field)
            part = part.model_copy(update={"detail": attachment.detail})
        else:
            name = storable(attachment.filename[-_MAX_FILENAME_CHARS:])
            part = FilePart.from_bytes(data, media_type).model_copy(update={"filename": name})
        check_totals([*self._parts, part], field=attachment.field)
        self._parts.append(part)
        return part


def _decoded(attachment: Attachment) -> tuple[Attachment, bytes]:
    """The attachment, with the type that its data URL declares, and its bytes."""
    source, field = attachment.source, attachment.field
    if isinstance(source, bytes):
        return attachment, source
    if attachment.is_link:
        raise InvalidRequest("only a gateway fetches URLs. Give the data itself", field=field)
    is_base64 = True
    if head := _DATA_URL.match(source):
        attachment = replace(attachment, media_type=head[1] or attachment.media_type)
        source, is_base64 = source[head.end() :], "base64" in head[2].lower()
    elif _OTHER_URL.match(source):
        raise InvalidRequest("only data, http and https URLs can be used", field=field)
    if not is_base64 and source.count("%") > _MAX_PERCENT_ESCAPES:
        raise InvalidRequest("a data URL of this size must be in base64", field=field)
    try:
        return attachment, _from_base64(source) if is_base64 else unquote_to_bytes(source)
    except ValueError:
        # What an f-string makes of the bytes that `b64encode` returns.
        advice = ". Leave out the b'...' around it" if source.startswith("b'") else ""
        raise InvalidRequest(f"it is not valid base64{advice}", field=field) from None


def _from_base64(text: str) -> bytes:
    """Tools wrap base64 in lines, use its URL-safe alphabet, leave out its padding, or quote it."""
    with suppress(ValueError):
        return pybase64.b64decode(text, validate=True)
    digits = text.encode("ascii").replace(b"%2B", b"+").replace(b"%2F", b"/").replace(b"%3D", b"=")
    digits = digits.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)


def _file_type(attachment: Attachment, data: bytes) -> str:
    if data.startswith(b"%PDF-"):
        return "application/pdf"
    declared = attachment.media_type.strip().lower()
    if re.fullmatch(MEDIA_TYPE, declared) and declared != "application/octet-stream":
        return declared
    extension = "." + attachment.filename.rpartition(".")[2].lower()
    return mimetypes.types_map.get(extension, "application/octet-stream")
