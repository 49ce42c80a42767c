"""The GPU path's runner: the portable runner's model and cache, with faster ways through them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker.engine import cache, devices
from worker.engine.batch import Batch
from worker.engine.gpu import graphs
from worker.engine.gpu.attender import MAX_DECODE_TOKENS, KernelAttender
from worker.engine.gpu.kernels.attention import Rows
from worker.engine.gpu.llama import FusedLlama, is_llama
from worker.engine.gpu.sampler import DeviceSampler
from worker.engine.runners.paged import PagedRunner
from worker.engine.sampling.sampler import Draw
from worker.engine.sequence import Sequence
from worker.interface import GenerateStreamParameters

# At half this many rows, a step takes little longer than reading the weights does.
_SPECULATION_ROWS = 128


class GpuRunner(PagedRunner):
    """Runs a batch on one GPU, or on a CPU in Triton's interpreter.

    Making one compiles every kernel that the model needs, so a GPU that cannot run them raises here.
    """

    def __init__(self, model: Any, *, budget: cache.Budget) -> None:
        device = model.device
        if device.type == "cuda":
            # Triton and CUDA graphs launch on the thread's current device, wherever the tensors are.
            torch.cuda.set_device(device)
        has_experts = any(".experts." in name for name, _ in model.named_parameters())
        if has_experts:
            _choose_experts_kernel(model)

        # Whatever takes much memory comes first, since the cache takes what is then free.
        self._llama = FusedLlama(model) if is_llama(model) else None
        vocabulary = model.get_output_embeddings().out_features
        self._sampler = DeviceSampler(budget.concurrency, vocabulary, device)
        self._all_rows = torch.arange(
            graphs.padded(max(budget.concurrency, _SPECULATION_ROWS)), device=device
        )
        logits = torch.empty(len(self._all_rows), vocabulary, dtype=torch.float32, device=device)
        super().__init__(model, budget=budget)

        # With experts, each further row reads further weights, so drafts are no cheaper than on a CPU.
        if not has_experts:
            self.limits = replace(self.limits, speculation_rows=_SPECULATION_ROWS)
        pages = budget.concurrency * math.ceil(budget.context / self.limits.page_size)
        self.decode_steps = graphs.DecodeSteps(
            self._decode, logits, pages=pages, spare_page=self.limits.pages
        )
        with torch.inference_mode():
            self._compile()
            if device.type == "cuda":
                self.decode_steps.capture()

    @property
    def is_fused(self) -> bool:
        return self._llama is not None

    def forward(self, batch: Batch) -> Tensor:
        if batch.images:
            return super().forward(batch)
        prompts = [chunk.length for chunk in batch.chunks if chunk.length > MAX_DECODE_TOKENS]
        wanted, rope_positions = batch.output_rows, self._positions(batch)
        if not prompts and self.decode_steps.fits(batch):
            logits = self.decode_steps.run(batch, rope_positions)
            return logits if len(wanted) == len(batch) else logits[devices.upload(wanted, self._device)]
        arrays = [batch.tokens, rope_positions, batch.positions, batch.page_tables, batch.pages]
        # Not every kernel takes an empty input.
        arrays.append(wanted if len(wanted) else np.zeros(1, np.int32))
        uploaded = devices.upload(np.concatenate(arrays), self._device, np.int32)
        *rows, output_rows = uploaded.split([len(array) for array in arrays])
        return self._step(Rows(*rows), prompts, output_rows)[: len(wanted)]

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> list[Draw | None]:
        return self._sampler.sample(logits, sequences)

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._sampler.forget(sequence)

    def _decode(self, rows: Rows) -> Tensor:
        return self._step(rows, [], self._all_rows[: len(rows.tokens)])

    def _step(self, rows: Rows, prompts: list[int], output_rows: Tensor) -> Tensor:
        attender = KernelAttender(self.cache, self.limits.page_size, rows, prompts)
        if self._llama is not None:
            return self._llama.logits(self.layers, attender, output_rows)
        return self._logits(rows.tokens.long(), rows.rope_positions.long(), output_rows, attender)

    def _compile(self) -> None:
        """Runs a decoding token and a prompt of two, all on the spare page, and draws a token."""
        arrays = [0, 0, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0], [self.limits.pages]
        rows = Rows(*(devices.upload(array, self._device, np.int32) for array in arrays))
        sequence = Sequence(tokens=[0], prompt_length=1, max_length=2, parameters=GenerateStreamParameters())
        self.sample(self._step(rows, [2], self._all_rows[:1]), [sequence])
        self.forget(sequence)


def _choose_experts_kernel(model: Any) -> None:
    """Has the experts use torch's grouped product, on the GPUs for which that is one kernel.

    By default, transformers copies the chosen experts in small steps to save launches, which a graph lacks.
    """
    decoder = model.get_decoder()
    is_datacenter = model.device.type == "cuda" and torch.cuda.get_device_capability()[0] in (9, 10)
    is_plain_bfloat16 = model.dtype == torch.bfloat16 and not getattr(model, "is_quantized", False)
    if is_datacenter and is_plain_bfloat16 and decoder._can_set_experts_implementation():
        decoder.set_experts_implementation("grouped_mm")
