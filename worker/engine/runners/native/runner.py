"""Runs the scheduler's chunks through the kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker.engine import cache
from worker.engine.loading import architectures
from worker.engine.options import EngineOptions
from worker.engine.runners.native import library
from worker.engine.runners.native.weights import Arena, Packer
from worker.engine.sequence import Chunk, RunnerLimits, Sequence
from worker.interface import BackendOptions

_MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
# The kernel is at full speed with far fewer rows than torch needs, so running chats wait less.
_PREFILL_TOKENS = 256
_CPU = torch.device("cpu")


def choose_kernel(config: Any, options: BackendOptions, engine_options: EngineOptions) -> library.Kernel:
    """The kernel for this model on this CPU. Raises `Unavailable`."""
    obstacles = {
        "native=off is set": engine_options.native == "off",
        f"--dtype is {options.dtype}": options.dtype not in ("auto", "bfloat16"),
        f"--quantize is {options.quantize}": options.quantize not in (None, "int8"),
        "the checkpoint is quantized": getattr(config, "quantization_config", None),
        "the model runs its own code": options.trust_remote_code and getattr(config, "auto_map", None),
        f"{config.model_type} is not of the Llama family": config.model_type not in _MODEL_TYPES,
        "the activation is not SiLU": getattr(config, "hidden_act", None) != "silu",
    }
    reason = next((reason for reason, applies in obstacles.items() if applies), None)
    if reason := reason or architectures.why_not_packed(config):
        raise library.Unavailable(reason)
    return library.load_kernel(engine_options.native)


class NativeRunner:
    """Takes the model apart: each layer is freed once its weights are packed."""

    devices = frozenset({_CPU})

    def __init__(
        self,
        model: Any,
        kernel: library.Kernel,
        *,
        int8: bool,
        budget: cache.Budget,
        prefill_tokens: int | None,
    ) -> None:
        self._kernel = kernel
        self._arena = arena = Arena()
        packer = Packer(arena, lanes=kernel.lanes, int8=int8)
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
        shape = cache.LayerShape(config.num_key_value_heads, stored_size, torch.bfloat16, _CPU)
        pages = cache.count_pages([shape] * len(layers), budget)
        self.cache = [arena.allocate(pages * shape.page_bytes) for _ in layers]
        for layer, memory in zip(layers, self.cache, strict=True):
            layer.cache = memory.data_ptr()
        self.limits = RunnerLimits(
            sequences=budget.concurrency,
            pages=pages,
            page_size=cache.PAGE_SIZE,
            prefill_tokens=prefill_tokens or _PREFILL_TOKENS,
        )

    def forward(self, chunks: list[Chunk]) -> Tensor:
        rows: list[tuple[int, int, int]] = []
        pages: list[int] = []
        outputs: list[int] = []
        for chunk in chunks:
            rows += [
                (token, position, len(pages)) for position, token in enumerate(chunk.tokens, chunk.start)
            ]
            pages += chunk.sequence.pages
            outputs += range(len(rows) - chunk.outputs, len(rows))
        arrays = [np.array(values, np.int32) for values in (rows, pages, outputs)]
        logits = torch.empty(len(outputs), self._model.head.outputs, dtype=torch.float32)
        addresses = [*(array.ctypes.data for array in arrays), logits.data_ptr()]
        self._kernel.run(
            self._model, library.Step(*addresses, len(rows), len(outputs), torch.get_num_threads())
        )
        return logits[:, : self._vocabulary]

    def forget(self, sequence: Sequence) -> None:
        """A sequence has nothing here but its pages."""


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
