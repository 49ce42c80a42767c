"""Turns rows of logits into tokens, each row under its own request's options.

Options mean what they mean in transformers, and apply in its order. The draw is the Gumbel-max
trick, with noise that is a hash of (seed, position, token id). So no generator has state that could
be lost, and a rounding error in the logits changes a token only when the best two all but tie. An
inverse CDF would shift every later boundary instead.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from worker.backends.local.devices import upload
from worker.backends.local.sequence import Sequence

# How many of the best tokens a CPU ranks before it resorts to a full sort.
_SHORTLISTS = (64, 1024, 8192)


def sample(logits: Tensor, sequences: list[Sequence]) -> list[tuple[int, float] | None]:
    """Each row's token and its log-probability under the raw logits; `None` if they hold a NaN."""
    logits = logits.float()
    scores = _on_rows(process(logits, sequences), sequences, "seed", _add_noise)
    # On a CPU, max() is vectorized and argmax() is not.
    ids = scores.max(-1, keepdim=True).indices
    logprobs = logits.log_softmax(-1).gather(-1, ids)
    # The step's one wait for the device. Ids are below 2**24, so float32 holds them exactly.
    rows = torch.cat([ids.float(), logprobs], -1).tolist()
    return [(int(token_id), logprob) if math.isfinite(logprob) else None for token_id, logprob in rows]


def process(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """The scores to draw from: `-inf` where a token is ruled out. `logits` is left as it is."""
    for option, processor in PROCESSORS.items():
        logits = _on_rows(logits, sequences, option, processor)
    return logits


Processor = Callable[[Tensor, list[Sequence]], Tensor]


def _on_rows(scores: Tensor, sequences: list[Sequence], option: str, processor: Processor) -> Tensor:
    """Apply `processor`, in one call, to the rows that set `option`."""
    rows = [row for row, sequence in enumerate(sequences) if getattr(sequence.parameters, option) is not None]
    if not rows:
        return scores
    if len(rows) == len(sequences):
        return processor(scores, sequences)
    index = upload(rows, scores.device)
    processed = processor(scores.index_select(0, index), [sequences[row] for row in rows])
    return scores.index_copy(0, index, processed)


def _column(sequences: list[Sequence], option: str, device: torch.device) -> Tensor:
    return upload([[getattr(sequence.parameters, option)] for sequence in sequences], device, np.float32)


def _repetition_penalty(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    vocabulary = scores.shape[-1]
    seen = np.zeros((len(sequences), vocabulary), np.bool_)
    for row, sequence in zip(seen, sequences, strict=True):
        ids = np.asarray(sequence.tokens)
        # Some models embed more tokens than they can generate.
        row[ids[ids < vocabulary]] = True
    penalty = _column(sequences, "repetition_penalty", scores.device)
    factor = torch.where(upload(seen, scores.device, np.bool_), penalty, 1.0)
    return torch.where(scores < 0, scores * factor, scores / factor)


def _temperature(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    return scores / _column(sequences, "temperature", scores.device)


def _top_k(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    counts = [min(sequence.parameters.top_k or 1, scores.shape[-1]) for sequence in sequences]
    last = upload([[count - 1] for count in counts], scores.device)
    return scores.masked_fill(scores < scores.topk(max(counts)).values.gather(-1, last), -math.inf)


def _top_p(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    mass = _column(sequences, "top_p", scores.device)
    return scores.masked_fill(scores < _cutoff(scores, scores.softmax(-1), mass), -math.inf)


def _typical_p(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    logprobs, probabilities = scores.log_softmax(-1), scores.softmax(-1)
    entropy = -(logprobs * probabilities).nansum(-1, keepdim=True)
    typicality = -(logprobs + entropy).abs()
    mass = _column(sequences, "typical_p", scores.device)
    return scores.masked_fill(typicality < _cutoff(typicality, probabilities, mass), -math.inf)


PROCESSORS: dict[str, Processor] = {
    "repetition_penalty": _repetition_penalty,
    "temperature": _temperature,
    "top_k": _top_k,
    "top_p": _top_p,
    "typical_p": _typical_p,
}


def _cutoff(
    merit: Tensor, probabilities: Tensor, mass: Tensor, shortlists: tuple[int, ...] = _SHORTLISTS
) -> Tensor:
    """Per row, the merit of the token at which the best tokens' probability reaches `mass`."""
    # Finding out whether a shortlist was enough would make the host wait for a GPU, which sorts fast.
    shortlisted = merit.device.type == "cpu" and bool(shortlists) and shortlists[0] < merit.shape[-1]
    ranked, ids = merit.topk(shortlists[0]) if shortlisted else merit.sort(descending=True)
    short_of_mass = probabilities.gather(-1, ids).cumsum(-1) < mass
    cutoff = ranked.gather(-1, short_of_mass[:, :-1].sum(-1, keepdim=True))
    if shortlisted and (rows := short_of_mass[:, -1]).any():
        cutoff[rows] = _cutoff(merit[rows], probabilities[rows], mass[rows], shortlists[1:])
    return cutoff


def _add_noise(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    keys = upload([_noise_key(sequence) for sequence in sequences], scores.device, np.int32)
    # int32 arithmetic wraps, and is the same on every device. The masks make the shifts logical.
    bits = _token_salts(scores.shape[-1], scores.device) ^ keys[:, :1]
    bits *= 0x2C1B3C6D
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    bits += keys[:, 1:]
    bits *= 0x297A2D39
    bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
    bits *= 0x45D9F3B5
    # Floats are densest near 0, so that end is mapped to the large noise that lets a rare token win.
    uniform = bits.float().abs_().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)
    return scores - uniform.neg_().log1p_().neg_().log_()


def _noise_key(sequence: Sequence) -> tuple[int, ...]:
    counter = struct.pack("<QQ", sequence.parameters.seed, len(sequence.tokens))
    return struct.unpack("<ii", hashlib.blake2b(counter, digest_size=8).digest())


@functools.cache
def _token_salts(vocabulary: int, device: torch.device) -> Tensor:
    """A fixed random number per token id, so that neighbouring ids get unrelated noise."""
    stream = hashlib.shake_128(b"token salts").digest(4 * vocabulary)
    return upload(np.frombuffer(stream, "<i4").copy(), device, np.int32)
