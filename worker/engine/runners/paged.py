"""The portable path: transformers' own model, with our attention over a paged cache."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel

from worker.engine import architectures, cache
from worker.engine.attention.base import Attender, Layer, replace_attention
from worker.engine.attention.portable import PortableAttender
from worker.engine.batch import Batch
from worker.engine.devices import upload
from worker.engine.rotary import LongRope
from worker.engine.runners.base import ModelRunner
from worker.engine.runners.embeddings import ImageEmbeddings
from worker.engine.runners.prepack import prepack_linears
from worker.engine.sequence import Sequence

# Per step. Enough to keep the device busy, and few enough that running chats keep flowing.
_CUDA_PREFILL_TOKENS = 2048
_PREFILL_TOKENS = 512


class PagedRunner(ModelRunner):
    """Runs a batch on any device. It rewires `model`, which afterwards works only through this runner."""

    def __init__(self, model: PreTrainedModel, *, budget: cache.Budget) -> None:
        self._model = model
        self._device = model.get_input_embeddings().get_parameter("weight").device
        replace_attention(model)
        self._long_rope = None
        if architectures.has_long_rope(model.config):
            self._long_rope = LongRope(model.config, self._device)
            model.set_submodule("model.rotary_emb", self._long_rope)
        prepack_linears(model)
        self._head = model.get_output_embeddings()
        self._images = ImageEmbeddings(model)

        probe = _Probe()
        with torch.inference_mode():
            self._call_model([0], [0], [0], probe)
        self.layers, self.shapes = probe.layers, probe.shapes
        prefill_tokens = _CUDA_PREFILL_TOKENS if self._device.type == "cuda" else _PREFILL_TOKENS
        self.limits = cache.plan(self.shapes, budget, prefill_tokens)
        if self._long_rope is not None:
            self.limits = replace(self.limits, short_range=self._long_rope.short_range)
        self.cache = cache.allocate(self.shapes, self.limits.pages)
        self.devices = frozenset(layer.device for layer in self.shapes)

    def forward(self, batch: Batch) -> Tensor:
        attender = PortableAttender(batch, self.cache, self.limits.page_size)
        rows = batch.output_rows
        # Not every kernel takes an empty input.
        kept = rows if len(rows) else [0]
        with self._images.placed(batch):
            logits = self._call_model(batch.tokens, self._positions(batch), kept, attender)
        return logits[: len(rows)]

    def forget(self, sequence: Sequence) -> None:
        self._images.forget(sequence)

    def _positions(self, batch: Batch) -> np.ndarray:
        """Each row's position, in the form that the model's position encoding takes."""
        return batch.positions if self._long_rope is None else self._long_rope.table_positions(batch)

    def _call_model(
        self, tokens: ArrayLike, positions: ArrayLike, rows: ArrayLike, attender: Attender
    ) -> Tensor:
        """`_logits`, from numbers on the host."""
        ids, position_ids = upload([tokens, positions], self._device)
        return self._logits(ids, position_ids, upload(rows, self._device), attender)

    def _logits(self, tokens: Tensor, positions: Tensor, rows: Tensor, attender: Attender) -> Tensor:
        """The logits of `rows`. The three tensors have one dimension, and are on the model's first device."""

        # Not `logits_to_keep`: across GPUs, accelerate moves that to the first, away from the head.
        def keep_rows(_: object, arguments: tuple[Tensor]) -> Tensor:
            (hidden,) = arguments
            return hidden.index_select(1, rows.to(hidden.device))

        with self._head.register_forward_pre_hook(keep_rows):
            output = self._model(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                attender=attender,
                positions=positions,
            )
        logits: Tensor = output.logits[0]
        return logits


class _Probe:
    """A stand-in for attention that records each layer's shape and device, which no configuration states."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.shapes: list[cache.LayerShape] = []
        """One for each layer that has keys of its own."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.layers.append(layer)
        if layer.shared:
            return torch.zeros_like(query)
        if layer.number != len(self.shapes) or key.shape != value.shape:
            raise ValueError("its attention layers do not fit the paged cache")
        _, heads, head_size = key.shape
        self.shapes.append(cache.LayerShape(heads, head_size, key.dtype, key.device))
        return torch.zeros_like(query)
