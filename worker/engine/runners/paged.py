"""The portable path: transformers' own model, with our attention over a paged cache."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel

from worker.engine import cache
from worker.engine.attention.base import IMPLEMENTATION, Attender, Layer
from worker.engine.attention.portable import PortableAttender
from worker.engine.batch import Batch
from worker.engine.devices import upload
from worker.engine.runners.base import ModelRunner
from worker.engine.runners.prepack import prepack_linears

# Per step. Enough to keep the device busy, and few enough that running chats keep flowing.
_CUDA_PREFILL_TOKENS = 2048
_PREFILL_TOKENS = 512


class PagedRunner(ModelRunner):
    """Runs a batch on any device. It rewires `model`, which afterwards works only through this runner."""

    def __init__(self, model: PreTrainedModel, *, budget: cache.Budget) -> None:
        self._model = model
        self._device = model.get_input_embeddings().get_parameter("weight").device
        model.set_attn_implementation(IMPLEMENTATION)
        prepack_linears(model)
        self._head = model.get_output_embeddings()

        probe = _Probe()
        with torch.inference_mode():
            self._call_model([0], [0], [0], probe)
        self.shapes = probe.layers
        prefill_tokens = _CUDA_PREFILL_TOKENS if self._device.type == "cuda" else _PREFILL_TOKENS
        self.limits = cache.plan(self.shapes, budget, prefill_tokens)
        self.cache = cache.allocate(self.shapes, self.limits.pages)
        self.devices = frozenset(layer.device for layer in self.shapes)

    def forward(self, batch: Batch) -> Tensor:
        attender = PortableAttender(batch, self.cache, self.limits.page_size)
        rows = batch.output_rows
        # Not every kernel takes an empty input.
        return self._call_model(batch.tokens, batch.positions, rows if len(rows) else [0], attender)[
            : len(rows)
        ]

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
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, attender=attender
            )
        logits: Tensor = output.logits[0]
        return logits


class _Probe:
    """A stand-in for attention that records each layer's shape and device, which no configuration states."""

    def __init__(self) -> None:
        self.layers: list[cache.LayerShape] = []

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.number != len(self.layers) or key.shape != value.shape:
            raise ValueError("its attention layers do not fit the paged cache")
        _, heads, head_size = key.shape
        self.layers.append(cache.LayerShape(heads, head_size, key.dtype, key.device))
        return torch.zeros_like(query)
