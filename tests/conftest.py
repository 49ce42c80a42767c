import os

import pytest
from hypothesis import settings
from loguru import logger

from tests.support import recordings
from tests.support.redis_servers import RedisServer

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
