"""A tiny model of each batched architecture, with the features that set it apart turned on."""

import copy

import transformers

from harness.tiny_models import VOCABULARY, make_model, shape
from worker.engine.architectures import BATCHED

ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 16.0, "original_max_position_embeddings": 32}
# As in E2B and E4B: the last layers share keys, and full attention has wider heads.
_GEMMA_4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 7,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 24,
    "final_logit_softcapping": 30.0,
}
_PER_LAYER_EMBEDDINGS = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
# As in the larger ones: full attention has fewer key heads, and takes its values from its keys.
_GEMMA_4_LARGE = ALTERNATING | {
    "global_head_dim": 24,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_GEMMA_4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
SHORT_RANGE = 44
"""The length up to which the tiny Phi-4-mini uses its short factors."""

# What each architecture's text model changes in `shape`.
CHANGES = {
    "CohereForCausalLM": {"use_qk_norm": True},
    "GPT2LMHeadModel": {"head_dim": None, "scale_attn_by_inverse_layer_idx": True},
    "Gemma2ForCausalLM": ALTERNATING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "Gemma3ForCausalLM": ALTERNATING | {"query_pre_attn_scalar": 8},
    "Gemma4ForCausalLM": _GEMMA_4 | _PER_LAYER_EMBEDDINGS,
    "Gemma4UnifiedForCausalLM": _GEMMA_4_LARGE,
    "Glm4MoeForCausalLM": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "GptOssForCausalLM": ALTERNATING
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": _YARN | {"truncate": False}},
    "GraniteForCausalLM": {"attention_multiplier": 0.5, "logits_scaling": 2.0},
    "Llama4ForCausalLM": {
        "attention_chunk_size": 20,
        "no_rope_layer_interval": 2,
        "floor_scale": 10,
        "attn_scale": 0.5,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 80,
    },
    "Ministral3ForCausalLM": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "MinistralForCausalLM": ALTERNATING,
    "MistralForCausalLM": {"sliding_window": 7},
    "MixtralForCausalLM": {"num_local_experts": 4, "sliding_window": 7},
    "Olmo3ForCausalLM": ALTERNATING | {"rope_scaling": _YARN},
    "Phi3ForCausalLM": {"sliding_window": 7},
    "Qwen2ForCausalLM": ALTERNATING | {"use_sliding_window": True},
    "Qwen3MoeForCausalLM": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "SmolLM3ForCausalLM": {"no_rope_layer_interval": 2},
    "Starcoder2ForCausalLM": {"sliding_window": 7},
}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each multimodal class has the architecture of its text model, and the configuration of its image encoder.
_WRAPPERS = {
    "Gemma3ForConditionalGeneration": ("Gemma3ForCausalLM", _VISION),
    "Gemma4ForConditionalGeneration": (
        "Gemma4ForCausalLM",
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "Gemma4UnifiedForConditionalGeneration": ("Gemma4UnifiedForCausalLM", None),
    "Idefics3ForConditionalGeneration": ("LlamaForCausalLM", _VISION),
    "LlavaForConditionalGeneration": ("LlamaForCausalLM", _VISION),
    "Llama4ForConditionalGeneration": (
        "Llama4ForCausalLM",
        _VISION
        | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "Mistral3ForConditionalGeneration": ("Ministral3ForCausalLM", _VISION | {"image_size": 28}),
}
NAMES = [*sorted(BATCHED), "Gemma-4-26B-A4B", "Mistral-Small-3.2", "Phi-4-mini"]
"""What `tiny` can make: a model of every batched class, and some that use their class in another way."""


def tiny(name, **sizes):
    """The model of one of `NAMES`. `sizes` override the text model's configuration, as in `head_dim=64`."""
    if name == "Gemma-4-26B-A4B":
        text = _GEMMA_4_LARGE | _GEMMA_4_EXPERTS | {"hidden_size_per_layer_input": 0} | sizes
        return wrapped("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM", text)
    if name == "Mistral-Small-3.2":
        return wrapped("Mistral3ForConditionalGeneration", "MistralForCausalLM", sizes)
    if name == "Phi-4-mini":
        return _phi_4_mini(sizes)
    if name in _WRAPPERS:
        text_architecture, _ = _WRAPPERS[name]
        return wrapped(name, text_architecture, CHANGES.get(text_architecture, {}) | sizes)
    return make_model(name, **copy.deepcopy(CHANGES.get(name, {})) | sizes)


def wrapped(architecture, text_architecture, changes):
    """A multimodal model around a text model of this architecture."""
    _, vision = _WRAPPERS[architecture]
    text = getattr(transformers, text_architecture).config_class(**shape(**copy.deepcopy(changes)))
    config = getattr(transformers, architecture).config_class(text_config=text, vision_config=vision)
    return make_model(architecture, config=config)


def _phi_4_mini(sizes):
    sizes = shape(**{"head_dim": 16} | sizes)
    # Its configuration takes the size of a head from these two.
    sizes["hidden_size"] = sizes["num_attention_heads"] * sizes["head_dim"]
    pairs = sizes["head_dim"] * 3 // 8
    rope = {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0] * pairs,
        "long_factor": [1.5 + pair for pair in range(pairs)],
    }
    changes = {"rope_parameters": rope, "original_max_position_embeddings": SHORT_RANGE}
    return make_model("Phi3ForCausalLM", **changes | sizes)
