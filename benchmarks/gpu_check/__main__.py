"""Checks the engine's two paths on your GPU, for results and for speed, and prints the flag to use.

The models have random weights, so nothing is downloaded. Exits non-zero if a path gives wrong results.
"""

import argparse
import asyncio
import sys
import tempfile

import torch
import transformers
from loguru import logger

from benchmarks.gpu_check import speed
from harness.architectures import NAMES
from harness.gpu import compare_paths
from worker.engine import devices
from worker.errors import ConfigError, FatalError


async def check_results(device: str, architectures: list[str]) -> tuple[bool, bool]:
    """Whether the portable path is right, and whether the GPU path is."""
    print("Mean error of log-probabilities in 16 bits, against transformers in float32:")
    print(f"{'':40}{'transformers':>13}{'portable':>13}{'GPU path':>13}")
    portable = kernels = True
    for architecture in architectures:
        with tempfile.TemporaryDirectory() as folder:
            errors = await compare_paths(architecture, device, folder)
        portable &= errors.accepts(errors.portable)
        kernels &= errors.accepts(errors.kernels)
        marks = (f"{error:.4f}{'' if errors.accepts(error) else ' WRONG'}" for error in errors[:3])
        print(f"{architecture:40}{''.join(f'{mark:>13}' for mark in marks)}  {errors.path}")
    return portable, kernels


async def check(device: str, size: str, architectures: list[str]) -> bool:
    target = devices.choose_devices(device)[0]
    name = torch.cuda.get_device_name(target) if target.type == "cuda" else target
    print(f"torch {torch.__version__} and transformers {transformers.__version__} on {name}")
    portable, kernels = await check_results(device, architectures)
    is_faster = await speed.compare(device, size)
    if not portable:
        print("The portable path gives wrong results here. Do not serve from this device.")
    else:
        print(f"Use --backend-option gpu_kernels={'on' if kernels and is_faster else 'off'}")
    return portable and kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", choices=speed.SIZES, help="of the timed model (default: 8b if it fits)")
    parser.add_argument("--architectures", nargs="*", choices=NAMES, default=NAMES)
    arguments = parser.parse_args()
    logger.remove()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        room = devices.free_memory(devices.choose_devices(arguments.device)[0])
        size = arguments.size or ("8b" if room > 36 * 2**30 else "1b")
        sys.exit(0 if asyncio.run(check(arguments.device, size, arguments.architectures)) else 1)
    except ConfigError as error:
        sys.exit(str(error))
    except FatalError as error:
        sys.exit(f"{error}\nUse --backend-option gpu_kernels=off")


if __name__ == "__main__":
    main()
