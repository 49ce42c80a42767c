"""What a model's class and configuration say about how it can be run."""

from typing import Any

# In these architectures, tokens meet only inside causal attention, and the attention function is told
# everything that shapes the mask. Only reading a model's code establishes that, so the list is explicit: a
# model with sinks, ALiBi or a recurrent layer would run on packed tokens too, and be silently wrong.
# The tests compare every entry with `generate`.
BATCHED = frozenset(
    {
        "CohereForCausalLM",
        "GPT2LMHeadModel",
        "GPTNeoXForCausalLM",
        "Gemma2ForCausalLM",
        "Gemma3ForCausalLM",
        "Gemma3ForConditionalGeneration",
        "GemmaForCausalLM",
        "GraniteForCausalLM",
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "MixtralForCausalLM",
        "Olmo2ForCausalLM",
        "OlmoForCausalLM",
        "Phi3ForCausalLM",
        "PhiForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "SmolLM3ForCausalLM",
        "Starcoder2ForCausalLM",
    }
)
_NATIVE_MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
_FIXED_ROPE = frozenset({"default", "linear", "llama3", "yarn"})
_CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")


def why_not_batched(model: Any) -> str | None:
    """Why the model has to run one request at a time, or `None` if batching it is known to be right."""
    kind = type(model)
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not kind.__module__.startswith("transformers.models."):
        return "it runs its own code"
    if kind.__name__ not in BATCHED:
        return f"{kind.__name__} is not among the batched architectures"
    return _why_not_paged(model.config)


def why_not_native(config: Any) -> str | None:
    """Why the native kernel cannot run a model with this configuration, or `None` if it can."""
    if getattr(config, "quantization_config", None):
        return "the checkpoint is quantized"
    if config.model_type not in _NATIVE_MODEL_TYPES:
        return f"{config.model_type} is not of the Llama family"
    if getattr(config, "hidden_act", None) != "silu":
        return "the activation is not SiLU"
    return _why_not_paged(config)


def _why_not_paged(config: Any) -> str | None:
    """What in its configuration keeps a model of a batched architecture off the paged cache."""
    config = config.get_text_config()
    if has_length_dependent_rope(config):
        return "its position encoding changes with the length of the text"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    return None


def has_length_dependent_rope(config: Any) -> bool:
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    # Either one set of parameters, or a set for each type of layer.
    sets = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    return any(each.get("rope_type", "default") not in _FIXED_ROPE for each in sets)


def context_length(config: Any) -> int | None:
    """The most tokens that the model can read, or `None` if it states no limit, as recurrent ones do."""
    lengths = (getattr(config.get_text_config(), name, None) for name in _CONTEXT_FIELDS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
