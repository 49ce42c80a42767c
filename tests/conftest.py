import os
import shutil

import pytest
from hypothesis import settings
from loguru import logger

from harness.redis_servers import FakeRedisServer, RedisCluster, RedisSentinel, RedisServer
from tests.support import recordings
from tests.support.queues import QueueRig

# Without a GPU, the kernels run in Triton's interpreter. Triton reads this as it is imported.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every peer, so there a skip is a failure, unless it is for a GPU or a recording."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        reason = report.longrepr[2]
        if recordings.ABSENT not in reason:
            report.outcome = "failed"
            report.longrepr = f"CI allows no skip here. {reason}"
    return report


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def logs():
    """The lines that this process logs during the test."""
    lines = []
    sink = logger.add(lines.append, level="DEBUG", format="{level} {message}", diagnose=False)
    yield lines
    logger.remove(sink)


DEPLOYMENTS = {
    "standalone": RedisServer,
    "fakeredis": FakeRedisServer,
    "password": lambda: RedisServer(password="open-sesame"),
    "tls": lambda: RedisServer(tls=True),
    "sentinel": RedisSentinel,
    "cluster": RedisCluster,
}


@pytest.fixture(scope="module", params=DEPLOYMENTS)
def deployment(request):
    with DEPLOYMENTS[request.param]() as redis:
        yield redis


@pytest.fixture
async def anywhere(deployment):
    """A queue on each kind of deployment in turn."""
    async with QueueRig(deployment) as harness:
        yield harness


@pytest.fixture
async def here():
    """A queue on a server with AOF, which the test may harm."""
    with RedisServer(aof=True) as redis:
        async with QueueRig(redis) as harness:
            yield harness
