"""Runs the scheduler's chunks through the native kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker.engine import architectures, cache
from worker.engine.batch import Batch
from worker.engine.runners.base import ModelRunner
from worker.engine.runners.native import library
from worker.engine.runners.native.weights import Arena, Packer
from worker.interface import BackendOptions

# The kernel is at full speed with far fewer rows than torch needs, so running chats wait less.
_PREFILL_TOKENS = 256
_CPU = torch.device("cpu")


def choose_kernel(config: Any, options: BackendOptions, wanted: str) -> library.Kernel:
    """The kernel for this model on this CPU. `wanted` is the option `native`. Raises `Unavailable`."""
    if wanted == "off":
        raise library.Unavailable("native=off is set")
    if options.dtype not in ("auto", "bfloat16"):
        raise library.Unavailable(f"--dtype is {options.dtype}")
    if options.quantize not in (None, "int8"):
        raise library.Unavailable(f"--quantize is {options.quantize}")
    if options.trust_remote_code and getattr(config, "auto_map", None):
        raise library.Unavailable("the model runs its own code")
    if reason := architectures.why_not_native(config):
        raise library.Unavailable(reason)
    return library.load_kernel(wanted)


class NativeRunner(ModelRunner):
    """Runs a Llama-family model in the kernel. It empties `model`, freeing each layer once it is packed."""

    devices = frozenset({_CPU})

    def __init__(self, model: Any, kernel: library.Kernel, *, int8: bool, budget: cache.Budget) -> None:
        self._kernel = kernel
        self._arena = arena = Arena()
        packer = Packer(arena, kernel, int8=int8)
        config, body = model.config, model.model
        head_size = body.layers[0].self_attn.head_dim
        if head_size != 2 * len(body.rotary_emb.inv_freq):
            raise ValueError("its position encoding does not cover a whole head")

        layers = (library.LayerWeights * len(body.layers))()
        for number in range(len(layers)):
            layers[number] = _pack_layer(body.layers.pop(0), packer, arena)
        self._vocabulary = model.lm_head.out_features
        self._model = library.ModelWeights(
            layers=layers,
            embeddings=arena.keep(body.embed_tokens.weight, torch.bfloat16),
            final_norm=arena.keep(body.norm.weight),
            rope_frequencies=arena.keep(body.rotary_emb.inv_freq),
            head=packer.stacked(model.lm_head),
            layer_count=len(layers),
            hidden_size=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            is_int8=int8,
            norm_epsilon=config.rms_norm_eps,
            rope_scale=body.rotary_emb.attention_scaling,
        )

        stored_size = head_size + -head_size % (2 * kernel.lanes)
        shape = cache.LayerShape(self._model.kv_heads, stored_size, torch.bfloat16, _CPU, kernel.page_size)
        self.limits = cache.plan([shape] * len(layers), budget, _PREFILL_TOKENS)
        self.cache = [arena.allocate(self.limits.pages * shape.page_bytes) for _ in layers]
        for layer, memory in zip(layers, self.cache, strict=True):
            layer.cache = memory.data_ptr()

    def forward(self, batch: Batch) -> Tensor:
        rows, outputs = np.stack([batch.tokens, batch.positions, batch.page_tables], 1), batch.output_rows
        arrays = (rows, batch.pages, outputs)
        logits = torch.empty(len(outputs), self._model.head.outputs, dtype=torch.float32)
        addresses = [*(array.ctypes.data for array in arrays), logits.data_ptr()]
        step = library.Step(*addresses, len(rows), len(outputs), torch.get_num_threads())
        self._kernel.run(self._model, step)
        return logits[:, : self._vocabulary]


def _pack_layer(layer: Any, packer: Packer, arena: Arena) -> library.LayerWeights:
    attention, mlp = layer.self_attn, layer.mlp
    # Qwen states a window for each layer, and Mistral one for all. Llama ignores that setting.
    shared_window = attention.config.sliding_window if attention.config.model_type == "mistral" else None
    has_head_norms = hasattr(attention, "q_norm")
    return library.LayerWeights(
        query_key_value=packer.stacked(attention.q_proj, attention.k_proj, attention.v_proj),
        attention_output=packer.stacked(attention.o_proj),
        gate_up=packer.interleaved(mlp.gate_proj, mlp.up_proj),
        down=packer.stacked(mlp.down_proj),
        attention_norm=arena.keep(layer.input_layernorm.weight),
        mlp_norm=arena.keep(layer.post_attention_layernorm.weight),
        query_norm=arena.keep(attention.q_norm.weight) if has_head_norms else None,
        key_norm=arena.keep(attention.k_norm.weight) if has_head_norms else None,
        window=getattr(attention, "sliding_window", shared_window) or 2**31 - 1,
    )
