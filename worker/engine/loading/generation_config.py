"""What a checkpoint says about generating with it: its end tokens, and its defaults for sampling."""

from typing import Any

from loguru import logger
from pydantic import ValidationError

from worker.protocol import SamplingParameters

# The fields that vLLM takes. Like vLLM, we ignore `do_sample`.
_DEFAULTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(model: Any) -> dict[str, Any]:
    """The options that the checkpoint's generation_config.json sets, without transformers' own defaults."""
    stated = model.generation_config.to_diff_dict()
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


def end_ids(model: Any, predicted_ids: int) -> set[int]:
    """Every token that one of the checkpoint's configurations names as an end, and the model can generate."""
    found: set[int] = set()
    for config in (model.generation_config, model.config, model.config.get_text_config()):
        named = getattr(config, "eos_token_id", None)
        found.update([named] if isinstance(named, int) else named or ())
    return {token_id for token_id in found if 0 <= token_id < predicted_ids}
