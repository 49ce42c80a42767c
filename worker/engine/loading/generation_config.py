"""What a checkpoint says about generating with it: its end tokens, and its defaults for sampling."""

from typing import Any

from loguru import logger
from pydantic import ValidationError
from transformers import GenerationConfig

from worker.protocol import SamplingParameters

# The fields that vLLM takes. Like vLLM, we ignore `do_sample`.
_DEFAULTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def load(name: str, revision: str | None) -> GenerationConfig:
    """What transformers' model would get: generation_config.json or, failing that, config.json's settings."""
    source: dict[str, Any] = {"revision": revision}
    try:
        return GenerationConfig.from_pretrained(name, **source)
    except OSError:
        return GenerationConfig.from_pretrained(name, "config.json", _from_model_config=True, **source)


def sampling_defaults(generation: GenerationConfig) -> dict[str, Any]:
    """The options that the checkpoint's generation_config.json sets, without transformers' own defaults."""
    stated = generation.to_diff_dict()
    defaults = {}
    for name in _DEFAULTED:
        try:
            value = getattr(SamplingParameters.model_validate({name: stated.get(name)}), name)
        except ValidationError:
            logger.warning("The model's default {} of {!r} is not valid, and is ignored.", name, stated[name])
            continue
        if value is not None:
            defaults[name] = value
    if defaults:
        listed = ", ".join(f"{name} {value}" for name, value in defaults.items())
        logger.info("The model's sampling defaults are {}.", listed)
    return defaults


def end_ids(generation: GenerationConfig, config: Any, predicted_ids: int) -> set[int]:
    """Every token that one of the checkpoint's configurations names as an end, and the model can generate."""
    found: set[int] = set()
    for source in (generation, config, config.get_text_config()):
        named = getattr(source, "eos_token_id", None)
        found.update([named] if isinstance(named, int) else named or ())
    return {token_id for token_id in found if 0 <= token_id < predicted_ids}
