"""Reads a checkpoint's weights onto the devices, quantizing them if the operator asks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from loguru import logger

from worker.engine import devices
from worker.errors import ConfigError
from worker.interface import BackendOptions

# What transformers needs for each kind of quantized checkpoint. No extra has these packages.
_QUANTIZER_PACKAGES = {
    "awq": ["gptqmodel"],
    "compressed-tensors": ["compressed-tensors"],
    "gptq": ["gptqmodel", "optimum"],
}
# Bytes for each weight of a linear layer, with its share of the scales.
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.5625}
# One GPU takes the whole model if the weights need no more than this share of its free memory.
_MAX_WEIGHT_SHARE = 0.75
# As causal language models, these checkpoints would load without their image encoders.
_WITH_IMAGE_ENCODER = frozenset({"Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"})
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_STAY = (
    "--quantize leaves a mixture of experts nearly as large as it was, because bitsandbytes does not "
    "quantize the experts. Use a checkpoint that is quantized already, or more GPUs."
)


@contextmanager
def explain_experts(name: str, config: Any) -> Iterator[None]:
    """Raises `ConfigError` with advice of its own if a mixture of experts runs out of memory in the block."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if devices.is_out_of_memory(error) and _has_unquantized_experts(config):
            # The usual advice, to try --quantize, would be wrong.
            raise ConfigError(f"Cannot load {name!r}: it does not fit in memory. {_EXPERTS_STAY}") from error
        raise


def _check_packages(config: Any) -> None:
    """Raises `ImportError`, naming every package that a quantized checkpoint needs and does not find."""
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", "")
    needed = _QUANTIZER_PACKAGES.get(method, [])
    if missing := [package for package in needed if find_spec(package.replace("-", "_")) is None]:
        raise ImportError(f"it is quantized with {method}, which needs: pip install {' '.join(missing)}")


def load_model(config: Any, options: BackendOptions, targets: list[torch.device]) -> Any:
    """The model, ready for inference. What it raises says why the model cannot be loaded."""
    _check_packages(config)
    dtype = devices.choose_dtype(options.dtype, targets, config.dtype)
    arguments = quantization(options.quantize, config, dtype)
    if len(targets) > 1:
        targets = fewest_gpus(targets, weight_bytes(config, options, dtype))
    arguments |= placement(targets)
    arguments |= {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    loader = _auto_class(config)
    model, report = loader.from_pretrained(options.model, dtype=dtype, output_loading_info=True, **arguments)
    if missing := report["missing_keys"]:
        # transformers would go on with random values in their place.
        raise ValueError(f"its checkpoint lacks weights, such as {min(missing)}.")
    if len(targets) > 1 and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise MemoryError
    return model.eval().requires_grad_(False)


def _auto_class(config: Any) -> Any:
    """The class of transformers that loads a model with this configuration, to generate text."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal_lm = has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not has_own_code and _WITH_IMAGE_ENCODER.intersection(config.architectures or ()):
        return transformers.AutoModelForImageTextToText
    # Many models that also read images, such as Mistral 3 and Qwen3-VL, are listed only as such.
    if not is_causal_lm and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _has_unquantized_experts(config: Any) -> bool:
    has_experts = any(getattr(config.get_text_config(), name, None) for name in _EXPERT_COUNTS)
    return has_experts and not getattr(config, "quantization_config", None)


def weight_bytes(config: Any, options: BackendOptions, dtype: torch.dtype) -> int:
    """About how much memory the weights will take.

    A quantized checkpoint counts at full size, since transformers expands some kinds as it loads them.
    """
    with torch.device("meta"):
        loader = _auto_class(config)
        model = loader.from_config(copy.deepcopy(config), trust_remote_code=options.trust_remote_code)
    total: float = sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize
    if options.quantize and not getattr(config, "quantization_config", None):
        head = model.get_output_embeddings()
        linears = [each for each in model.modules() if type(each) is torch.nn.Linear and each is not head]
        saving = dtype.itemsize - _QUANTIZED_BYTES[options.quantize]
        total -= saving * sum(linear.weight.numel() for linear in linears)
    return int(total)


def fewest_gpus(gpus: list[torch.device], size: int) -> list[torch.device]:
    """The emptiest GPU if weights of this size fit it, and else all of them, which run in turn."""
    emptiest = max(gpus, key=devices.free_memory)
    if size > _MAX_WEIGHT_SHARE * devices.free_memory(emptiest):
        return gpus
    logger.info("The model fits {}, so the other GPUs stay free. --per-gpu gives each a worker.", emptiest)
    return [emptiest]


def placement(targets: list[torch.device]) -> dict[str, Any]:
    """The arguments of `from_pretrained` that spread the layers over `targets`."""
    if len(targets) == 1:
        return {"device_map": {"": targets[0]}}
    # An even split leaves each GPU room for the cache of its own layers.
    room = {device.index: devices.free_memory(device) * 9 // 10 for device in targets}
    return {"device_map": "balanced", "max_memory": room}


def quantization(method: str | None, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of `from_pretrained` that `--quantize` stands for. Raises `ConfigError`."""
    if method is None:
        return {}
    methods: dict[str, dict[str, Any]] = {
        "int8": {"load_in_8bit": True},
        "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype},
    }
    if method not in methods:
        raise ConfigError(f"--quantize {method!r} is not one of {', '.join(methods)}.")
    if getattr(config, "quantization_config", None):
        logger.warning("--quantize has no effect: this checkpoint is quantized already.")
        return {}
    if find_spec("bitsandbytes") is None:
        raise ConfigError.missing_extra("--quantize", "quantize")
    if _has_unquantized_experts(config):
        logger.warning(_EXPERTS_STAY)
    return {"quantization_config": transformers.BitsAndBytesConfig(**methods[method])}
