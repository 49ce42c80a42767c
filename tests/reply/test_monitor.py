import asyncio

import pytest

from harness.waiting import DEADLINE, soon
from tests.support.replies import MemoryJob, Script, request, start
from worker.errors import BackendOverloaded, StreamBroken
from worker.reply import generation, monitor


@pytest.mark.parametrize("fault", [BackendOverloaded("busy"), StreamBroken("cut")])
async def test_a_retry_does_not_wait_for_a_health_check_that_hangs(monkeypatch, fault):
    monkeypatch.setattr(generation, "BUSY_PROBE_TIMEOUT", 0.01)
    monkeypatch.setattr(monitor, "PROBE_TIMEOUT", 10 * DEADLINE)
    job, backend = MemoryJob(request()), Script(["a"], faults=[(0, fault)])
    _, task = await start(job, backend)
    backend.ready = asyncio.Event().wait
    await soon(task)
    assert job.final.text == "a"
