"""LongRoPE, the position encoding of Phi-3.5 and Phi-4-mini, for a batch of many sequences.

A text within the model's short range is encoded with one set of frequencies. Once it is longer, all of it is
encoded with another, and the scheduler has its keys computed again. transformers chooses the set by the
largest position in the batch, so a long chat would change the replies of the short ones beside it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from worker.engine.batch import Batch


class LongRope(nn.Module):
    """Takes the place of a model's rotary embedding, and chooses the frequencies row by row.

    Its positions form two tables, end to end: the short range, then every position of a long text.
    """

    def __init__(self, config: Any, device: torch.device) -> None:
        super().__init__()
        self.short_range: int = config.rope_parameters["original_max_position_embeddings"]
        short, self._scale = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=self.short_range)
        long, _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=self.short_range + 1)
        self._short, self._long = short.to(device), long.to(device)

    def table_positions(self, batch: Batch) -> np.ndarray:
        """Where in the two tables each row of the batch is."""
        sequences = [chunk.sequence for chunk in batch.chunks]
        offsets = [
            self.short_range if len(sequence.tokens) > self.short_range else 0 for sequence in sequences
        ]
        positions: np.ndarray = np.repeat(offsets, [chunk.length for chunk in batch.chunks]) + batch.positions
        return positions

    def forward(self, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines for positions that come from `table_positions`."""
        places = position_ids[..., None]
        long_angles = (places - self.short_range) * self._long
        angles = torch.where(places < self.short_range, places * self._short, long_angles).tile(2)
        return (angles.cos() * self._scale).to(hidden.dtype), (angles.sin() * self._scale).to(hidden.dtype)
