"""Replays decode steps as CUDA graphs, so that Python launches one thing a step and not hundreds.

A graph repeats the same kernels on the same memory. So a step is padded to one of a few sizes, and its
arrays are copied into one buffer that never moves.
"""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.devices import first_line, upload
from worker.engine.gpu.kernels.attention import Rows

MAX_ROWS = 512
"""Past this many rows, a step takes so long that launching it from Python costs nothing."""
# All but the last array of `Rows` have a number for each row.
_ARRAYS = len(Rows._fields) - 1
_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, MAX_ROWS + 1, 32))


def padded(rows: int) -> int:
    """The size at which a step of this many rows runs, up to `MAX_ROWS`."""
    return _SIZES[bisect.bisect_left(_SIZES, min(rows, MAX_ROWS))]


class DecodeSteps:
    """Runs steps from fixed buffers at padded sizes: eagerly at first, and as graphs after `capture`."""

    def __init__(
        self, step: Callable[[Rows], Tensor], logits: Tensor, *, pages: int, spare_page: int
    ) -> None:
        """`step` gives the logits of all its rows. They are kept in `logits`, whose length is `padded`.

        `pages` is the most that the page tables of one batch list together.
        """
        self._step = step
        self._logits = logits
        self._spare_page = spare_page
        self._buffer = logits.new_empty(_ARRAYS * len(logits) + pages + 1, dtype=torch.int32)
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        """By size. A size that has none runs eagerly."""

    def fits(self, batch: Batch) -> bool:
        most = len(self._logits)
        return len(batch) <= most and _ARRAYS * most + len(batch.pages) < len(self._buffer)

    def run(self, batch: Batch, rope_positions: np.ndarray) -> Tensor:
        """The logits of every row of the batch. The next call overwrites them."""
        size = padded(len(batch))
        self._load(batch, rope_positions, size)
        if size in self.graphs:
            self.graphs[size].replay()
        else:
            self._compute(size)
        return self._logits[: len(batch)]

    def capture(self) -> None:
        """Records a graph of each size whose step does not wait for the device, and logs the others."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        failures = {}
        # The largest goes first, so that the others fit into the memory that it leaves in the pool.
        for size in reversed([size for size in _SIZES if size <= len(self._logits)]):
            self._load(Batch([]), np.zeros(0), size)
            try:
                self._rehearse(size)
                self.graphs[size] = self._record(size, pool, stream)
            except RuntimeError as error:
                torch.cuda.synchronize()  # This raises if the device itself has failed.
                failures[size] = first_line(error)
        if failures:
            size = min(failures)
            logger.info("Not using CUDA graphs from {} rows up: {}", size, failures[size])

    def _record(self, size: int, pool: Any, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._compute(size)
            finally:
                graph.capture_end()
        return graph

    def _compute(self, size: int) -> None:
        self._logits[:size].copy_(self._step(self._rows(size)))

    def _rehearse(self, size: int) -> None:
        """Runs a step for real, which sets libraries up. A wait raises here, where that does no harm."""
        self._compute(size)
        try:
            torch.cuda.set_sync_debug_mode("error")
            self._compute(size)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()

    def _load(self, batch: Batch, rope_positions: np.ndarray, size: int) -> None:
        """Fills the buffer. A padding row is token 0 at position 0 of a page that no sequence has."""
        arrays = np.zeros((_ARRAYS, size), np.int32)
        arrays[-1] = len(batch.pages)
        arrays[:, : len(batch)] = batch.tokens, rope_positions, batch.positions, batch.page_tables
        values = np.concatenate([arrays.ravel(), batch.pages, [self._spare_page]], dtype=np.int32)
        self._buffer[: len(values)].copy_(upload(values, self._buffer.device, np.int32))

    def _rows(self, size: int) -> Rows:
        return Rows(*self._buffer.tensor_split([size * (1 + number) for number in range(_ARRAYS)]))
