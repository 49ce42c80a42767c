"""What a function may return to show the model an image."""

from io import BytesIO

import pytest
from PIL import Image

from harness.pictures import looks, picture
from worker import ImagePart, ToolResult
from worker.plugins.python.results import tool_result
from worker.reply.tools.results import checked

CAT = picture()


@pytest.mark.parametrize(
    ("returned", "text"),
    [
        (CAT, ""),
        (ImagePart.from_bytes(CAT, "image/png"), ""),
        (Image.open(BytesIO(picture("JPEG", orientation=6))), ""),
        (Image.open(BytesIO(CAT)).convert("CMYK"), ""),
        (["A cat:", CAT, {"age": 3}], 'A cat:\n{"age":3}'),
        (ToolResult("A cat.", [CAT]), "A cat."),
    ],
    ids=["bytes", "a part", "a photo", "a drawing", "a list", "a result"],
)
def test_an_image_is_found(returned, text):
    found, [image] = checked(tool_result(returned), [])
    assert (found, looks(image.read())) == (text, ((32, 16), "red", "blue"))


def test_other_values_stay_text():
    assert [tool_result(value) for value in (b"BMW", ["a", 1], [])] == ["BMW", '["a",1]', "[]"]
