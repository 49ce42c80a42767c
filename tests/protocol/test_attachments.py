"""Images and files as users really send them, and those that are refused."""

import base64
import struct
import zlib
from io import BytesIO
from urllib.parse import quote

import pytest
from PIL import Image

from harness.pictures import data_url, encoded, looks, noise, picture, saved
from worker.errors import InvalidRequest
from worker.protocol import attachments, images
from worker.protocol.attachments import AttachmentLoader, file, image

UPRIGHT = ((32, 16), "red", "blue")
NOISE = noise(700)
PDF = b"%PDF-1.7\n%%EOF\n"


def load(attachment):
    return AttachmentLoader().load(attachment)


def claiming(width, height):
    """A PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + picture()[24:29]
    return picture()[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture()[33:]


SPELLINGS = {
    "bytes": NOISE,
    "data URL": data_url(NOISE),
    "bare": encoded(NOISE),
    "wrong type": data_url(NOISE, "image/jpg"),
    "no type": data_url(NOISE, ""),
    "octet stream": data_url(NOISE, "application/octet-stream"),
    "parameters": data_url(NOISE, "image/png;name=a.png;charset=utf-8"),
    "capitals": "DATA:IMAGE/PNG;BASE64," + encoded(NOISE),
    "lines": "data:image/png;base64," + base64.encodebytes(NOISE).decode(),
    "Windows lines": base64.encodebytes(NOISE).decode().replace("\n", "\r\n"),
    "spaces around": f" data:image/png;base64, {encoded(NOISE)}\n",
    "URL-safe": base64.urlsafe_b64encode(NOISE).decode(),
    "no padding": encoded(NOISE).rstrip("="),
    "quoted": "data:image/png;base64," + quote(encoded(NOISE), safe=""),
    "not base64": "data:image/png," + quote(NOISE),
}


@pytest.mark.parametrize("source", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_an_image_gives_its_bytes_and_its_real_type(source):
    assert {"+", "/", "="} <= set(encoded(NOISE))
    part = load(image(source, field="here"))
    assert (part.media_type, part.read()) == ("image/png", NOISE)


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (picture("JPEG", orientation=6), "image/jpeg"),
        (picture("JPEG", orientation=3), "image/jpeg"),
        (picture("JPEG", mode="CMYK"), "image/jpeg"),
        (
            picture("MPO", orientation=6, save_all=True, append_images=[Image.new("RGB", (4, 4))]),
            "image/jpeg",
        ),
        (picture("PNG", orientation=6), "image/png"),
        (picture("WEBP", orientation=6), "image/jpeg"),
        (picture("AVIF"), "image/jpeg"),
        (picture("GIF", save_all=True, append_images=[Image.new("RGB", (32, 16))]), "image/png"),
        (picture("BMP"), "image/png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_is_stored_as_an_upright_png_or_jpeg_which_is_then_left_alone(data, media_type):
    part = load(image(data, field="here"))
    stored = Image.open(BytesIO(part.read()))
    assert (part.media_type, stored.get_format_mimetype()) == (media_type, media_type)
    assert looks(part.read()) == UPRIGHT
    assert stored.mode != "CMYK"
    assert load(image(part.url, field="here")) == part


def test_a_photo_does_not_grow_by_being_turned():
    exif = Image.open(BytesIO(picture("JPEG", orientation=6))).getexif()
    photo = saved(Image.open(BytesIO(noise(3 * 128 * 128))), "JPEG", quality=60, exif=exif)
    assert load(image(photo, field="here")).size < 1.05 * len(photo)


def test_a_huge_photo_is_turned_at_half_its_size_and_no_other_huge_image_is_written_again(monkeypatch):
    monkeypatch.setattr(images, "MAX_REWRITTEN_PIXELS", 32 * 16)
    photo = picture("JPEG", (64, 32), orientation=6)
    assert looks(load(image(photo, field="here")).read()) == UPRIGHT
    assert looks(load(image(picture(size=(64, 32)), field="here")).read())[0] == (64, 32)
    with pytest.raises(InvalidRequest, match=r"^here: above .* megapixels"):
        load(image(picture("WEBP", (64, 32)), field="here"))


def test_transparency_survives_a_change_of_format():
    clear = saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "WEBP")
    assert Image.open(BytesIO(load(image(clear, field="here")).read())).getpixel((0, 0))[3] == 0


REFUSALS = {
    "empty": ("data:image/png;base64,", "is empty"),
    "text": (data_url(b"Hello"), "not an image"),
    "SVG": (data_url(b"<svg xmlns='http://www.w3.org/2000/svg'/>", "image/svg+xml"), "Send PNG, JPEG"),
    "PDF": (data_url(PDF), "not an image"),
    "HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "HEIC"),
    "half a PNG": (NOISE[:400], "cut short"),
    "half a JPEG": (saved(Image.open(BytesIO(noise(9000))), "JPEG")[:1500], "cut short"),
    "bad base64": ("data:image/png;base64,é!", "not valid base64"),
    "an f-string of bytes": (f"data:image/png;base64,{base64.b64encode(NOISE)}", "Leave out the b'"),
    "many escapes": ("data:image/png," + "%00" * (2**20 + 1), "must be in base64"),
    "a file URL": ("file:///home/me/cat.png", "only data, http and https"),
    "a link": ("https://example.invalid/cat.png", "only a gateway fetches"),
    "many pixels": (claiming(9000, 9000), "at most 80 megapixels"),
    "a bomb": (claiming(100_000, 100_000), "at most 80 megapixels"),
    "many bytes": (NOISE + bytes(24 * 2**20), "larger than 24 MiB"),
}


@pytest.mark.parametrize(("source", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_the_field_and_the_cause(source, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        load(image(source, field="here"))
    assert refusal.value.field == "here"


@pytest.mark.parametrize(
    ("module", "limit", "value", "words"),
    [
        (attachments, "MAX_ATTACHMENTS", 2, "at most 2 images"),
        (attachments, "MAX_CHAT_BYTES", 2.5 * len(picture()), "MiB together"),
        (images, "MAX_CHAT_PIXELS", 2 * 32 * 16, "megapixels together"),
    ],
)
def test_the_image_that_takes_a_chat_past_a_limit_is_named(monkeypatch, module, limit, value, words):
    monkeypatch.setattr(module, limit, value)
    loader = AttachmentLoader()
    for field in "ab":
        loader.load(image(picture(), field=field))
    with pytest.raises(InvalidRequest, match=f"^c: .*{words}"):
        loader.load(image(picture(), field="c"))


@pytest.mark.parametrize(
    ("source", "about", "media_type"),
    [
        (data_url(PDF, "text/plain"), {}, "application/pdf"),
        (data_url(b"a,b", "Text/CSV"), {}, "text/csv"),
        (encoded(b"a,b"), {"filename": "Table.CSV"}, "text/csv"),
        (encoded(b"a,b"), {"media_type": "no type"}, "application/octet-stream"),
        (encoded(picture()), {"filename": "cat.jpg"}, "image/png"),
    ],
)
def test_a_file_has_the_type_that_its_bytes_or_its_sender_say(source, about, media_type):
    part = load(file(source, field="here", **about))
    assert (part.media_type, part.type) == (media_type, "image" if media_type == "image/png" else "file")
