import pytest

from harness.redis_servers import RedisServer
from tests.gateway.rig import Rig


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def rig(redis):
    redis.call("FLUSHALL")
    async with Rig(redis) as rig:
        yield rig
