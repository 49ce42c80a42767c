"""The options and the draw of sampling/, as two kernels with one program for each row of logits.

They read a sequence's options and counts from its slot in a `SlotTable`, and keep the counts up to date.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.engine.sampling.sampler import token_salts

_MAX_BLOCK = 8192
_WARPS = 16

# BLAKE2b's initial values (RFC 7693), and its parameter word for an 8-byte digest with no key.
_IV = tl.constexpr((
    0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1,
    0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179,
))  # fmt: skip
_PARAMETERS = tl.constexpr(0x01010008)
# Our message has two words. A hexadecimal digit for each round, the first lowest, says where it takes each.
_SEED_TURNS = tl.constexpr(0xA0F69841D3A0)
_POSITION_TURNS = tl.constexpr(0x816C52E93D81)


class SlotTable(NamedTuple):
    """What the kernels know of each sequence that is being sampled. Each tensor has a row for each slot."""

    options: Tensor
    """float32, in the order of `NEUTRAL_OPTIONS`."""
    counters: Tensor
    """int64: whether it samples, its seed, and how many tokens it has."""
    counts: Tensor
    """int32, for each token: twice its count in the reply, plus one if it is in the prompt."""
    biases: Tensor
    """float32, for each token."""


NEUTRAL_OPTIONS = {
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "temperature": 1.0,
    "top_k": 0.0,
    "top_p": 1.0,
    "min_p": 0.0,
}
"""The options that the kernels apply, each with the value at which it does nothing."""
_OPTION_COUNT = tl.constexpr(len(NEUTRAL_OPTIONS))


def apply_options(logits: Tensor, table: SlotTable, slots: Tensor) -> Tensor:
    """The scores to draw from, in float32: `-inf` where a token is ruled out."""
    scores = torch.empty_like(logits, dtype=torch.float32)
    _apply_options[(len(logits),)](
        logits, scores, slots, table.options, table.counts, table.biases, **_sizes(logits)
    )
    return scores


def draw(scores: Tensor, table: SlotTable, slots: Tensor) -> Tensor:
    """Each row's token, as a column. The table then counts that token as part of the reply."""
    ids = scores.new_empty((len(scores), 1), dtype=torch.int64)
    salts = token_salts(scores.shape[1], scores.device)
    _draw[(len(scores),)](scores, ids, slots, table.counters, table.counts, salts, **_sizes(scores))
    return ids


def _sizes(logits: Tensor) -> dict[str, int]:
    vocabulary = logits.shape[1]
    block = min(_MAX_BLOCK, triton.next_power_of_2(vocabulary))
    return {"VOCABULARY": vocabulary, "BLOCK": block, "num_warps": _WARPS}


@triton.jit
def _apply_options(
    logits: tl.tensor, scores: tl.tensor, slots: tl.tensor, option_table: tl.tensor, counts: tl.tensor,
    biases: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    logits += tl.program_id(0).to(tl.int64) * VOCABULARY
    scores += tl.program_id(0).to(tl.int64) * VOCABULARY
    options = option_table + slot * _OPTION_COUNT
    repetition, frequency, presence = tl.load(options), tl.load(options + 1), tl.load(options + 2)
    temperature, top_k = tl.load(options + 3), tl.load(options + 4)
    top_p, min_p = tl.load(options + 5), tl.load(options + 6)

    highest = tl.full([BLOCK], -math.inf, tl.float32)
    lowest = tl.full([BLOCK], math.inf, tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        real = ids < VOCABULARY
        count = tl.load(counts + slot * VOCABULARY + ids, mask=real, other=0)
        score = tl.load(logits + ids, mask=real, other=-math.inf).to(tl.float32)
        score += tl.load(biases + slot * VOCABULARY + ids, mask=real, other=0.0)
        score = tl.where(count > 0, tl.where(score < 0, score * repetition, score / repetition), score)
        score = tl.where(count > 1, score - (count >> 1) * frequency - presence, score)
        score /= temperature
        tl.store(scores + ids, score, mask=real)
        highest = tl.maximum(highest, score)
        lowest = tl.minimum(lowest, tl.where(score > -math.inf, score, math.inf))
    # Other threads of this program read those scores next.
    tl.debug_barrier()

    best = tl.max(highest, 0)
    worst = tl.min(lowest, 0)
    cutoff = worst
    if top_k > 0:
        cutoff = _find_cutoff(scores, cutoff, best, top_k, False, VOCABULARY, BLOCK)
    if top_p < 1:
        mass, _, _ = _weigh(scores, cutoff, best, True, VOCABULARY, BLOCK)
        cutoff = _find_cutoff(scores, cutoff, best, top_p * mass, True, VOCABULARY, BLOCK)
    if min_p > 0:
        cutoff = tl.maximum(cutoff, best + tl.log(min_p))
    if cutoff > worst:
        for start in range(0, VOCABULARY, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            real = ids < VOCABULARY
            score = tl.load(scores + ids, mask=real)
            tl.store(scores + ids, tl.where(score < cutoff, -math.inf, score), mask=real)


@triton.jit
def _find_cutoff(
    scores: tl.tensor, low: tl.tensor, best: tl.tensor, wanted: tl.tensor, BY_PROBABILITY: tl.constexpr,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest score from `low` up at which the tokens that reach it weigh `wanted`.

    It bisects, which costs far less than sorting. Both bounds move to scores that occur, so it ends exactly.
    """
    high = best
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        weight, next_up, next_down = _weigh(scores, middle, best, BY_PROBABILITY, VOCABULARY, BLOCK)
        low = tl.where(weight >= wanted, next_up, low)
        high = tl.where(weight >= wanted, high, next_down)
    return low


@triton.jit
def _weigh(
    scores: tl.tensor, bound: tl.tensor, best: tl.tensor, BY_PROBABILITY: tl.constexpr,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The weight of the tokens that reach `bound`, their lowest score, and the highest score of the rest."""
    weight = tl.zeros([BLOCK], tl.float32)
    next_up = tl.full([BLOCK], math.inf, tl.float32)
    next_down = tl.full([BLOCK], -math.inf, tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        score = tl.load(scores + ids, mask=ids < VOCABULARY, other=-math.inf)
        weight += tl.where(score >= bound, tl.exp(score - best) if BY_PROBABILITY else 1.0, 0.0)
        next_up = tl.minimum(next_up, tl.where(score >= bound, score, math.inf))
        next_down = tl.maximum(next_down, tl.where(score < bound, score, -math.inf))
    return tl.sum(weight, 0), tl.min(next_up, 0), tl.max(next_down, 0)


@triton.jit
def _draw(
    scores: tl.tensor, drawn: tl.tensor, slots: tl.tensor, counters: tl.tensor, counts: tl.tensor,
    salts: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    scores += tl.program_id(0).to(tl.int64) * VOCABULARY
    counters += slot * 3
    samples, length = tl.load(counters) != 0, tl.load(counters + 2)
    key = tl.zeros([], tl.uint64)
    if samples:
        key = _noise_key(tl.load(counters + 1).to(tl.uint64), length.to(tl.uint64))

    highest = tl.full([BLOCK], -math.inf, tl.float32)
    winners = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        real = ids < VOCABULARY
        score = tl.load(scores + ids, mask=real, other=-math.inf)
        if samples:
            score += _gumbel(tl.load(salts + ids, mask=real), key.to(tl.int32), (key >> 32).to(tl.int32))
        winners = tl.where(score > highest, ids, winners)
        highest = tl.where(score > highest, score, highest)
    token = tl.min(tl.where(highest == tl.max(highest, 0), winners, VOCABULARY), 0)

    tl.store(drawn + tl.program_id(0), token)
    tl.store(counters + 2, length + 1)
    tl.atomic_add(counts + slot * VOCABULARY + token, 2)


@triton.jit
def _gumbel(salts: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    """The noise of sampling/sampler.py, so that a seed means the same on every path."""
    bits = (salts ^ first_key) * 0x2C1B3C6D
    bits = ((bits ^ ((bits >> 16) & 0xFFFF)) + second_key) * 0x297A2D39
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x45D9F3B5
    uniform = tl.minimum((tl.abs(bits.to(tl.float32)) + 0.5) * 2**-31, 1 - 2**-24)
    # This is -log1p(-uniform). Near zero, where the winners are, only the series keeps the digits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    return -tl.log(tl.where(uniform < 1 / 16, series, -tl.log(1 - uniform)))


@triton.jit
def _noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The 8-byte BLAKE2b digest of two little-endian words, as `hashlib` gives it."""
    first = _word(_IV[0]) ^ _word(_PARAMETERS)
    a0, a1, a2, a3 = first, _word(_IV[1]), _word(_IV[2]), _word(_IV[3])
    b0, b1, b2, b3 = _word(_IV[4]), _word(_IV[5]), _word(_IV[6]), _word(_IV[7])
    c0, c1, c2, c3 = _word(_IV[0]), a1, a2, a3
    # The message is 16 bytes long, and this block is its last.
    d0, d1, d2, d3 = b0 ^ 16, b1, b2 ^ _word(2**64 - 1), b3
    for number in range(12):
        turns = (_word(_SEED_TURNS) >> (4 * number)) & 15, (_word(_POSITION_TURNS) >> (4 * number)) & 15
        a0, b0, c0, d0 = _mix(a0, b0, c0, d0, 0, seed, position, turns)
        a1, b1, c1, d1 = _mix(a1, b1, c1, d1, 2, seed, position, turns)
        a2, b2, c2, d2 = _mix(a2, b2, c2, d2, 4, seed, position, turns)
        a3, b3, c3, d3 = _mix(a3, b3, c3, d3, 6, seed, position, turns)
        a0, b1, c2, d3 = _mix(a0, b1, c2, d3, 8, seed, position, turns)
        a1, b2, c3, d0 = _mix(a1, b2, c3, d0, 10, seed, position, turns)
        a2, b3, c0, d1 = _mix(a2, b3, c0, d1, 12, seed, position, turns)
        a3, b0, c1, d2 = _mix(a3, b0, c1, d2, 14, seed, position, turns)
    return first ^ a0 ^ c0


@triton.jit
def _word(value: tl.constexpr) -> tl.tensor:
    return tl.full([], value, tl.uint64)


@triton.jit
def _mix(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, turn: tl.constexpr, seed: tl.tensor,
    position: tl.tensor, turns: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """BLAKE2b's function G, which takes the message words of this turn and the next."""
    a += b + seed * (turns[0] == turn) + position * (turns[1] == turn)
    d ^= a
    d = (d >> 32) | (d << 32)
    c += d
    b ^= c
    b = (b >> 24) | (b << 40)
    a += b + seed * (turns[0] == turn + 1) + position * (turns[1] == turn + 1)
    d ^= a
    d = (d >> 16) | (d << 48)
    c += d
    b ^= c
    return a, (b >> 63) | (b << 1), c, d
