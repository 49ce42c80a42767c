"""A tiny model of each batched architecture, with the features that set it apart turned on."""

import transformers

from harness.tiny_models import make_model, shape

ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
CHANGES = {
    "CohereForCausalLM": {"use_qk_norm": True},
    "GPT2LMHeadModel": {"head_dim": None, "scale_attn_by_inverse_layer_idx": True},
    "Gemma2ForCausalLM": ALTERNATING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "Gemma3ForCausalLM": ALTERNATING | {"query_pre_attn_scalar": 8},
    "GraniteForCausalLM": {"attention_multiplier": 0.5, "logits_scaling": 2.0},
    "MistralForCausalLM": {"sliding_window": 7},
    "MixtralForCausalLM": {"num_local_experts": 4, "sliding_window": 7},
    "Phi3ForCausalLM": {"sliding_window": 7},
    "Qwen2ForCausalLM": ALTERNATING | {"use_sliding_window": True},
    "Qwen3MoeForCausalLM": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "SmolLM3ForCausalLM": {"no_rope_layer_interval": 2},
    "Starcoder2ForCausalLM": {"sliding_window": 7},
}


def tiny(architecture, **sizes):
    """`sizes` override the text model's configuration, as in `head_dim=64`."""
    if architecture != "Gemma3ForConditionalGeneration":
        return make_model(architecture, **CHANGES.get(architecture, {}) | sizes)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = shape(**CHANGES["Gemma3ForCausalLM"] | sizes)
    return make_model(architecture, config=transformers.Gemma3Config(text_config=text, vision_config=vision))
