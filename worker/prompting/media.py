"""Carries a chat's images through a template that takes only text. No I/O.

Each image is written into its message as a numbered mark, after escaping, so that no text can forge one.
Repairs and templates may then move messages as they like: the rendered text says which image went where.
"""

import re
from collections.abc import Sequence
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
                pieces.append(f"{IMAGE_MARK}{next(numbers)}{IMAGE_MARK}")
            elif isinstance(part, TextPart):
                pieces.append(f"\n{part.text}" if follows_text else part.text)
            follows_text = isinstance(part, TextPart)
        return message.with_parts(["".join(pieces)])

    return [marked(message) if message.parts else message for message in chat]


def images_of(chat: Sequence[Message]) -> list[ImagePart]:
    return [part for message in chat for part in message.parts if isinstance(part, ImagePart)]


def placed(text: str, images: Sequence[ImagePart]) -> tuple[str, tuple[ImagePart, ...]]:
    """A rendered chat with a plain `IMAGE_MARK` for each image, and the images in the order of those.

    Raises `InvalidRequest` if the template has lost one.
    """
    numbers = [int(number) for number in NUMBERED_MARK.findall(text)]
    if set(numbers) != set(range(len(images))):
        raise InvalidRequest("the chat template has no place for one of the images.", field="input")
    return NUMBERED_MARK.sub(IMAGE_MARK, text), tuple(images[number] for number in numbers)


def without_marks(text: str) -> str:
    return NUMBERED_MARK.sub("", text) if IMAGE_MARK in text else text
