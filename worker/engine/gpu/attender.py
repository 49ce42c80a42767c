"""One step's attention through the Triton kernels."""

import numpy as np
import torch
from torch import Tensor

from worker.engine.attention.base import Layer
from worker.engine.devices import upload
from worker.engine.gpu.kernels import attention as kernels

MAX_DECODE_TOKENS = 16
"""A chunk of up to this many tokens, such as a token and its draft, is attended to row by row."""


class KernelAttender:
    """Attends in place over the cache. The rows that decode come first, and the prompts' chunks follow."""

    def __init__(self, cache: list[Tensor], page_size: int, rows: kernels.Rows, prompts: list[int]) -> None:
        """`prompts` has the lengths of the chunks that are longer than `MAX_DECODE_TOKENS`."""
        self.cache = cache
        self.page_size = page_size
        self.rows = rows
        self._prompts = prompts
        self._decoding = len(rows.tokens) - sum(self._prompts)
        self._tiles: dict[int, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not layer.shared:
            kernels.write_cache(self.cache[layer.number], self.page_size, self.rows, key, value)
        return self.read(layer, query.contiguous())

    def read(self, layer: Layer, query: Tensor) -> Tensor:
        """Attention for rows whose own keys and values are in the cache already."""
        cache, output = self.cache[layer.number], torch.empty_like(query)
        if self._decoding:
            kernels.attend_rows(layer, cache, self.page_size, self.rows, self._decoding, query, output)
        if self._prompts:
            tiles = self._plan_tiles(kernels.tile_tokens(query, cache))
            kernels.attend_tiles(layer, cache, self.page_size, self.rows, tiles, query, output)
        return output

    def _plan_tiles(self, size: int) -> Tensor:
        if size not in self._tiles:
            tiles, end = [], self._decoding
            for length in self._prompts:
                start, end = end, end + length
                tiles += [(row, min(size, end - row)) for row in range(start, end, size)]
            # Later tiles have more keys to read, so they start first.
            self._tiles[size] = upload(tiles[::-1], self.rows.tokens.device, np.int32)
        return self._tiles[size]
