import asyncio
import threading
from types import SimpleNamespace

import pynvml
import pytest

from harness.waiting import soon, until
from worker.coordinators.oasst import hardware


@pytest.fixture
def two_gpus(monkeypatch):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "550.1",
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda gpu: f"GPU {gpu}",
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=80, used=10 + gpu),
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=50),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)


async def test_gpus_are_described_and_sampled(two_gpus):
    monitor = hardware.Monitor()
    described = await monitor.describe()
    assert described["nvidia_driver_version"] == "550.1"
    assert described["gpus"] == [{"name": f"GPU {gpu}", "total_memory": 80} for gpu in (0, 1)]
    sampling = asyncio.create_task(monitor.run())
    sampled = await until(lambda: monitor.metrics.get("gpus"))
    sampling.cancel()
    assert sampled == [{"gpu_usage": 50, "mem_usage": used} for used in (10, 11)]


async def test_a_hanging_driver_blocks_neither_the_loop_nor_the_handshake(two_gpus, monkeypatch):
    unblock = threading.Event()
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: unblock.wait(60))
    monkeypatch.setattr(hardware, "GPU_QUERY_TIMEOUT", 0.01)
    described = await soon(hardware.Monitor().describe())
    unblock.set()
    assert described["gpus"] == []
    assert described["mem_total"] > 0
