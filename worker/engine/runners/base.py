"""The interface between the engine and the code that runs a model."""

from typing import Protocol

import torch

from worker.engine.sequence import Chunk, RunnerLimits, Sequence


class ModelRunner(Protocol):
    """Runs a model's forward pass, and owns its KV cache."""

    limits: RunnerLimits
    devices: frozenset[torch.device]

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        """Computes the chunks, and returns the rows of logits for their `outputs`, in order.

        If the limits allow several chunks or partial ones, a failed call must be safe to repeat.
        """
        ...

    def forget(self, sequence: Sequence) -> None:
        """Drops whatever is kept for the sequence besides its pages. By default there is nothing."""
        return
