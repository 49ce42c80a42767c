"""One step's work as flat arrays, which is the form that every runner takes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from worker.engine.sequence import Chunk, ImageSpan, Sequence


class ImageRows(NamedTuple):
    """The part of an image that a batch holds: its positions in the sequence, and where their rows begin."""

    sequence: Sequence
    span: ImageSpan
    positions: range
    first_row: int


class Batch:
    """The tokens of one step, packed end to end. Each token is a row, and each array holds int32.

    The chunks are ordered from short to long, and then from the longest context down, so that chunks which
    can share an attention call lie side by side. A runner returns its logits in this order.
    """

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self.chunks = sorted(chunks, key=lambda chunk: (chunk.length, -chunk.end))
        tokens: list[int] = []
        positions: list[int] = []
        page_tables: list[int] = []
        pages: list[int] = []
        output_rows: list[int] = []
        self.images: list[ImageRows] = []
        """Empty unless some rows are an image's, whose embeddings the runner has to put in place."""
        for chunk in self.chunks:
            if chunk.sequence.images:
                self.images += _image_rows(chunk, len(tokens))
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.end)
            page_tables += [len(pages)] * chunk.length
            pages += chunk.sequence.pages
            output_rows += range(len(tokens) - chunk.outputs, len(tokens))

        self.tokens = np.array(tokens, np.int32)
        self.positions = np.array(positions, np.int32)
        """Each row's position in its sequence."""
        self.pages = np.array(pages, np.int32)
        """The page tables of all the chunks, one after the other."""
        self.page_tables = np.array(page_tables, np.int32)
        """Where each row's page table begins in `pages`."""
        self.output_rows = np.array(output_rows, np.int32)
        """The rows whose logits are needed, in ascending order."""

    def __len__(self) -> int:
        return len(self.tokens)

    def slots(self, page_size: int) -> np.ndarray:
        """Where in the cache each row's key and value go, as `page * page_size + offset`."""
        pages: np.ndarray = self.pages[self.page_tables + self.positions // page_size]
        slots: np.ndarray = pages * page_size + self.positions % page_size
        return slots


def _image_rows(chunk: Chunk, first_row: int) -> Iterable[ImageRows]:
    for span in chunk.sequence.images_in(chunk.start, chunk.end):
        positions = range(max(span.start, chunk.start), min(span.end, chunk.end))
        yield ImageRows(chunk.sequence, span, positions, first_row + positions.start - chunk.start)
