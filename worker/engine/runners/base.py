"""The interface between the engine and the code that runs a model."""

from typing import Protocol

import torch

from worker.engine.batch import Batch
from worker.engine.sampling import sampler
from worker.engine.sequence import RunnerLimits, Sequence


class ModelRunner(Protocol):
    """Runs a model's forward pass, and owns its KV cache."""

    limits: RunnerLimits
    devices: frozenset[torch.device]

    def forward(self, batch: Batch) -> torch.Tensor:
        """Computes the batch, and returns the logits of its `output_rows`, valid until the next call.

        If the limits allow several chunks or partial ones, a failed call must be safe to repeat.
        """
        ...

    def sample(self, logits: torch.Tensor, sequences: list[Sequence]) -> list[sampler.Draw | None]:
        """Draws each sequence's next token from its row. The caller must append every token that is drawn."""
        return sampler.sample(logits, sequences)

    def forget(self, sequence: Sequence) -> None:
        """Drops whatever is kept for the sequence besides its pages. By default there is nothing."""
        return
