"""Images and files in OpenAI's chat format, and what servers say of taking them. No I/O."""

import mimetypes
import re
from collections.abc import Sequence
from itertools import groupby

from worker.backends.remote.tgi_facts import tgi_media
from worker.backends.remote.values import Json, section
from worker.protocol import FilePart, ImagePart, Message, Part, TextPart

_MOVED = "[Its {type} is in the user's next message.]"
_BLACK_SQUARE = ImagePart(
    type="image",
    media_type="image/png",
    data="iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAADElEQVR42mNgGNwAAACgAAGO+7G0AAAAAElFTkSuQmCC",
)
_BLIND = re.compile(r"not a multimodal model|at most 0 image", re.IGNORECASE)


def image_probe() -> list[Json]:
    """A chat with a small image, for a server that says what it takes only by refusing."""
    return [{"role": "user", "content": [_written(_BLACK_SQUARE)]}]


def says_it_is_blind(refusal: str) -> bool:
    return _BLIND.search(refusal) is not None


def stated_media(facts: Json) -> frozenset[str] | None:
    """What a server takes besides text, from all that it says of itself. `None` if it does not say."""
    match facts:
        case (
            {"modalities": {"vision": bool(sees)}}  # llama.cpp
            | {"has_image_understanding": bool(sees)}  # SGLang
            | {"capabilities": {"vision": bool(sees)}}  # Mistral
        ):
            return frozenset({"image"} if sees else ())
        case {"capabilities": list(able)}:  # Ollama
            return frozenset({"image"} if "vision" in able else ())
        case {"model_pipeline_tag": _}:
            return tgi_media(facts)
    kinds = section(facts, "architecture").get("input_modalities")  # OpenRouter, and llama.cpp's router
    return frozenset(kind for kind in ("image", "file") if kind in kinds) if isinstance(kinds, list) else None


def with_media_from_user(chat: Sequence[Message]) -> list[Message]:
    """The chat with all of its media in the user's messages, which is the only place that this API has.

    What another role's message held goes to the user's next one. That is a new one if the assistant would
    speak first, and it waits for the results of a turn's calls, between which nothing may stand.
    """
    moved: list[Part | str] = []
    arranged: list[Message] = []
    for message in chat:
        if moved and message.role == "user":
            own: Sequence[Part | str] = message.parts
            message = message.with_parts([*moved, *(own or [message.content])])
            moved = []
        elif moved and message.role == "assistant":
            arranged.append(Message(role="user", content="").with_parts(moved))
            moved = []
        if message.role != "user" and message.parts:
            moved.append(f"From the {_origin(message)}:")
            moved += message.media
            texts = [
                it.text if isinstance(it, TextPart) else _MOVED.format(type=it.type) for it in message.parts
            ]
            message = message.with_parts(filter(None, texts))
        arranged.append(message)
    return [*arranged, Message(role="user", content="").with_parts(moved)] if moved else arranged


def _origin(message: Message) -> str:
    return "tool's result" if message.role == "tool" else f"{message.role} message"


def content_of(message: Message) -> str | list[Json]:
    """A message's `content`. Texts in a row become one, since servers differ in how they join them."""
    if not message.parts:
        return message.content
    content: list[Json] = []
    for is_text, run in groupby(message.parts, lambda part: isinstance(part, TextPart)):
        if not is_text:
            content += [_written(part) for part in run if not isinstance(part, TextPart)]
        elif text := "\n".join(part.text for part in run if isinstance(part, TextPart)):
            content.append({"type": "text", "text": text})
    return content


def _written(part: ImagePart | FilePart) -> Json:
    if isinstance(part, ImagePart):
        detail = {"detail": part.detail} if part.detail else {}
        return {"type": "image_url", "image_url": {"url": part.url, **detail}}
    # OpenAI refuses a file without a name.
    name = part.filename or f"file{mimetypes.guess_extension(part.media_type) or ''}"
    return {"type": "file", "file": {"filename": name, "file_data": part.url}}
