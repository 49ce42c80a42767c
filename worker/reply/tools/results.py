"""What is logged of a tool's result: its text, and those of its images that the model can be shown."""

from collections.abc import Sequence

from worker.errors import InvalidRequest
from worker.plugins.base import ToolResult
from worker.protocol import IMAGE_NOTE, ImagePart, MediaPart, attachments

MAX_RESULT_IMAGES = 16


def checked(result: ToolResult, earlier: Sequence[MediaPart]) -> tuple[str, tuple[ImagePart, ...]]:
    """The result's text and images. The text says why any is left out, since the call itself went well.

    `earlier` is what the chat holds already, which counts towards its limits. Decoding blocks.
    """
    lines, images, loader = [result.text], [], attachments.AttachmentLoader(earlier)
    for number, source in enumerate(result.images[:MAX_RESULT_IMAGES], 1):
        try:
            images.append(loader.load(attachments.image(source, field=f"image {number}")))
        except InvalidRequest as error:
            lines.append(f"[Left out {error}.]")
    if len(result.images) > MAX_RESULT_IMAGES:
        lines.append(f"[Left out the images after the first {MAX_RESULT_IMAGES}.]")
    return "\n".join(filter(None, lines)), tuple(ImagePart(**dict(image)) for image in images)


def as_text(result: ToolResult) -> str:
    """The result for a model that takes no images."""
    return "\n".join(filter(None, [result.text, *[IMAGE_NOTE] * len(result.images)]))
