"""Attention over a paged cache in plain torch, which runs on any device.

A slot is `page * page_size + offset`. A sequence reads only slots that it has written itself, even
as padding. Masking would not be enough: a stale NaN times a weight of zero is still NaN.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from worker.engine.attention.base import Layer
from worker.engine.batch import Batch
from worker.engine.devices import upload
from worker.engine.sequence import Chunk

# Bounds the copy of keys and values that a group of several sequences makes.
_MAX_GROUP_TOKENS = 65_536
# Padding up to this length costs less than another group would.
_FREE_PADDING_TOKENS = 256
# Fused kernels want aligned masks, and some compile once per shape.
_ALIGNMENT = 16
# Bounds the scores that exist at once where no fused kernel applies: 128 MiB in float32.
_MAX_SCORES = 2**25


class _Reads(NamedTuple):
    """The cache slots that one group of chunks attends to, and their mask."""

    slots: Tensor
    """[chunk * key], flat."""
    mask: Tensor
    """[chunk, 1, query, key], to be added to the scores."""


class PortableAttender:
    """One step's attention. It copies the keys and values that each group of chunks reads."""

    def __init__(self, batch: Batch, cache: list[Tensor], page_size: int) -> None:
        """`cache` has a tensor of [slot, key or value, head, dim] for each layer."""
        self._batch = batch
        self._cache = cache
        self._page_size = page_size
        self._groups = group_chunks(batch.chunks)
        self._group_sizes = [len(group) * group[0].length for group in self._groups]
        # Layers on one device with one window and block share these, so each is made once a step.
        self._writes: dict[torch.device, Tensor] = {}
        self._reads: dict[tuple[int, torch.device, int | None, int | None], _Reads] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache = self._cache[layer.number]
        device = cache.device
        if not layer.shared:
            if device not in self._writes:
                self._writes[device] = upload(self._batch.slots(self._page_size), device)
            cache.index_put_((self._writes[device],), torch.stack((key, value), 1))

        outputs = []
        # A layer that shares another's keys may be on another device than they are.
        for number, queries in enumerate(query.to(device).split_with_sizes(self._group_sizes)):
            group = self._groups[number]
            if (reads := self._reads.get((number, device, layer.window, layer.block))) is None:
                reads = self._plan_reads(group, layer, cache)
                self._reads[number, device, layer.window, layer.block] = reads
            stored = cache.index_select(0, reads.slots).view(len(group), -1, *cache.shape[1:])
            keys, values = stored.permute(2, 0, 3, 1, 4).unbind()
            if layer.softcap is not None or layer.sinks is not None:
                outputs.append(_unfused(layer, queries, keys, values, reads.mask))
            else:
                attend = _decode if group[0].length == 1 else _prefill
                outputs.append(attend(layer, queries, keys, values, reads.mask))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(query.device)

    def _plan_reads(self, group: list[Chunk], layer: Layer, cache: Tensor) -> _Reads:
        device, size = cache.device, self._page_size
        firsts = [_first_visible(layer, chunk.start) for chunk in group]
        width = max(chunk.end - first for chunk, first in zip(group, firsts, strict=True))
        width += -width % _ALIGNMENT

        table = np.zeros((len(group), 2 + max(len(chunk.sequence.pages) for chunk in group)), np.int64)
        for row, chunk, first in zip(table, group, firsts, strict=True):
            row[: 2 + len(chunk.sequence.pages)] = [first, chunk.start, *chunk.sequence.pages]
        first_key, first_query, pages = upload(table, device).tensor_split((1, 2), dim=1)

        key_positions = first_key + torch.arange(width, device=device)
        query_positions = first_query + torch.arange(group[0].length, device=device)
        written = key_positions.minimum(query_positions[:, -1:])
        slots = pages.gather(1, written // size) * size + written % size

        keys, queries = key_positions[:, None, None, :], query_positions[:, None, :, None]
        hidden = keys > queries
        if layer.sees_whole_images and (chunk := group[0]).length > 1:  # Such a chunk is alone in its group.
            for span in chunk.sequence.images_in(chunk.start, chunk.end):
                for block in span.blocks:
                    hidden &= (queries < block.start) | (keys >= block.stop)
        if layer.window:
            hidden |= keys <= queries - layer.window
        if layer.block:
            hidden |= keys < queries - queries % layer.block
        return _Reads(slots.flatten(), cache.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf))


def _first_visible(layer: Layer, position: int) -> int:
    """The earliest position that the token at `position` attends to."""
    window_start = position - layer.window + 1 if layer.window else 0
    block_start = position - position % layer.block if layer.block else 0
    return max(window_start, block_start)


def group_chunks(chunks: list[Chunk]) -> list[list[Chunk]]:
    """The chunks of each attention call, from chunks in the order of a `Batch`.

    Single tokens share a call with others of a like context length. A longer chunk has one to itself.
    """
    groups: list[list[Chunk]] = []
    for chunk in chunks:
        if groups and chunk.length == 1 and _fits(chunk, groups[-1]):
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    return groups


def _fits(chunk: Chunk, group: list[Chunk]) -> bool:
    padded = group[0].end
    is_alike = padded <= max(2 * chunk.end, _FREE_PADDING_TOKENS)
    return is_alike and padded * (len(group) + 1) <= _MAX_GROUP_TOKENS


# Keys and values are [chunk, head, key, dim] below. Several query heads may share each of their
# heads. Each layout avoids copying them for that, and `enable_gqa`, which with a mask is slow on CUDA.


def _decode(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attention for one token of each sequence. The query heads that share a key head act as its queries."""
    shared = queries.unflatten(1, (keys.shape[1], -1))
    return scaled_dot_product_attention(shared, keys, values, mask, scale=layer.scale).flatten(1, 2)


def _prefill(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attention for many tokens of one sequence. The key heads act as the batch."""
    shared = queries.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    keys, values = (states.transpose(0, 1).expand(-1, shared.shape[1], -1, -1) for states in (keys, values))
    output = scaled_dot_product_attention(shared, keys, values, mask, scale=layer.scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)


def _unfused(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attention with a soft cap or sinks, which torch's fused kernels lack.

    Its scores are held in memory, so a long chunk goes a few tokens at a time.
    """
    chunks, key_heads, width, _ = keys.shape
    tokens_at_once = max(1, _MAX_SCORES // (chunks * queries.shape[1] * width))
    # [chunk, key head, token, query head of that key head, dim]
    shared = queries.unflatten(0, (chunks, -1)).unflatten(2, (key_heads, -1)).transpose(1, 2)
    outputs = []
    for part, part_mask in zip(shared.split(tokens_at_once, 2), mask.split(tokens_at_once, 2), strict=True):
        scores = (part.flatten(2, 3) @ keys.mT).unflatten(2, part.shape[2:4])
        weights = _weights(layer, scores.float().mul_(layer.scale), part_mask[:, :, :, None])
        outputs.append((weights.to(values.dtype).flatten(2, 3) @ values).view(part.shape))
    return torch.cat(outputs, 2).transpose(1, 2).reshape(queries.shape)


def _weights(layer: Layer, scores: Tensor, mask: Tensor) -> Tensor:
    """Each key's weight, from scores of [chunk, key head, token, query head, key], which it overwrites."""
    if layer.softcap is not None:
        scores.div_(layer.softcap).tanh_().mul_(layer.softcap)
    scores.add_(mask)
    if layer.sinks is None:
        return scores.softmax(-1)
    sinks = layer.sinks.float().view(scores.shape[1], 1, -1, 1)
    return scores.sub_(scores.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp_()
