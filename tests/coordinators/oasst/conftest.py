from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from harness.oasst_server import OasstServer
from harness.waiting import DEADLINE, SECOND
from worker.coordinators.oasst import MODEL_CONFIGS, OasstCoordinator
from worker.coordinators.oasst.connection import Timing

QUICK = Timing(
    first_retry=0.01,
    longest_retry=0.05,
    ping_crossing=0.02 * SECOND,
    ping_timeout=2 * DEADLINE,
    exit_timeout=DEADLINE,
)


@pytest.fixture
async def server():
    async with OasstServer() as server:
        yield server


@pytest.fixture
async def join(server):
    """Opens a coordinator on the stand-in, which is closed after the test."""

    async def join(url=None, *, timing=None, **options):
        options = {"key": server.key, "model_config": MODEL_CONFIGS["distilgpt2"], "concurrency": 4} | options
        coordinator = OasstCoordinator(url or server.url, timing=replace(QUICK, **timing or {}), **options)
        return await stack.enter_async_context(coordinator)

    async with AsyncExitStack() as stack:
        yield join
