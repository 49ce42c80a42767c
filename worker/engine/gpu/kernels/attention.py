"""Attention that reads the paged cache in place, with an online softmax.

The order of every sum depends only on the token's own position. So what a token attends to comes out the
same, bit for bit, whichever other sequences share its step.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engine.attention.base import Layer

# A decoding token's keys are cut into at most this many spans, so that one chat keeps a whole GPU busy.
_SPANS = tl.constexpr(32)
_MIN_SPAN = tl.constexpr(128)
# About how many programs a launch needs to fill a large GPU.
_PROGRAMS = 1024
# The sizes of blocks, chosen to fit the 99 KiB of shared memory that the smallest supported GPUs have.
_KEY_BLOCK_BYTES = 16 * 1024
_QUERY_BLOCK_BYTES = 32 * 1024
# How many blocks of keys Triton loads ahead, and how many warps attend for a decoding token.
_STAGES = 3
_DECODE_WARPS = 4
_UNLIMITED = 2**30
# Stands for minus infinity where subtracting that from itself would give NaN.
_LOWEST = tl.constexpr(-1e30)
# Scores are kept in base 2, which the hardware's exponential has.
_LOG2_E = tl.constexpr(math.log2(math.e))


class Rows(NamedTuple):
    """The arrays of a `Batch`, on the device."""

    tokens: Tensor
    rope_positions: Tensor
    """The positions that the model encodes, which under LongRoPE are not those in the cache."""
    positions: Tensor
    page_tables: Tensor
    pages: Tensor

    @property
    def addresses(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arrays that place each row in the cache, which a kernel takes as `ROW_ARRAYS`."""
        return self.positions, self.page_tables, self.pages


ROW_ARRAYS = ("positions", "page_tables", "pages")


def write_cache(cache: Tensor, page_size: int, rows: Rows, key: Tensor, value: Tensor) -> None:
    """Stores each row's key and value in its slot."""
    width = key[0].numel()
    _write_cache[(len(key),)](
        cache,
        key.contiguous(),
        value.contiguous(),
        *rows.addresses,
        PAGE=page_size,
        WIDTH=width,
        PADDED=triton.next_power_of_2(width),
    )


def tile_tokens(query: Tensor, cache: Tensor) -> int:
    """How many tokens of a prompt one program attends for."""
    return _query_block(query, cache, _QUERY_BLOCK_BYTES) // (query.shape[1] // cache.shape[2])


def attend_tiles(
    layer: Layer, cache: Tensor, page_size: int, rows: Rows, tiles: Tensor, query: Tensor, output: Tensor
) -> None:
    """Attention for prompts. `tiles` has the first row and the length of each run of `tile_tokens`."""
    queries = _query_block(query, cache, _QUERY_BLOCK_BYTES)
    constants = _constants(layer, query, cache, page_size)
    _attend[(len(tiles), cache.shape[2])](
        query,
        cache,
        output,
        None,
        tiles,
        *rows.addresses,
        layer.sinks,
        layer.scale,
        *_limits(layer),
        QUERIES=queries,
        **constants,
        num_warps=8 if queries * constants["DIMS"] >= 128 * 128 else 4,
        num_stages=_STAGES,
    )


def attend_rows(
    layer: Layer, cache: Tensor, page_size: int, rows: Rows, count: int, query: Tensor, output: Tensor
) -> None:
    """Attention for each of the first `count` rows by itself, as in decoding."""
    _, heads, head_size = query.shape
    kv_heads = cache.shape[2]
    constants = _constants(layer, query, cache, page_size)
    partial = query.new_empty((count, heads, _SPANS.value, head_size), dtype=torch.float32)
    weights = query.new_empty((count, heads, _SPANS.value), dtype=torch.float32)
    # A program takes several spans in turn when there are programs enough. The sums do not change.
    programs = min(_SPANS.value, triton.cdiv(_PROGRAMS, count * kv_heads)) if query.is_cuda else 2
    _attend[(count, kv_heads, programs)](
        query,
        cache,
        partial,
        weights,
        None,
        *rows.addresses,
        layer.sinks,
        layer.scale,
        *_limits(layer),
        QUERIES=_query_block(query, cache, 0),
        **constants,
        num_warps=_DECODE_WARPS,
        num_stages=_STAGES,
    )
    _merge_spans[(count, heads)](
        partial,
        weights,
        output,
        rows.positions,
        *_limits(layer),
        HEAD_SIZE=head_size,
        DIMS=constants["DIMS"],
        KEYS=constants["KEYS"],
        num_warps=2,
    )


def _limits(layer: Layer) -> tuple[int, int]:
    return layer.window or _UNLIMITED, layer.block or _UNLIMITED


def _dims(query: Tensor) -> int:
    """The head size, padded to what a matrix instruction takes."""
    return max(16, 1 << (query.shape[2] - 1).bit_length())


def _query_block(query: Tensor, cache: Tensor, size: int) -> int:
    group: int = triton.next_power_of_2(query.shape[1] // cache.shape[2])
    return max(16, group, min(128, size // (_dims(query) * query.itemsize)))


def _constants(layer: Layer, query: Tensor, cache: Tensor, page_size: int) -> dict[str, float]:
    dims = _dims(query)
    return {
        "SOFTCAP": layer.softcap or 0,
        "PAGE": page_size,
        "KV_HEADS": cache.shape[2],
        "GROUP": query.shape[1] // cache.shape[2],
        "HEAD_SIZE": query.shape[2],
        "DIMS": dims,
        "KEYS": max(16, min(64, _KEY_BLOCK_BYTES // (dims * query.itemsize))),
    }


@triton.jit
def slot_of(
    position: tl.tensor, page_table: tl.tensor, pages: tl.tensor, PAGE: tl.constexpr, mask: tl.tensor = None
) -> tl.tensor:
    """Where a position of a sequence is in the cache."""
    page = tl.load(pages + page_table + position // PAGE, mask=mask)
    return page.to(tl.int64) * PAGE + position % PAGE


@triton.jit(do_not_specialize_on_alignment=ROW_ARRAYS)
def _write_cache(
    cache: tl.tensor, key: tl.tensor, value: tl.tensor, positions: tl.tensor, page_tables: tl.tensor,
    pages: tl.tensor, PAGE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    slot = slot_of(tl.load(positions + row), tl.load(page_tables + row), pages, PAGE)
    columns = tl.arange(0, PADDED)
    real = columns < WIDTH
    target = cache + slot * 2 * WIDTH + columns
    tl.store(target, tl.load(key + row * WIDTH + columns, mask=real), mask=real)
    tl.store(target + WIDTH, tl.load(value + row * WIDTH + columns, mask=real), mask=real)


@triton.jit
def _first_visible(position: tl.tensor, window: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.maximum(position - window + 1, position // block * block)


@triton.jit
def _plan_spans(first_key: tl.tensor, end: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where the first span begins, how long each is, and how many there are."""
    start = first_key // KEYS * KEYS
    length = tl.maximum(tl.cdiv(end - start, _SPANS * KEYS) * KEYS, _MIN_SPAN)
    return start, length, tl.cdiv(end - start, length)


@triton.jit(do_not_specialize=["window", "block"], do_not_specialize_on_alignment=ROW_ARRAYS)
def _attend(
    query: tl.tensor, cache: tl.tensor, output: tl.tensor, span_weights: tl.tensor, tiles: tl.tensor,
    positions: tl.tensor, page_tables: tl.tensor, pages: tl.tensor, sinks: tl.tensor, scale: tl.tensor,
    window: tl.tensor, block: tl.tensor, QUERIES: tl.constexpr, SOFTCAP: tl.constexpr, PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One key-value head's attention for a tile of a prompt or, without `tiles`, for spans of one row.

    The `GROUP` query heads that share the key-value head are rows of one block, so each key is read once.
    """
    kv_head = tl.program_id(1)
    if tiles is None:
        first_row = tl.program_id(0)
        token_count = 1
    else:
        first_row = tl.load(tiles + 2 * tl.program_id(0))
        token_count = tl.load(tiles + 2 * tl.program_id(0) + 1)
    first_position = tl.load(positions + first_row)
    page_table = tl.load(page_tables + first_row)
    first_key = _first_visible(first_position, window, block)
    end = first_position + token_count

    token = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    is_query = token < token_count
    query_index = (first_row + token).to(tl.int64) * (KV_HEADS * GROUP) + head
    position = first_position + token
    first_visible = _first_visible(position, window, block)
    dims = tl.arange(0, DIMS)[None, :]
    query_mask = is_query[:, None] & (dims < HEAD_SIZE)
    queries = tl.load(query + query_index[:, None] * HEAD_SIZE + dims, mask=query_mask, other=0.0)

    start, span_length, span_count = _plan_spans(first_key, end, KEYS)
    if tiles is not None:
        span_length = end - start
        span_count = 1
    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        highest = tl.full([QUERIES], _LOWEST, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        weighted = tl.zeros([QUERIES, DIMS], tl.float32)
        if sinks is not None:
            # The sink counts once. In a later span its score is `_LOWEST`, so it shrinks to nothing.
            highest = tl.where(span == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, highest)
            total += 1

        span_start = start + span * span_length
        for key_start in range(span_start, tl.minimum(span_start + span_length, end), KEYS):
            key_position = key_start + tl.arange(0, KEYS)
            # An unwritten slot may hold NaN, which a weight of zero would not hide. So it is never read.
            is_written = key_position < end
            slot = slot_of(key_position, page_table, pages, PAGE, is_written)
            stored = cache + (slot[:, None] * 2 * KV_HEADS + kv_head) * HEAD_SIZE + dims
            key_mask = is_written[:, None] & (dims < HEAD_SIZE)
            keys = tl.load(stored, mask=key_mask, other=0.0)
            values = tl.load(stored + KV_HEADS * HEAD_SIZE, mask=key_mask, other=0.0)

            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if SOFTCAP > 0:
                # tanh(x) is 2 * sigmoid(2 * x) - 1.
                scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
            else:
                scores *= scale * _LOG2_E
            seen = key_position[None, :]
            visible = (seen >= first_visible[:, None]) & (seen <= position[:, None])
            scores = tl.where(visible, scores, -math.inf)

            new_highest = tl.maximum(highest, tl.max(scores, 1))
            shrink = tl.exp2(highest - new_highest)
            shares = tl.exp2(scores - new_highest[:, None])
            total = total * shrink + tl.sum(shares, 1)
            weighted *= shrink[:, None]
            weighted = tl.dot(shares.to(values.dtype), values, weighted, input_precision="ieee")
            highest = new_highest

        total = tl.where(is_query, total, 1.0)
        if tiles is None:
            output_index = query_index * _SPANS + span
            tl.store(span_weights + output_index, highest + tl.log2(total), mask=is_query)
        else:
            output_index = query_index
        tl.store(
            output + output_index[:, None] * HEAD_SIZE + dims, weighted / total[:, None], mask=query_mask
        )


@triton.jit(do_not_specialize=["window", "block"], do_not_specialize_on_alignment=["positions"])
def _merge_spans(
    partial: tl.tensor, span_weights: tl.tensor, output: tl.tensor, positions: tl.tensor, window: tl.tensor,
    block: tl.tensor, HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Averages the results of one head's spans, each by its share of the softmax."""
    position = tl.load(positions + tl.program_id(0))
    _, _, span_count = _plan_spans(_first_visible(position, window, block), position + 1, KEYS)
    query_index = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    spans = query_index * _SPANS + tl.arange(0, _SPANS)
    is_span = tl.arange(0, _SPANS) < span_count
    dims = tl.arange(0, DIMS)

    weights = tl.load(span_weights + spans, mask=is_span, other=-math.inf)
    mask = is_span[:, None] & (dims[None, :] < HEAD_SIZE)
    results = tl.load(partial + spans[:, None] * HEAD_SIZE + dims[None, :], mask=mask, other=0.0)
    shares = tl.exp2(weights - tl.max(weights, 0))
    merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + query_index * HEAD_SIZE + dims, merged, mask=dims < HEAD_SIZE)
