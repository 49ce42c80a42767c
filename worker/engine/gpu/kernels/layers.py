"""What a Llama-family layer does between its matrix products, one kernel for each gap. Sums are float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engine.gpu.kernels.attention import ROW_ARRAYS, Rows, slot_of

_SWIGLU_BLOCK = 1024


def add_and_normalize(residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `update` to `residual` in place, and returns the RMS norm of the sum."""
    count, size = update.shape
    output = torch.empty_like(update)
    padded = triton.next_power_of_2(size)
    _add_and_normalize[(count,)](
        residual, update, weight, output, epsilon, SIZE=size, PADDED=padded, num_warps=8
    )
    return output


def rotate_and_cache(
    projected: Tensor,
    rotation: tuple[Tensor, Tensor],
    norms: tuple[Tensor, Tensor] | tuple[None, None],
    epsilon: float,
    cache: Tensor,
    page_size: int,
    rows: Rows,
) -> Tensor:
    """Applies RoPE, caches the keys and values, and returns the queries.

    A row of `projected` has the query heads, the key heads and then the value heads. `rotation` has the
    cosines and the sines, and `norms` the weights of the query and key norms, if the model has them.
    """
    _, _, kv_heads, head_size = cache.shape
    heads = projected.shape[1] // head_size - 2 * kv_heads
    query = projected.new_empty((len(projected), heads, head_size))
    _rotate_and_cache[(len(projected), kv_heads)](
        projected,
        query,
        cache,
        *rotation,
        *norms,
        *rows.addresses,
        epsilon,
        PAGE=page_size,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_SIZE=head_size,
        LINES=triton.next_power_of_2(heads // kv_heads + 1),
        HALF=triton.next_power_of_2(head_size // 2),
        num_warps=2,
    )
    return query


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, where each row has the gate and then the rest."""
    count, size = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty((count, size))
    _swiglu[(count, triton.cdiv(size, _SWIGLU_BLOCK))](gate_up, output, SIZE=size, BLOCK=_SWIGLU_BLOCK)
    return output


@triton.jit
def _add_and_normalize(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, output: tl.tensor, epsilon: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, PADDED)
    real = columns < SIZE
    index = tl.program_id(0).to(tl.int64) * SIZE + columns
    weights = tl.load(weight + columns, mask=real).to(tl.float32)
    total = tl.load(residual + index, mask=real, other=0.0)
    total += tl.load(update + index, mask=real, other=0.0).to(tl.float32)
    tl.store(residual + index, total, mask=real)
    tl.store(output + index, total * tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon) * weights, mask=real)


@triton.jit(do_not_specialize_on_alignment=ROW_ARRAYS)
def _rotate_and_cache(
    projected: tl.tensor, query: tl.tensor, cache: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    query_norm: tl.tensor, key_norm: tl.tensor, positions: tl.tensor, page_tables: tl.tensor,
    pages: tl.tensor, epsilon: tl.tensor, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr, LINES: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """One row's key-value head and its query heads. The first `GROUP` lines are queries, then the key."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    heads: tl.constexpr = KV_HEADS * GROUP
    half: tl.constexpr = HEAD_SIZE // 2
    line = tl.arange(0, LINES)[:, None]
    dims = tl.arange(0, HALF)[None, :]
    is_dim = dims < half
    is_query = (line < GROUP) & is_dim
    is_key = (line == GROUP) & is_dim

    # Dimension d turns together with d + half.
    head = tl.where(line < GROUP, kv_head * GROUP + line, heads + kv_head)
    source = projected + (row * (heads + 2 * KV_HEADS) + head) * HEAD_SIZE + dims
    x = tl.load(source, mask=is_query | is_key, other=0.0).to(tl.float32)
    y = tl.load(source + half, mask=is_query | is_key, other=0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / HEAD_SIZE + epsilon)
        x *= scale * _norm_weights(query_norm, key_norm, dims, is_dim, is_query)
        y *= scale * _norm_weights(query_norm, key_norm, dims + half, is_dim, is_query)
    cosine = tl.load(cosines + row * HEAD_SIZE + dims, mask=is_dim)
    sine = tl.load(sines + row * HEAD_SIZE + dims, mask=is_dim)
    first, second = x * cosine - y * sine, y * cosine + x * sine

    target = query + (row * heads + head) * HEAD_SIZE + dims
    tl.store(target, first, mask=is_query)
    tl.store(target + half, second, mask=is_query)
    slot = slot_of(tl.load(positions + row), tl.load(page_tables + row), pages, PAGE)
    stored = cache + (slot * 2 * KV_HEADS + kv_head) * HEAD_SIZE + tl.broadcast_to(dims, (LINES, HALF))
    tl.store(stored, first, mask=is_key)
    tl.store(stored + half, second, mask=is_key)
    # A head's value lies as far behind its key in the cache as in the projection.
    for offset in tl.static_range(KV_HEADS * HEAD_SIZE, (KV_HEADS + 1) * HEAD_SIZE, half):
        tl.store(stored + offset, tl.load(source + offset, mask=is_key), mask=is_key)


@triton.jit
def _norm_weights(
    query_norm: tl.tensor, key_norm: tl.tensor, dims: tl.tensor, is_dim: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    for_queries = tl.load(query_norm + dims, mask=is_dim)
    return tl.where(is_query, for_queries, tl.load(key_norm + dims, mask=is_dim)).to(tl.float32)


@triton.jit
def _swiglu(gate_up: tl.tensor, output: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < SIZE
    gate = tl.load(gate_up + row * 2 * SIZE + columns, mask=real).to(tl.float32)
    up = tl.load(gate_up + row * 2 * SIZE + SIZE + columns, mask=real).to(tl.float32)
    tl.store(output + row * SIZE + columns, gate * tl.sigmoid(gate) * up, mask=real)
