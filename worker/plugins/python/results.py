"""What a tool's function returns, as the text and the images that the model is given."""

from io import BytesIO

from PIL import Image, ImageOps
from pydantic_core import to_json

from worker.plugins.base import Question, ToolResult
from worker.protocol import ImagePart
from worker.protocol.images import is_image

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def tool_result(returned: object) -> str | ToolResult | Question:
    """An image may be returned alone, or in a list or a tuple beside other values."""
    if isinstance(returned, ToolResult | Question):
        return returned
    values = returned if isinstance(returned, list | tuple) else [returned]
    sources = [_image_source(value) for value in values]
    if not any(sources):
        return _as_text(returned)
    texts = [_as_text(value) for value, source in zip(values, sources, strict=True) if not source]
    return ToolResult("\n".join(texts), [source for source in sources if source])


def _image_source(value: object) -> str | bytes | None:
    match value:
        case ImagePart():
            return value.data
        case bytes() if is_image(value):
            return value
        case Image.Image():
            upright, written = ImageOps.exif_transpose(value), BytesIO()
            if value.format in ("JPEG", "MPO"):  # As a PNG, a photo would be ten times as large.
                upright.save(written, "JPEG", quality=92)
            else:
                (upright if upright.mode in _PNG_MODES else upright.convert("RGB")).save(written, "PNG")
            return written.getvalue()
    return None


def _as_text(value: object) -> str:
    if value is None:
        return "Done."
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else to_json(value, fallback=str).decode()
