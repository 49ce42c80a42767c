"""Small pictures whose orientation a test can tell: the left half is red, and the right half blue."""

import base64
import random
from io import BytesIO

from PIL import ExifTags, Image


def picture(format="PNG", size=(32, 16), *, mode="RGB", orientation=None, **options):
    """The file's bytes. With `orientation` 6 it is stored on its side, as phones store portraits."""
    image = Image.new("RGB", size, "blue")
    image.paste("red", (0, 0, size[0] // 2, size[1]))
    if orientation:
        image = image.transpose({3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90}[orientation])
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    return saved(image.convert(mode), format, **options)


def noise(size, seed=0):
    """A PNG of about this many bytes."""
    side = round((size / 3) ** 0.5)
    pixels = random.Random(seed).randbytes(3 * side * side)
    return saved(Image.frombytes("RGB", (side, side), pixels), "PNG", compress_level=0)


def saved(image, format, **options):
    written = BytesIO()
    image.save(written, format, **options)
    return written.getvalue()


def looks(data):
    """The size and the colours, from left to right, that a reader sees who ignores EXIF."""
    image = Image.open(BytesIO(data)).convert("RGB")
    pixels = [image.getpixel((x, image.height // 2)) for x in (1, image.width - 2)]
    return image.size, *("red" if red > 200 else "blue" if blue > 200 else "other" for red, _, blue in pixels)


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{encoded(data)}"


def image_part(data):
    return {"type": "image", "media_type": "image/png", "data": encoded(data)}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}
