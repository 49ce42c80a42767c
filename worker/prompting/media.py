"""Carries a chat's images through a template that takes only text. No I/O.

Each image is written into its message as a numbered mark, after escaping, so that no text can forge one.
Repairs and templates may then move messages as they like: the rendered text says which image went where.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import count

from worker.errors import InvalidRequest
from worker.interface import IMAGE_MARK
from worker.protocol import ImagePart, Message, TextPart

NUMBERED_MARK = re.compile(f"{IMAGE_MARK}([0-9]+){IMAGE_MARK}")


def with_marks(chat: Sequence[Message]) -> list[Message]:
    """The chat as text alone. A mark's number is the place of its image in `images_of(chat)`."""
    numbers = count()

    def marked(message: Message) -> Message:
        pieces, follows_text = [], False
        for part in message.parts:
            if isinstance(part, ImagePart):
                pieces.append(mark(next(numbers)))
            elif isinstance(part, TextPart):
                pieces.append(f"\n{part.text}" if follows_text else part.text)
            follows_text = isinstance(part, TextPart)
        return message.with_parts(["".join(pieces)])

    return [marked(message) if message.parts else message for message in chat]


def images_of(chat: Sequence[Message]) -> list[ImagePart]:
    return [part for message in chat for part in message.parts if isinstance(part, ImagePart)]


def numbers_in(text: str) -> list[int]:
    return [int(number) for number in NUMBERED_MARK.findall(text)]


def as_parts(text: str) -> list[dict[str, str]]:
    """A marked text as the typed parts that a template for images takes."""
    parts = []
    for index, piece in enumerate(NUMBERED_MARK.split(text)):
        if index % 2:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def filled(text: str, slot: str, fillings: Iterable[str]) -> str:
    """The text with the next of `fillings` in the place of each `slot`. There must be as many of both."""
    first, *rest = text.split(slot)
    return first + "".join(filling + piece for filling, piece in zip(fillings, rest, strict=True))


def mark(number: int) -> str:
    return f"{IMAGE_MARK}{number}{IMAGE_MARK}"


def placed(text: str, images: Sequence[ImagePart]) -> tuple[str, tuple[ImagePart, ...]]:
    """A rendered chat with a plain `IMAGE_MARK` for each image, and the images in the order of those.

    Raises `InvalidRequest` if the template has lost one.
    """
    numbers = numbers_in(text)
    if set(numbers) != set(range(len(images))):
        raise InvalidRequest("the chat template has no place for one of the images.", field="input")
    return NUMBERED_MARK.sub(IMAGE_MARK, text), tuple(images[number] for number in numbers)


def without_marks(text: str) -> str:
    return NUMBERED_MARK.sub("", text) if IMAGE_MARK in text else text
