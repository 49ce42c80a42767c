"""Reads a Llama-family config.json as transformers does, without its configuration classes.

Importing any of those classes takes seconds, as it brings in sympy, accelerate and torch.distributed. Their
base class is light, and already knows every spelling of RoPE. What the subclasses add is restated here, and
the tests compare the two.
"""

from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from worker.engine.runners.native.library import Unavailable

_COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "head_dim": None}
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
# What each family assumes where its file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {
        "num_key_value_heads": None,
        "max_position_embeddings": 2048,
        "eos_token_id": 2,
        "attention_bias": False,
        "mlp_bias": False,
    },
    "mistral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "eos_token_id": 2,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128, "attention_bias": False},
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class NativeConfig(PreTrainedConfig):
    """The configuration of a model that the kernel can run, with its family's defaults filled in."""

    # Declared, so that they are set by the time that the base class reads the older spellings of RoPE.
    rope_parameters: dict[str, Any] | None = None
    max_position_embeddings: int | None = None

    def window(self, layer: int) -> int | None:
        """How many positions a token sees in this layer, or `None` if it sees all."""
        match self.model_type:
            case "mistral":
                slides = True
            case "qwen2" | "qwen3" if self.use_sliding_window and self.layer_types:
                slides = self.layer_types[layer] == "sliding_attention"
            case "qwen2" | "qwen3" if self.use_sliding_window:
                slides = layer >= self.max_window_layers
            case _:
                slides = False
        return self.sliding_window if slides else None

    def has_bias(self, projection: str) -> bool:
        """Whether a projection, named as in `self_attn.q_proj`, adds a bias."""
        if projection.startswith("mlp."):
            return self.model_type == "llama" and self.mlp_bias
        if self.model_type == "qwen2":
            return projection != "self_attn.o_proj"
        return self.model_type != "mistral" and self.attention_bias

    def rope(self) -> tuple[torch.Tensor, float]:
        """RoPE's inverse frequencies, and the factor on its cosines and sines."""
        parameters = self.rope_parameters or {}
        if parameters["rope_type"] == "default":
            exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
            return 1.0 / parameters["rope_theta"] ** exponents, 1.0
        return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](self)


def parse_config(stated: dict[str, Any]) -> NativeConfig:
    """The configuration that config.json's `stated` fields mean. Raises `Unavailable`."""
    family = stated.get("model_type", "a model without a type")
    if family == "mistral" and "layer_types" in stated:
        family = "ministral"  # As AutoConfig has it.
    if family not in _DEFAULTS:
        raise Unavailable(f"{family} is not of the Llama family")
    if stated.get("per_layer_config"):
        raise Unavailable("its layers are not all alike")

    fields: dict[str, Any] = _COMMON | _DEFAULTS[family] | stated
    _check_sizes(fields, *_SIZES)
    heads = fields["num_attention_heads"]
    implied = {"num_key_value_heads": heads, "head_dim": fields["hidden_size"] // heads}
    fields |= {name: value for name, value in implied.items() if fields[name] is None}
    _check_sizes(fields, *implied)
    if heads % fields["num_key_value_heads"]:
        raise Unavailable("its query heads do not divide evenly among its key-value heads")

    config = NativeConfig(**fields)
    config.validate_rope()
    if any(config.window(layer) is not None for layer in range(config.num_hidden_layers)):
        _check_sizes(fields, "sliding_window")
    return config


def _check_sizes(fields: dict[str, Any], *names: str) -> None:
    """The kernel trusts its sizes, so a file with an odd one is left for transformers to judge."""
    for name in names:
        if type(fields.get(name)) is not int or not 0 < fields[name] < 2**31:
            raise Unavailable(f"config.json has no usable {name}")
