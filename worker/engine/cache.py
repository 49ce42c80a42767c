"""Sizes and allocates the KV cache."""

from collections import Counter
from typing import NamedTuple

import torch

from worker.engine import devices
from worker.errors import ConfigError

PAGE_SIZE = 16
_MIB = 2**20
# Even a worker with one slot keeps a few conversations between their turns.
_LEAST_CONTEXTS = 4


class LayerShape(NamedTuple):
    """What one layer stores for a token, and where."""

    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * 2 * self.heads * self.head_size * self.dtype.itemsize


class Budget(NamedTuple):
    """What the operator asks of the cache."""

    context: int
    concurrency: int
    kv_memory: int | None = None


def count_pages(layers: list[LayerShape], budget: Budget) -> int:
    """A page spans all layers, so the device with the least room decides. Raises `ConfigError`."""
    page_bytes: Counter[torch.device] = Counter()
    for layer in layers:
        page_bytes[layer.device] += layer.page_bytes
    free = {device: devices.free_memory(device) for device in page_bytes}

    if budget.kv_memory is None:
        one_context = -(-budget.context // PAGE_SIZE)
        shares = (
            _default_share(each, free[each], size * one_context) // size for each, size in page_bytes.items()
        )
        pages = min(*shares, max(budget.concurrency, _LEAST_CONTEXTS) * one_context)
        if pages < 1:
            raise ConfigError("The model leaves no memory for its cache. Try --quantize, or a smaller model.")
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
    """Uninitialized, so that a CPU commits a page's memory only when it is first written."""
    return [
        torch.empty(pages * PAGE_SIZE, 2, heads, head_size, dtype=dtype, device=device)
        for heads, head_size, dtype, device in layers
    ]
