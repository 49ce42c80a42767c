"""What is logged of a tool's result: its text, and those of its images that the model can be shown."""

from collections.abc import Sequence

from pydantic import TypeAdapter
from pydantic_core import to_json

from worker.errors import InvalidRequest, ToolError
from worker.plugins.base import Question, ToolResult
from worker.protocol import IMAGE_NOTE, ImagePart, JsonObject, MediaPart, attachments, storable
from worker.protocol.argument_check import ArgumentCheck
from worker.protocol.secrets import Mask

MAX_RESULT_IMAGES = 16
MAX_QUESTION_BYTES = 2**17
"""For a question's text, schema and state together."""

_OBJECT = TypeAdapter[JsonObject](JsonObject)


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


def checked_question(question: Question, mask: Mask) -> Question:
    """The question as it can be logged. Raises `ToolError`. Compiling its schema blocks."""
    if not (isinstance(question.text, str) and question.text.strip() and isinstance(question.state, str)):
        raise ToolError("The tool's question needs text, and its state must be text too.")
    try:
        schema = mask.object(_OBJECT.validate_python(question.schema))
        text, state = storable(mask.text(question.text)), storable(mask.text(question.state))
        if len(to_json([text, schema, state])) > MAX_QUESTION_BYTES:
            raise ToolError(f"The tool's question is larger than {MAX_QUESTION_BYTES} bytes.")
        ArgumentCheck(schema)
    except ValueError:
        raise ToolError("The schema of the tool's question is not a JSON schema.") from None
    return Question(text, schema, state)


def as_text(result: ToolResult) -> str:
    """The result for a model that takes no images."""
    return "\n".join(filter(None, [result.text, *[IMAGE_NOTE] * len(result.images)]))
