"""Logits processors: what each option does to a row of scores, with the meaning and order of transformers.

Each processor is called once a step, with all the rows that set its option, and none waits for the device.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worker.engine.devices import upload
from worker.engine.sequence import Sequence

Processor = Callable[[Tensor, list[Sequence]], Tensor]

# How many of the best tokens a CPU ranks before it resorts to a full sort.
_SHORTLISTS = (64, 1024, 8192)
_WATERMARK_LOCK = threading.Lock()


def process(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """The scores to draw from: `-inf` where a token is ruled out. `logits` is left as it is."""
    for option, processor in PROCESSORS.items():
        logits = on_rows(logits, sequences, option, processor)
    return logits


def on_rows(scores: Tensor, sequences: list[Sequence], option: str, processor: Processor) -> Tensor:
    """Apply `processor`, in one call, to the rows that set `option`."""
    values = (getattr(sequence.parameters, option) for sequence in sequences)
    # By identity, as a seed of 0 equals False.
    rows = [row for row, value in enumerate(values) if value is not None and value is not False]
    if not rows:
        return scores
    if len(rows) == len(sequences):
        return processor(scores, sequences)
    index = upload(rows, scores.device)
    processed = processor(scores.index_select(0, index), [sequences[row] for row in rows])
    return scores.index_copy(0, index, processed)


def _column(sequences: list[Sequence], option: str, device: torch.device) -> Tensor:
    return upload([[getattr(sequence.parameters, option)] for sequence in sequences], device, np.float32)


def _edit(
    scores: Tensor, edits: Iterable[tuple[Any, Any]], rule: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Apply `rule(score, amount)` at a few tokens. `edits` has each row's distinct ids and their amounts."""
    vocabulary = scores.shape[-1]
    places, amounts = [], []
    for row, (listed, amount) in enumerate(edits):
        ids = np.array(listed, np.int64)
        # Some models embed more tokens than they can generate.
        known = ids < vocabulary
        places.append(row * vocabulary + ids[known])
        amounts.append(np.broadcast_to(amount, ids.shape)[known])
    index = upload(np.concatenate(places), scores.device)
    flat = scores.flatten()
    edited = rule(flat.index_select(0, index), upload(np.concatenate(amounts), scores.device, np.float32))
    return flat.index_copy(0, index, edited).view_as(scores)


def _logit_bias(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    biases = (sequence.parameters.logit_bias or {} for sequence in sequences)
    return _edit(scores, ((list(bias), list(bias.values())) for bias in biases), torch.add)


def _repetition_penalty(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    edits = ((sequence.text_counts.ids, sequence.parameters.repetition_penalty) for sequence in sequences)
    return _edit(scores, edits, lambda score, by: torch.where(score < 0, score * by, score / by))


# The frequency and presence penalties are OpenAI's. They count the reply's tokens, and not the prompt's.


def _frequency_penalty(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    def edit(sequence: Sequence) -> tuple[Any, Any]:
        reply = sequence.reply_counts
        return reply.ids, np.array(reply.counts) * (sequence.parameters.frequency_penalty or 0)

    return _edit(scores, map(edit, sequences), torch.sub)


def _presence_penalty(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    edits = ((each.reply_counts.ids, each.parameters.presence_penalty) for each in sequences)
    return _edit(scores, edits, torch.sub)


def _grammar(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    constraints = [sequence.constraint for sequence in sequences]
    masks = [np.frombuffer(each.allowed, np.uint8) for each in constraints if each and each.allowed]
    banned = np.unpackbits(~np.stack(masks), axis=1, count=scores.shape[-1], bitorder="little")
    return scores.masked_fill(upload(banned.view(np.bool_), scores.device, np.bool_), -math.inf)


def _temperature(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    return scores / _column(sequences, "temperature", scores.device)


def _top_k(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    counts = [min(sequence.parameters.top_k or 1, scores.shape[-1]) for sequence in sequences]
    last = upload([[count - 1] for count in counts], scores.device)
    return scores.masked_fill(scores < scores.topk(max(counts)).values.gather(-1, last), -math.inf)


def _top_p(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    mass, probabilities = _column(sequences, "top_p", scores.device), scores.softmax(-1)
    if scores.device.type != "cpu":
        return scores.masked_fill(scores < _cutoff(scores, probabilities, mass), -math.inf)
    kept = np.full(scores.shape, -math.inf, np.float32)
    for row, ids in enumerate(map(_nucleus, probabilities.numpy(), mass.flatten().tolist())):
        kept[row, ids] = scores.numpy()[row, ids]
    return torch.from_numpy(kept)


def _nucleus(probabilities: NDArray[np.float32], mass: float) -> NDArray[np.intp]:
    """The fewest ids whose probabilities reach `mass`, and any that tie with the last."""
    # All the tokens below this bound weigh less than 1 - mass together, so none of them is needed.
    candidates = np.flatnonzero(probabilities >= (1 - mass) / len(probabilities))
    theirs = probabilities[candidates]
    ranked = np.sort(theirs)[::-1]
    if len(ranked) == 0:  # The probabilities are NaN.
        return candidates
    last = np.searchsorted(ranked[:-1].cumsum(dtype=np.float64), mass)
    return candidates.compress(theirs >= ranked[last])


def _min_p(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    least = scores.amax(-1, keepdim=True) + _column(sequences, "min_p", scores.device).log()
    return scores.masked_fill(scores < least, -math.inf)


def _typical_p(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    logprobs, probabilities = scores.log_softmax(-1), scores.softmax(-1)
    entropy = -(logprobs * probabilities).nansum(-1, keepdim=True)
    typicality = -(logprobs + entropy).abs()
    mass = _column(sequences, "typical_p", scores.device)
    return scores.masked_fill(typicality < _cutoff(typicality, probabilities, mass), -math.inf)


def _watermark(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    # Always on the CPU: each kind of device has its own random numbers, and so its own green lists.
    previous: Any = torch.tensor([sequence.tokens[-1:] for sequence in sequences])
    zeros: Any = torch.zeros(scores.shape)
    with _WATERMARK_LOCK:
        bias = _watermarker(scores.shape[-1])(previous, zeros)
    return scores + upload(bias.numpy(), scores.device, np.float32)


@functools.cache
def _watermarker(vocabulary: int) -> Any:
    # Importing transformers' generation code takes seconds, which the native path's start does without.
    from transformers import WatermarkLogitsProcessor

    return WatermarkLogitsProcessor(vocabulary, "cpu")


PROCESSORS: dict[str, Processor] = {
    "logit_bias": _logit_bias,
    "repetition_penalty": _repetition_penalty,
    "frequency_penalty": _frequency_penalty,
    "presence_penalty": _presence_penalty,
    "grammar": _grammar,
    "temperature": _temperature,
    "top_k": _top_k,
    "top_p": _top_p,
    "min_p": _min_p,
    "typical_p": _typical_p,
    "watermark": _watermark,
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
