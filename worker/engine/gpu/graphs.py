"""Replays decode steps as CUDA graphs, so that Python launches one thing a step and not hundreds.

A graph repeats the same kernels on the same memory. So a step is padded to one of a few sizes, and its
arrays are copied into one buffer that never moves.
"""

import bisect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from worker.engine.batch import Batch
from worker.engine.devices import upload
from worker.engine.gpu.kernels.attention import Rows

MAX_ROWS = 512
"""Past this many rows, a step takes so long that launching it from Python costs nothing."""
# All but the last array of `Rows` have a number for each row.
_ARRAYS = len(Rows._fields) - 1
_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, MAX_ROWS + 1, 32))


class DecodeSteps:
    """Runs steps from fixed buffers at padded sizes: eagerly at first, and as graphs after `capture`."""

    def __init__(
        self, step: Callable[[Rows], Tensor], *, rows: int, pages: int, spare_page: int, device: torch.device
    ) -> None:
        """`step` gives the logits of all its rows. `rows` and `pages` size the buffer."""
        self._step = step
        self.sizes = _SIZES[: bisect.bisect_left(_SIZES, rows) + 1]
        self._spare_page = spare_page
        self._buffer = torch.empty(_ARRAYS * self.sizes[-1] + pages + 1, dtype=torch.int32, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    @property
    def is_captured(self) -> bool:
        return len(self._graphs) == len(self.sizes)

    def fits(self, batch: Batch) -> bool:
        return len(batch) <= self.sizes[-1] and _ARRAYS * self.sizes[-1] + len(batch.pages) < len(
            self._buffer
        )

    def run(self, batch: Batch, rope_positions: np.ndarray) -> Tensor:
        """The logits of every row of the batch. The next call overwrites them."""
        size = self.sizes[bisect.bisect_left(self.sizes, len(batch))]
        self._load(batch, rope_positions, size)
        if size not in self._graphs:
            return self._step(self._rows(size))[: len(batch)]
        graph, logits = self._graphs[size]
        graph.replay()
        return logits[: len(batch)]

    def capture(self) -> None:
        """Records a graph of each size. Raises `RuntimeError` if the step waits for the device."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        # The largest goes first, so that the others fit into the memory that it leaves in the pool.
        for size in reversed(self.sizes):
            self._load(Batch([]), np.zeros(0), size)
            self._rehearse(size)
            graph = torch.cuda.CUDAGraph()
            # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache each time.
            with torch.cuda.stream(stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    logits = self._step(self._rows(size))
                finally:
                    graph.capture_end()
            self._graphs[size] = graph, logits

    def _rehearse(self, size: int) -> None:
        """Runs a step for real, which sets libraries up. A wait raises here, where that does no harm."""
        self._step(self._rows(size))
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._step(self._rows(size))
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
