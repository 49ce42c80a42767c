"""The GPU path's runner: the portable runner's model and cache, with faster ways through them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from loguru import logger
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

# At half this many rows, a step takes little longer than reading the weights does.
_SPECULATION_ROWS = 128


class GpuRunner(PagedRunner):
    """Runs a batch on one GPU, or on a CPU in Triton's interpreter.

    Making one compiles every kernel that the model needs, so a GPU that cannot run them raises here.
    """

    def __init__(self, model: Any, *, budget: cache.Budget) -> None:
        if model.device.type == "cuda":
            # Triton and CUDA graphs launch on the thread's current device, wherever the tensors are.
            torch.cuda.set_device(model.device)
        # First, as it moves weights, and the cache takes the memory that is then free.
        self._llama = FusedLlama(model) if is_llama(model) else None
        super().__init__(model, budget=budget)
        self.limits = replace(self.limits, speculation_rows=_SPECULATION_ROWS)
        rows = min(max(budget.concurrency, _SPECULATION_ROWS), graphs.MAX_ROWS)
        self.decode_steps = graphs.DecodeSteps(
            self._decode,
            rows=rows,
            pages=budget.concurrency * math.ceil(budget.context / self.limits.page_size),
            spare_page=self.limits.pages,
            device=self._device,
        )
        self._all_rows = torch.arange(graphs.MAX_ROWS, device=self._device)
        with torch.inference_mode():
            vocabulary = self._compile().shape[1]
            self._sampler = DeviceSampler(budget.concurrency, vocabulary, self._device)
            if self._device.type == "cuda":
                self._capture()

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

    def _compile(self) -> Tensor:
        """Runs a decoding token and a prompt of two, all on the spare page. Returns one row of logits."""
        arrays = [0, 0, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0], [self.limits.pages]
        rows = Rows(*(devices.upload(array, self._device, np.int32) for array in arrays))
        return self._step(rows, [2], self._all_rows[:1])

    def _capture(self) -> None:
        try:
            self.decode_steps.capture()
        except RuntimeError as error:
            devices.raise_if_broken(error, self.devices)
            logger.info("Not using CUDA graphs for this model: {}", devices.first_line(error))
