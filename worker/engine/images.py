"""Turns a chat's images into what the model reads, through the model's own processor.

An image enters a prompt twice. The prompt builder asks for the text that stands for it, which holds an image
token for each of its embeddings. The engine later asks for its pixels, unless its tokens are in the cache.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from io import BytesIO
from itertools import groupby
from typing import Any

import torch
from PIL import Image

from worker.engine.devices import first_line
from worker.engine.sequence import ImageSpan
from worker.errors import InvalidRequest
from worker.protocol import ImagePart
from worker.protocol.images import MAX_IMAGE_PIXELS

MAX_ASPECT_RATIO = 200
"""Some processors scale an image's short side to a fixed length, so a thin strip would take gigabytes."""
MAX_PIXELS_AT_ONCE = 250_000_000
"""The plain path decodes all of a prompt's images together, and each pixel then takes about seven bytes."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_KNOWN_SIZES = 256
# The inputs that tell some models which tokens are image tokens.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class LazyImage:
    """A `PromptImage`. Its pixels take up to 100 MB, so it has them only from `prepare` to `release`."""

    def __init__(self, part: ImagePart, start: Callable[[ImagePart], Future[dict[str, Any]]]) -> None:
        self.part = part
        self.digest = hashlib.sha256(part.data.encode()).digest()
        self._start = start
        self._processing: Future[dict[str, Any]] | None = None

    def prepare(self) -> bool:
        if self._processing is None:
            self._processing = self._start(self.part)
            return False
        return self._processing.done()

    def release(self) -> None:
        self._processing = None

    def processed(self) -> dict[str, Any]:
        """The processor's output, which it waits for if need be. Raises `InvalidRequest`."""
        return (self._processing or self._start(self.part)).result()


class ImageReader:
    """One model's processor. Its methods block, are safe in threads, and raise `InvalidRequest`."""

    def __init__(self, processor: Any, token_id: int, options: dict[str, Any], *, both_ways: bool) -> None:
        """Raises `ValueError` for a processor whose prompts cannot be put together image by image.

        `token_id` is the image token, and `both_ways` says that a run of those attends to all of itself.
        """
        self._processor = processor
        self._token_id = token_id
        self._options = options
        self._both_ways = both_ways
        self.placeholder: str = processor.image_token
        """What the chat template writes for an image."""
        self._ids_for = functools.lru_cache(_KNOWN_SIZES)(self._process_blank)
        self._check_processor()

    def text(self, part: ImagePart) -> str:
        """What replaces the image's placeholder. It depends on the size alone, so no pixel is decoded."""
        return str(self._processor.tokenizer.decode(self._ids(part), clean_up_tokenization_spaces=False))

    def locate(
        self, tokens: list[int], parts: tuple[ImagePart, ...], thread: Executor
    ) -> tuple[ImageSpan, ...]:
        """Where each image is in a prompt that has the `text` of each. `thread` will process the pixels."""
        spans, end = [], 0
        places = [position for position, token in enumerate(tokens) if token == self._token_id]
        expected = [self._trimmed(self._ids(part)) for part in parts]
        mismatch = InvalidRequest("the prompt's image tokens are not those of its images", field="inputs")
        if len(places) != sum(ids.count(self._token_id) for ids in expected):
            raise mismatch
        for part, ids in zip(parts, expected, strict=True):
            start = tokens.index(self._token_id, end)
            end = start + len(ids)
            if tokens[start:end] != ids:
                raise mismatch
            image = LazyImage(part, functools.partial(thread.submit, self._process_parts))
            blocks = tuple(self._runs(ids, start)) if self._both_ways else ()
            spans.append(ImageSpan(start, end, image, blocks, self.inputs))
        return tuple(spans)

    def inputs(self, images: tuple[LazyImage, ...], tokens: list[int], model: Any) -> dict[str, Any]:
        """The model's arguments besides `input_ids`, on its device, for tokens with just these images."""
        parts = [image.part for image in images]
        arguments = dict(images[0].processed() if len(images) == 1 else self._process_parts(*parts))
        del arguments["input_ids"]
        for name in arguments.keys() & _TOKEN_TYPES:
            arguments[name] = (torch.tensor([tokens]) == self._token_id).long()
        return {name: _placed(value, model) for name, value in arguments.items()}

    def _ids(self, part: ImagePart) -> list[int]:
        return self._ids_for(_size(part))

    def _process_blank(self, size: tuple[int, int]) -> list[int]:
        ids: list[int] = self._process([Image.new("RGB", size, "white")])["input_ids"][0].tolist()
        return ids

    def _process_parts(self, *parts: ImagePart) -> dict[str, Any]:
        if sum(math.prod(_size(part)) for part in parts) > MAX_PIXELS_AT_ONCE:
            problem = f"this model's images may have {MAX_PIXELS_AT_ONCE // 10**6} megapixels together"
            raise InvalidRequest(problem, field="input")
        return self._process([_decoded(part) for part in parts])

    def _process(self, images: list[Image.Image]) -> dict[str, Any]:
        text = self.placeholder * len(images)
        try:
            output = self._processor(
                text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **self._options
            )
        except ValueError as error:
            raise InvalidRequest(
                f"the model cannot read an image: {first_line(error)}", field="input"
            ) from None
        return {name: value for name, value in output.items() if name != "attention_mask"}

    def _trimmed(self, ids: list[int]) -> list[int]:
        """From the first image token to the last. The text around those may merge with the prompt's."""
        return ids[ids.index(self._token_id) : len(ids) - ids[::-1].index(self._token_id)]

    def _runs(self, ids: list[int], start: int) -> Iterator[range]:
        for token, run in groupby(ids):
            end = start + len(list(run))
            if token == self._token_id:
                yield range(start, end)
            start = end

    def _check_processor(self) -> None:
        if (
            unknown := self._options.keys()
            - self._processor.image_processor.valid_kwargs.__annotations__.keys()
        ):
            raise ValueError(f"it has no option {min(unknown)!r}")
        images = [Image.new("RGB", size, "white") for size in ((64, 64), (96, 48))]
        together = self._process(images)
        ids = together.pop("input_ids")
        if (ids == self._token_id).sum() <= len(images):
            raise ValueError("its images do not take the place of tokens")
        tokenizer = self._processor.tokenizer
        texts = [
            tokenizer.decode(self._ids_for(image.size), clean_up_tokenization_spaces=False)
            for image in images
        ]
        if tokenizer.encode("".join(texts), add_special_tokens=False) != ids[0].tolist():
            raise ValueError("the text that stands for an image depends on the rest of the prompt")
        for name, value in together.items():
            is_for_each_token = torch.is_tensor(value) and value.shape[:2] == ids.shape
            is_known = name in _TOKEN_TYPES and torch.equal(value.bool(), ids == self._token_id)
            if is_for_each_token and not is_known:
                raise ValueError(f"it needs {name} for each token")


def _placed(value: Any, model: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return value.to(model.device, model.dtype if value.is_floating_point() else None)


@contextmanager
def _opened(part: ImagePart) -> Iterator[Image.Image]:
    """The image with only its header read. Submitting checks an image too, but a plugin may have added it."""
    too_large = InvalidRequest(
        f"an image may have at most {MAX_IMAGE_PIXELS // 10**6} megapixels", field="input"
    )
    try:
        with Image.open(BytesIO(part.read()), formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_large
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                problem = f"an image's long side may be at most {MAX_ASPECT_RATIO} times its short side"
                raise InvalidRequest(problem, field="input")
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except (InvalidRequest, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise errors of many kinds.
        raise InvalidRequest("an image is damaged, or is no PNG or JPEG", field="input") from None


def _size(part: ImagePart) -> tuple[int, int]:
    with _opened(part) as image:
        return image.size


def _decoded(part: ImagePart) -> Image.Image:
    """The image in RGB, as a person sees it on a white page."""
    with _opened(part) as image:
        if image.mode.startswith("I"):  # Converting 16-bit grey would clip it to white.
            return image.point(lambda value: value / 257).convert("RGB")
        if image.has_transparency_data:
            page, picture = Image.new("RGB", image.size, "white"), image.convert("RGBA")
            page.paste(picture, mask=picture)
            return page
        return image.convert("RGB")
