"""Turns rows of logits into tokens, each row under its own request's options.

The draw is the Gumbel-max trick, with noise that is a hash of (seed, position, token id). So no
generator has state that could be lost, and a rounding error in the logits changes a token only when
the best two all but tie. An inverse CDF would shift every later boundary instead.
"""

import functools
import hashlib
import math
import struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worker.engine.devices import upload
from worker.engine.sampling.processors import on_rows, process
from worker.engine.sequence import Sequence

# Rows at a time, which bounds the float32 copies that scoring a prompt makes.
_SCORED_ROWS = 64


class Draw(NamedTuple):
    """A sampled token, and the likeliest ones. Log-probabilities are the model's own, before any option."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


def sample(logits: Tensor, sequences: list[Sequence]) -> list[Draw | None]:
    """A draw for each row, or `None` if its logits are not numbers."""
    logits = logits.float()
    scores = on_rows(process(logits, sequences), sequences, "seed", _add_noise)
    # On a CPU, max() is vectorized and argmax() is not.
    return describe(logits, scores.max(-1, keepdim=True).indices, sequences)


def describe(logits: Tensor, ids: Tensor, sequences: list[Sequence]) -> list[Draw | None]:
    """The draws for the chosen `ids` of [row, 1], with their log-probabilities under float32 `logits`."""
    listed = [sequence.parameters.top_n_tokens or 0 for sequence in sequences]
    if any(listed):
        ids = torch.cat([ids, logits.topk(min(max(listed), logits.shape[-1])).indices], -1)
    # The step's one wait for the device. Ids are below 2**24, so float32 holds them exactly.
    rows = torch.stack([ids.float(), logits.log_softmax(-1).gather(-1, ids)], -1).tolist()

    draws: list[Draw | None] = []
    for ((token_id, logprob), *best), count in zip(rows, listed, strict=True):
        top = tuple((int(other), value) for other, value in best[:count] if math.isfinite(value))
        draws.append(Draw(int(token_id), logprob, top) if math.isfinite(logprob) else None)
    return draws


def score(logits: Tensor, token_ids: list[int]) -> list[float | None]:
    """The log-probability of each token under its row; `None` for one that the model cannot generate."""
    vocabulary = logits.shape[-1]
    ids = upload(token_ids, logits.device).clamp(max=vocabulary - 1)[:, None]
    blocks = zip(logits.split(_SCORED_ROWS), ids.split(_SCORED_ROWS), strict=True)
    values = torch.cat([rows.float().log_softmax(-1).gather(-1, wanted) for rows, wanted in blocks])
    pairs = zip(token_ids, values.flatten().tolist(), strict=True)
    return [value if token_id < vocabulary and math.isfinite(value) else None for token_id, value in pairs]


def _add_noise(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    keys = upload([_noise_key(sequence) for sequence in sequences], scores.device, np.int32)
    salts = token_salts(scores.shape[-1], scores.device)
    # Filters often leave only a few tokens. Counting them would make the host wait for a GPU.
    left = scores.numpy() > -math.inf if scores.device.type == "cpu" else None
    if left is not None and np.count_nonzero(left) < left.size // 4:
        rows, ids = map(torch.from_numpy, np.divmod(np.flatnonzero(left), len(salts)))
        return scores.index_put((rows, ids), scores[rows, ids] + _gumbel(salts[ids], *keys[rows].T))
    return scores + _gumbel(salts, *keys.split(1, -1))


def _gumbel(salts: Tensor, first_key: Tensor, second_key: Tensor) -> Tensor:
    # int32 arithmetic wraps, and is the same on every device. The masks make the shifts logical.
    bits = salts ^ first_key
    bits *= 0x2C1B3C6D
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    bits += second_key
    bits *= 0x297A2D39
    bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
    bits *= 0x45D9F3B5
    # Floats are densest near 0, so that end is mapped to the large noise that lets a rare token win.
    uniform = bits.float().abs_().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _noise_key(sequence: Sequence) -> tuple[int, ...]:
    counter = struct.pack("<QQ", sequence.parameters.seed, len(sequence.tokens))
    return struct.unpack("<ii", hashlib.blake2b(counter, digest_size=8).digest())


@functools.cache
def token_salts(vocabulary: int, device: torch.device) -> Tensor:
    """A fixed random number per token id, so that neighbouring ids get unrelated noise."""
    stream = hashlib.shake_128(b"token salts").digest(4 * vocabulary)
    return upload(np.frombuffer(stream, "<i4").copy(), device, np.int32)
