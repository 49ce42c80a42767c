"""Runs the scheduler's chunks through the native kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker.engine import architectures, cache
from worker.engine.batch import Batch
from worker.engine.runners.base import ModelRunner
from worker.engine.runners.native import library
from worker.engine.runners.native.checkpoint import Checkpoint
from worker.engine.runners.native.config import NativeConfig, parse_config
from worker.engine.runners.native.weights import Arena, Packer
from worker.interface import BackendOptions

# The kernel is at full speed with far fewer rows than torch needs, so running chats wait less.
_PREFILL_TOKENS = 256
_CPU = torch.device("cpu")


def choose_kernel(
    stated: dict[str, Any], options: BackendOptions, wanted: str
) -> tuple[NativeConfig, library.Kernel]:
    """What config.json's `stated` fields mean, and the kernel for that model on this CPU.

    `wanted` is the option `native`. Raises `Unavailable`.
    """
    if wanted == "off":
        raise library.Unavailable("native=off is set")
    if options.dtype not in ("auto", "bfloat16"):
        raise library.Unavailable(f"--dtype is {options.dtype}")
    if options.quantize not in (None, "int8"):
        raise library.Unavailable(f"--quantize is {options.quantize}")
    if options.trust_remote_code and stated.get("auto_map"):
        raise library.Unavailable("the model runs its own code")
    config = parse_config(stated)
    if reason := architectures.why_not_native(config):
        raise library.Unavailable(reason)
    return config, library.load_kernel(wanted)


class NativeRunner(ModelRunner):
    """Runs a Llama-family model in the kernel. Making one raises what `Packer.pack_model` raises."""

    devices = frozenset({_CPU})

    def __init__(
        self,
        config: NativeConfig,
        checkpoint: Checkpoint,
        kernel: library.Kernel,
        *,
        int8: bool,
        budget: cache.Budget,
    ) -> None:
        self._kernel = kernel
        self._arena = Arena()
        self._vocabulary: int = config.vocab_size
        self._model = model = Packer(config, checkpoint, self._arena, kernel, int8=int8).pack_model()

        stored_size = model.head_size + -model.head_size % (2 * kernel.lanes)
        shape = cache.LayerShape(model.kv_heads, stored_size, torch.bfloat16, _CPU, kernel.page_size)
        self.limits = cache.plan([shape] * model.layer_count, budget, _PREFILL_TOKENS)
        # A page's layers lie side by side, so that one short chat commits a few huge pages in all, and not
        # one for each layer.
        self.cache = self._arena.allocate(self.limits.pages * model.layer_count * shape.page_bytes)
        for number in range(model.layer_count):
            model.layers[number].cache = self.cache.ctypes.data + number * shape.page_bytes

    def forward(self, batch: Batch) -> Tensor:
        rows, outputs = np.stack([batch.tokens, batch.positions, batch.page_tables], 1), batch.output_rows
        arrays = (rows, batch.pages, outputs)
        logits = torch.empty(len(outputs), self._model.head.outputs, dtype=torch.float32)
        addresses = [*(array.ctypes.data for array in arrays), logits.data_ptr()]
        step = library.Step(*addresses, len(rows), len(outputs), torch.get_num_threads())
        self._kernel.run(self._model, step)
        return logits[:, : self._vocabulary]
