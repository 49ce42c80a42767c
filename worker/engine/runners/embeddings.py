"""Puts images into a packed batch, by replacing rows of the embeddings that the text model is given.

Each family encodes and projects images in its own way, and each then calls its text model with
`inputs_embeds`. So the model's own forward pass makes an image's embeddings, and is stopped at that call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from worker.engine.batch import Batch, ImageRows
from worker.engine.devices import upload
from worker.engine.sequence import ImageSpan, Sequence


class _Embedded(Exception):
    """Ends a forward pass at the text model, with the embeddings that it was about to read."""


class ImageEmbeddings:
    """Encodes each image when a batch first reaches it, and keeps the result until a batch has passed it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._unfinished: dict[Sequence, tuple[ImageSpan, Tensor]] = {}
        """For each sequence, the image inside which its latest chunk ended."""

    @contextmanager
    def placed(self, batch: Batch) -> Iterator[None]:
        """Within the block, the model reads the batch's images in place of their tokens."""
        if not batch.images:
            yield
            return
        found = [(rows.first_row, self._embeddings(rows)) for rows in batch.images]

        def place(_: object, __: object, arguments: dict[str, Any]) -> None:
            for row, embeddings in found:
                arguments["inputs_embeds"][0, row : row + len(embeddings)] = embeddings

        with self._model.get_decoder().register_forward_pre_hook(place, with_kwargs=True):
            yield

    def forget(self, sequence: Sequence) -> None:
        self._unfinished.pop(sequence, None)

    def _embeddings(self, rows: ImageRows) -> Tensor:
        sequence, span, positions, _ = rows
        kept = self._unfinished.pop(sequence, None)
        whole = kept[1] if kept and kept[0] is span else self._encode(sequence, span)
        if positions.stop < span.end:
            self._unfinished[sequence] = span, whole
        return whole[positions.start - span.start : positions.stop - span.start]

    def _encode(self, sequence: Sequence, span: ImageSpan) -> Tensor:
        def stop(_: object, __: object, arguments: dict[str, Any]) -> None:
            raise _Embedded(arguments["inputs_embeds"][0])

        model, tokens = self._model, sequence.tokens[span.start : span.end]
        inputs = span.inputs((span.image,), tokens, model)
        try:
            with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
                model(input_ids=upload([tokens], model.device), use_cache=False, **inputs)
        except _Embedded as embedded:
            embeddings: Tensor = embedded.args[0]
            return embeddings
        raise ValueError("the model did not call its text model")
