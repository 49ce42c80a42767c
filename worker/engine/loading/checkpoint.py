"""Reads a checkpoint's weights onto the devices, quantizing them if the operator asks."""

from importlib.util import find_spec
from typing import Any

import torch
import transformers
from loguru import logger

from worker.engine import devices
from worker.errors import ConfigError
from worker.interface import BackendOptions


def load_model(config: Any, options: BackendOptions, targets: list[torch.device]) -> Any:
    """The model, ready for inference. Raises `MemoryError` if the GPUs cannot hold all of it."""
    dtype = devices.choose_dtype(options.dtype, targets, config.dtype)
    arguments = placement(targets) | quantization(options.quantize, config, dtype)
    arguments |= {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    seq2seq = config.is_encoder_decoder
    loader: Any = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(options.model, dtype=dtype, output_loading_info=True, **arguments)
    if missing := report["missing_keys"]:
        # transformers would go on with random values in their place.
        raise ValueError(f"its checkpoint lacks weights, such as {min(missing)}.")
    if len(targets) > 1 and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise MemoryError
    return model.eval().requires_grad_(False)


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
    return {"quantization_config": transformers.BitsAndBytesConfig(**methods[method])}
