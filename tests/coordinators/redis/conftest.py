import pytest

from tests.coordinators.redis.harness import Harness
from tests.support.redis_servers import FakeRedisServer, RedisCluster, RedisSentinel, RedisServer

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
    async with Harness(deployment) as harness:
        yield harness


@pytest.fixture
async def here():
    """A queue on a server with AOF, which the test may harm."""
    with RedisServer(aof=True) as redis:
        async with Harness(redis) as harness:
            yield harness
