"""What a model's class and configuration say about how it can be run."""

import re
from typing import Any

# In these architectures, tokens meet only inside causal attention, and the attention function is told
# everything that shapes the mask. Only reading a model's code establishes that, so the list is explicit: a
# model with ALiBi or a recurrent layer would run on packed tokens too, and be silently wrong.
# The tests compare every entry with `generate`.
BATCHED = frozenset(
    {
        "CohereForCausalLM",
        "GPT2LMHeadModel",
        "GPTNeoXForCausalLM",
        "Gemma2ForCausalLM",
        "Gemma3ForCausalLM",
        "Gemma3ForConditionalGeneration",
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
        "GemmaForCausalLM",
        "Glm4ForCausalLM",
        "Glm4MoeForCausalLM",
        "GlmForCausalLM",
        "GptOssForCausalLM",
        "GraniteForCausalLM",
        "Idefics3ForConditionalGeneration",
        "Llama4ForCausalLM",
        "Llama4ForConditionalGeneration",
        "LlamaForCausalLM",
        "LlavaForConditionalGeneration",
        "Ministral3ForCausalLM",
        "MinistralForCausalLM",
        "Mistral3ForConditionalGeneration",
        "MistralForCausalLM",
        "MixtralForCausalLM",
        "Olmo2ForCausalLM",
        "Olmo3ForCausalLM",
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
# In these, an image reaches the text model only as embeddings, at ordinary positions, and under the mask
# that `images_attend_both_ways` describes. The tests compare every entry with `generate`, too.
BATCHED_WITH_IMAGES = frozenset(
    {
        "Gemma3ForConditionalGeneration",
        "Gemma4ForConditionalGeneration",
        "Idefics3ForConditionalGeneration",
        "LlavaForConditionalGeneration",
        "Mistral3ForConditionalGeneration",
    }
)
_NATIVE_MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
_FIXED_ROPE = frozenset({"default", "linear", "llama3", "proportional", "yarn"})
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
    # A multimodal class may wrap any text model.
    decoder = type(model.get_decoder()).__name__
    if model.config.get_text_config() is not model.config and _with_head(decoder) not in BATCHED:
        return f"its text model, {decoder}, is not among the batched architectures"
    return _why_not_paged(model.config)


def _with_head(decoder: str) -> str:
    """The name of the class that adds a language-model head to the decoder of this name."""
    return re.sub(r"(Text)?Model$", "ForCausalLM", decoder)


def why_no_images(model: Any) -> str | None:
    """Why a model with an image encoder cannot be given images, or `None` if its processor decides that."""
    name = type(model).__name__
    if model.config.is_encoder_decoder or getattr(model.config, "image_token_id", None) is None:
        return "its images do not take the place of tokens"
    if why_not_batched(model) is None and name not in BATCHED_WITH_IMAGES:
        return f"{name} is batched for text alone"
    return None


def images_attend_both_ways(text_config: Any, *, windowed: bool = True) -> bool:
    """Whether an image's tokens also see its later ones, in a layer with or without a sliding window."""
    in_windows = getattr(text_config, "use_bidirectional_attention", None) == "vision"  # Gemma 4
    return text_config.model_type == "gemma3_text" or (in_windows and windowed)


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
    if has_length_dependent_rope(config) and not has_long_rope(config):
        return "its position encoding changes with the length of the text"
    if not is_causal(config):
        return "its attention is not causal"
    return None


def is_causal(config: Any) -> bool:
    """Whether no token of a text attends to a later one. Gemma 4's "vision" is about images alone."""
    config = config.get_text_config()
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    return not is_bidirectional and getattr(config, "is_causal", True)


def has_long_rope(config: Any) -> bool:
    """Whether it uses LongRoPE as Phi does, computing a text again when it outgrows the short range."""
    return bool(config.model_type == "phi3" and config.rope_parameters["rope_type"] == "longrope")


def has_length_dependent_rope(config: Any) -> bool:
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    # Either one set of parameters, or a set for each type of layer.
    sets = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    return any(each.get("rope_type", "default") not in _FIXED_ROPE for each in sets)


def context_length(config: Any) -> int | None:
    """The most tokens that the model can read, or `None` if it states no limit, as recurrent ones do."""
    lengths = (getattr(config.get_text_config(), name, None) for name in _CONTEXT_FIELDS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
