"""Sampling whose state lives on the device, so that a step does no work for each request on the host."""

import numpy as np
import torch
from torch import Tensor

from worker.engine.devices import upload
from worker.engine.gpu.kernels import sampling as kernels
from worker.engine.sampling.processors import PROCESSORS, on_rows
from worker.engine.sampling.sampler import Draw, describe
from worker.engine.sequence import Sequence

# These stay with the portable processors. A grammar's mask and a watermark are made on the host anyway.
_BEFORE_KERNELS = ("grammar",)
_BETWEEN_KERNELS = ("typical_p", "watermark")


class DeviceSampler:
    """Draws the tokens that `sampling.sampler.sample` would draw.

    A sequence gets a slot at its first draw, and its options and counts are uploaded then. After that the
    kernels keep the slot current, which holds only if every drawn token is appended to its sequence.
    """

    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self._device = device
        self._table = kernels.SlotTable(
            options=torch.empty(slots, len(kernels.NEUTRAL_OPTIONS), dtype=torch.float32, device=device),
            counters=torch.empty(slots, 3, dtype=torch.int64, device=device),
            counts=torch.empty(slots, vocabulary, dtype=torch.int32, device=device),
            biases=torch.empty(slots, vocabulary, dtype=torch.float32, device=device),
        )
        self._slots: dict[Sequence, int] = {}
        self._free = list(range(slots))
        self._unusual: set[Sequence] = set()
        """The sequences with a slot that need a portable processor."""
        self._latest: tuple[list[Sequence], Tensor] | None = None
        """The last call's sequences and their slots. Most steps have the same ones."""

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> list[Draw | None]:
        """A draw for each row, or `None` if its logits are not numbers. A failed call is safe to repeat."""
        logits = logits.float()
        try:
            slots = self._slots_of(sequences)
            scores = self._process(logits, sequences, _BEFORE_KERNELS)
            scores = kernels.apply_options(scores.contiguous(), self._table, slots)
            scores = self._process(scores, sequences, _BETWEEN_KERNELS)
            return describe(logits, kernels.draw(scores, self._table, slots), sequences)
        except Exception:
            # Their slots may count a token that they will not get.
            for sequence in sequences:
                self.forget(sequence)
            raise

    def forget(self, sequence: Sequence) -> None:
        """Frees the sequence's slot, if it has one."""
        if sequence in self._slots:
            self._free.append(self._slots.pop(sequence))
            self._unusual.discard(sequence)
            self._latest = None

    def _process(self, scores: Tensor, sequences: list[Sequence], options: tuple[str, ...]) -> Tensor:
        if self._unusual:
            for option in options:
                scores = on_rows(scores, sequences, option, PROCESSORS[option])
        return scores

    def _slots_of(self, sequences: list[Sequence]) -> Tensor:
        if self._latest is None or self._latest[0] != sequences:
            for sequence in sequences:
                if sequence not in self._slots:
                    if not self._free:
                        # A preempted sequence still has its slot.
                        self.forget(next(other for other in self._slots if other not in sequences))
                    self._admit(sequence)
            self._latest = list(sequences), upload([self._slots[each] for each in sequences], self._device)
        return self._latest[1]

    def _admit(self, sequence: Sequence) -> None:
        slot = self._slots[sequence] = self._free.pop()
        parameters, table, device = sequence.parameters, self._table, self._device
        if any(getattr(parameters, option) for option in _BEFORE_KERNELS + _BETWEEN_KERNELS):
            self._unusual.add(sequence)

        given = {option: getattr(parameters, option) for option in kernels.NEUTRAL_OPTIONS}
        options = kernels.NEUTRAL_OPTIONS | {
            name: value for name, value in given.items() if value is not None
        }
        table.options[slot] = upload(list(options.values()), device, np.float32)
        counters = [parameters.seed is not None, parameters.seed or 0, len(sequence.tokens)]
        table.counters[slot] = upload(np.array(counters, np.uint64).view(np.int64), device)

        table.biases[slot].zero_()
        if bias := parameters.logit_bias:
            amounts = upload(list(bias.values()), device, np.float32)
            table.biases[slot].index_copy_(0, upload(list(bias), device), amounts)
        table.counts[slot].zero_()
        if parameters.repetition_penalty or parameters.frequency_penalty or parameters.presence_penalty:
            table.counts[slot] = upload(_count_tokens(sequence, table.counts.shape[1]), device, np.int32)


def _count_tokens(sequence: Sequence, vocabulary: int) -> np.ndarray:
    """The sequence's row of `SlotTable.counts`. Some models embed more tokens than they can generate."""
    tokens = np.array(sequence.tokens)
    prompt, reply = (
        np.bincount(part, minlength=vocabulary)[:vocabulary]
        for part in np.split(tokens, [sequence.prompt_length])
    )
    return 2 * reply + (prompt > 0)
