import pytest

from harness.fleet import Fleet, on_tgi
from harness.tgi_server import TgiServer
from harness.waiting import SECOND


@pytest.fixture
async def tgi():
    # Later versions report the prompt's length, which a worker without a tokenizer loses in a takeover.
    async with TgiServer(version=(2, 2)) as server:
        yield server


@pytest.fixture
async def fleet(redis, tgi):
    async with Fleet(redis.url, lease=SECOND, **on_tgi(tgi)) as fleet:
        yield fleet
