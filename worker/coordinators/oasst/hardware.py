"""The description of this machine, and its load, as the server is told them."""

import asyncio
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import psutil
import pynvml

from worker.protocol import JsonObject

GPU_QUERY_TIMEOUT = 5.0
SAMPLE_INTERVAL = 5.0


class Monitor:
    """Samples the machine's load in the background, so that no frame waits for a GPU driver."""

    def __init__(self) -> None:
        self.metrics = _host_metrics()
        self._has_gpus = False

    async def describe(self) -> JsonObject:
        gpus: JsonObject = {"gpus": []}
        with suppress(TimeoutError, pynvml.NVMLError):
            gpus = await asyncio.wait_for(asyncio.to_thread(_describe_gpus), GPU_QUERY_TIMEOUT)
        self._has_gpus = bool(gpus["gpus"])
        return await asyncio.to_thread(_describe_host) | gpus

    async def run(self) -> None:
        """Keep `metrics` fresh until cancelled."""
        while True:
            # These few reads stay on the loop: psutil measures CPU use since the same thread's last call.
            metrics = _host_metrics()
            if self._has_gpus:
                with suppress(pynvml.NVMLError):
                    metrics["gpus"] = await asyncio.to_thread(_gpu_metrics)
            self.metrics = metrics
            await asyncio.sleep(SAMPLE_INTERVAL)


def _describe_host() -> JsonObject:
    system = platform.uname()
    frequency = None
    with suppress(AttributeError, NotImplementedError, OSError, RuntimeError):  # Many VMs hide it.
        frequency = psutil.cpu_freq()
    logical = psutil.cpu_count() or 1
    return {
        "uname_sysname": system.system,
        "uname_release": system.release,
        "uname_version": system.version,
        "uname_machine": system.machine,
        "uname_processor": system.processor,
        "cpu_count_physical": psutil.cpu_count(logical=False) or logical,
        "cpu_count_logical": logical,
        "cpu_freq_max": frequency.max if frequency else 0.0,
        "cpu_freq_min": frequency.min if frequency else 0.0,
        "mem_total": psutil.virtual_memory().total,
        "swap_total": psutil.swap_memory().total,
    }


def _host_metrics() -> JsonObject:
    return {
        "created_at": datetime.now(UTC).isoformat(),
        "cpu_usage": psutil.cpu_percent(),
        "mem_usage": psutil.virtual_memory().percent,
        "swap_usage": psutil.swap_memory().percent,
    }


@contextmanager
def _gpus() -> Iterator[list[Any]]:
    pynvml.nvmlInit()
    try:
        yield [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def _describe_gpus() -> JsonObject:
    described: list[Any] = []
    with _gpus() as gpus:
        for gpu in gpus:
            memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
            described.append({"name": pynvml.nvmlDeviceGetName(gpu), "total_memory": memory.total})
        return {"nvidia_driver_version": pynvml.nvmlSystemGetDriverVersion(), "gpus": described}


def _gpu_metrics() -> list[Any]:
    readings = []
    with _gpus() as gpus:
        for gpu in gpus:
            load, memory = pynvml.nvmlDeviceGetUtilizationRates(gpu), pynvml.nvmlDeviceGetMemoryInfo(gpu)
            readings.append({"gpu_usage": load.gpu, "mem_usage": memory.used})
    return readings
