import pytest

from tests.gateway.stage import Stage
from tests.support.redis_servers import RedisServer


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def stage(redis):
    redis.call("FLUSHALL")
    async with Stage(redis) as stage:
        yield stage
