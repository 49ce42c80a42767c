"""Checks an image's bytes, and puts them in a form that every model server reads alike. No I/O.

That form is a PNG or a JPEG that needs no turning. Servers differ in which other formats they can decode,
and several ignore the EXIF orientation with which phones store a photo on its side.
"""

from io import BytesIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from worker.errors import InvalidRequest
from worker.protocol.messages import MAX_PART_BYTES, CheckedImage

MAX_IMAGE_PIXELS = 80_000_000
MAX_REWRITTEN_PIXELS = 25_000_000
"""The limit for an image that is written again, which takes up to 16 bytes for each pixel."""
MAX_CHAT_PIXELS = 1_000_000_000
"""The limit for a chat's images together. It bounds the time that checking them takes."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP")
_LOSSLESS = ("PNG", "GIF", "BMP")
_TURNED = range(2, 9)
"""The EXIF orientations other than upright."""
_JPEG_QUALITY = 92
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")

# glibc keeps freed blocks of Pillow's usual size for ever, and hands those above 32 MiB back to the system.
Image.core.set_block_size(64 * 2**20)  # type: ignore[attr-defined]


class ImageChecker:
    """Checks the images of one chat. Decoding blocks, so call `check` from a thread."""

    def __init__(self) -> None:
        self._pixels = 0

    def check(self, data: bytes, *, field: str | None = None) -> CheckedImage:
        """The image as it is stored. An upright PNG or JPEG keeps its bytes. Raises `InvalidRequest`."""
        try:
            with Image.open(BytesIO(data), formats=_FORMATS) as image:
                self._count(image, field)
                format, data = _stored_form(image, data, field)
        except UnidentifiedImageError:
            found = "a HEIC photo" if data[4:12] in _HEIC_BRANDS else "not an image that can be read"
            raise InvalidRequest(
                f"it is {found}. Send PNG, JPEG, WebP, GIF, AVIF or BMP", field=field
            ) from None
        except Image.DecompressionBombError:
            raise _too_many_pixels(field) from None
        except InvalidRequest:
            raise
        except Exception:  # Pillow's decoders raise errors of many kinds.
            raise InvalidRequest("the image is damaged or cut short", field=field) from None
        if len(data) > MAX_PART_BYTES:
            problem = f"as {format}, the image is larger than {MAX_PART_BYTES // 2**20} MiB"
            raise InvalidRequest(problem, field=field)
        return CheckedImage.from_bytes(data, f"image/{format.lower()}")

    def _count(self, image: Image.Image, field: str | None) -> None:
        """Go by the header alone, since a few kilobytes can unpack to gigabytes."""
        pixels = image.width * image.height
        if pixels > MAX_IMAGE_PIXELS:
            raise _too_many_pixels(field)
        self._pixels += pixels
        if self._pixels > MAX_CHAT_PIXELS:
            problem = f"a chat's images may have {MAX_CHAT_PIXELS // 10**6} megapixels together"
            raise InvalidRequest(problem, field=field)


def is_image(data: bytes) -> bool:
    """Whether these bytes begin as an image that `ImageChecker` knows."""
    try:
        Image.open(BytesIO(data), formats=_FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    return True


def _too_many_pixels(field: str | None) -> InvalidRequest:
    return InvalidRequest(f"an image may have at most {MAX_IMAGE_PIXELS // 10**6} megapixels", field=field)


def _stored_form(image: Image.Image, data: bytes, field: str | None) -> tuple[str, bytes]:
    """The format and the bytes to store. Of an animation, that is the first frame."""
    format = "JPEG" if image.format == "MPO" else image.format  # a phone's JPEG, with a second one attached
    is_upright = image.getexif().get(ExifTags.Base.Orientation) not in _TURNED
    if format in ("PNG", "JPEG") and is_upright and image.mode != "CMYK":
        image.draft(None, (1, 1))  # A JPEG's damage shows at an eighth of its size too.
        image.load()
        return format, data
    if image.width * image.height > MAX_REWRITTEN_PIXELS and image.mode != "CMYK":
        image.draft(None, (image.width // 2, image.height // 2))  # Only a JPEG can be read at half its size.
    if image.width * image.height > MAX_REWRITTEN_PIXELS:
        problem = f"above {MAX_REWRITTEN_PIXELS // 10**6} megapixels, send an RGB JPEG or an upright PNG"
        raise InvalidRequest(problem, field=field)
    is_lossless = format in _LOSSLESS or image.has_transparency_data
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    written = BytesIO()
    if is_lossless:
        image.save(written, "PNG", compress_level=3)
        return "PNG", written.getvalue()
    if isinstance(image, JpegImageFile) and image.mode == "RGB":
        image.save(written, "JPEG", qtables=image.quantization)  # At its own quality, it keeps its size.
    else:
        image.convert("RGB").save(written, "JPEG", quality=_JPEG_QUALITY)
    return "JPEG", written.getvalue()
