"""What differs between CPU, CUDA and MPS."""

import gc
import os
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from worker._util import host
from worker.errors import ConfigError, FatalError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "alloc_failed", "bad_alloc")


def choose_devices(name: str) -> list[torch.device]:
    """The devices that `--device` stands for. Raises `ConfigError`."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    mps = [torch.device("mps")] if torch.backends.mps.is_available() else []
    cpu = [torch.device("cpu")]
    choices = {"auto": gpus or mps or cpu, "cpu": cpu, "mps": mps, "cuda": gpus[:1]}
    choices |= {str(gpu): [gpu] for gpu in gpus}
    if not choices.get(name):
        usable = ", ".join(choice for choice, found in choices.items() if found)
        raise ConfigError(f"--device {name!r} is not available here. Choose from {usable}.")
    return choices[name]


def choose_dtype(name: str, devices: list[torch.device], checkpoint: object) -> torch.dtype:
    """The dtype that `--dtype` stands for. Raises `ConfigError`."""
    if name != "auto" and name not in DTYPES:
        raise ConfigError(f"--dtype {name!r} is not one of auto, {', '.join(DTYPES)}.")
    return DTYPES.get(name) or best_dtype(devices, checkpoint)


def best_dtype(devices: list[torch.device], checkpoint: object) -> torch.dtype:
    """What `--dtype auto` means, given the dtype that the checkpoint was saved in."""
    match devices[0].type:
        case "cpu":
            # Emulated bfloat16 is slower than float32.
            return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        case "cuda":
            native = all(torch.cuda.get_device_capability(device) >= (8, 0) for device in devices)
        case _:
            native = torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if native and checkpoint != torch.float16 else torch.float16


def why_no_kernels(devices: set[torch.device]) -> str | None:
    """Why the Triton kernels cannot run a model that is on these devices, or `None` if they may."""
    if len(devices) > 1:
        return "the model is spread over several devices"
    if find_spec("triton") is None:
        return "Triton is not installed"
    (device,) = devices
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "they need an NVIDIA GPU of compute capability 8.0 or later"
    return None


def free_memory(device: torch.device) -> int:
    match device.type:
        case "cuda":
            gc.collect()  # A runner that failed to start may still hold its cache.
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(device)[0]
        case "mps":
            torch.mps.empty_cache()
            unused = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
            return max(0, min(unused, host.free_memory()))
        case _:
            return host.free_memory()


def upload(values: Any, device: torch.device, dtype: type[np.generic] = np.int64) -> torch.Tensor:
    """Numbers as a tensor on `device`. Unlike `torch.tensor`, it does not wait for a busy GPU."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA's allocator has an exception type; cuBLAS, MPS and the CPU say it in words.
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)


def raise_if_broken(error: Exception, devices: Iterable[torch.device]) -> None:
    """Raises `FatalError` if `error` leaves a device unusable for the rest of this process."""
    is_broken = isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error)
    # A library may report a fault under any type, but a poisoned context fails every later call.
    try:
        for device in devices:
            if device.type != "cpu" and not is_broken:
                torch.accelerator.synchronize(device)
    except RuntimeError:
        is_broken = True
    if is_broken:
        raise FatalError(f"The device failed: {first_line(error)}") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
