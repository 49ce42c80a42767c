"""Sizes and allocates the KV cache."""

import math
from collections import Counter
from typing import NamedTuple

import torch

from worker.engine import devices
from worker.engine.sequence import RunnerLimits
from worker.errors import ConfigError

_MIB = 2**20
# Even a worker with one slot keeps a few conversations between their turns.
_MIN_CONTEXTS = 4


class LayerShape(NamedTuple):
    """One layer's part of the cache: the shape of a token's keys and values, and their device."""

    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device
    page_size: int = 16
    """In tokens, and the same in every layer. The native kernel states its own."""

    @property
    def page_bytes(self) -> int:
        return self.page_size * 2 * self.heads * self.head_size * self.dtype.itemsize


class Budget(NamedTuple):
    """What the operator asks of a batched runner and its cache."""

    context: int
    concurrency: int
    kv_memory: int | None = None
    prefill_tokens: int | None = None


def plan(layers: list[LayerShape], budget: Budget, default_prefill_tokens: int) -> RunnerLimits:
    """The limits of a batched runner whose cache has these layers. Raises `ConfigError` or `MemoryError`."""
    return RunnerLimits(
        sequences=budget.concurrency,
        pages=count_pages(layers, budget),
        page_size=layers[0].page_size,
        prefill_tokens=budget.prefill_tokens or default_prefill_tokens,
    )


def count_pages(layers: list[LayerShape], budget: Budget) -> int:
    """How many pages the cache gets. A page spans all layers, so the device with the least room decides."""
    page_bytes: Counter[torch.device] = Counter()
    for layer in layers:
        page_bytes[layer.device] += layer.page_bytes
    free = {device: devices.free_memory(device) for device in page_bytes}

    if budget.kv_memory is None:
        one_context = math.ceil(budget.context / layers[0].page_size)
        pages = max(budget.concurrency, _MIN_CONTEXTS) * one_context
        for device, size in page_bytes.items():
            pages = min(pages, _default_share(device, free[device], size * one_context) // size)
        if pages < 1:
            raise MemoryError("the model leaves no memory for its cache")
    else:
        pages = budget.kv_memory // page_bytes.total()
        most = min(free[device] // size for device, size in page_bytes.items())
        if pages < 1:
            raise ConfigError(f"--kv-memory is too small: one page takes {page_bytes.total():,} bytes.")
        if pages > most:
            room = most * page_bytes.total() // _MIB
            raise ConfigError(f"--kv-memory is more than the {room:,} MiB that the model leaves free.")
    return pages


def _default_share(device: torch.device, free: int, one_context: int) -> int:
    if device.type == "cuda":
        # The rest is for a step's activations and logits, and the keys that attention gathers.
        return max(free * 9 // 10 - 1024 * _MIB, free // 2)
    # Main memory is shared with everything else, and running out of it kills the process.
    # Cached prefixes will fill whatever is set aside here.
    return min(max(free // 4, one_context), free // 2)


def allocate(layers: list[LayerShape], pages: int) -> list[torch.Tensor]:
    """Each layer's cache. It is uninitialized, so a CPU commits a page's memory on its first write.

    One spare page follows the last. No sequence gets it, so the rows that only pad a step can write there.
    """
    return [
        torch.empty((pages + 1) * page_size, 2, heads, head_size, dtype=dtype, device=device)
        for heads, head_size, dtype, device, page_size in layers
    ]
