import pytest

from tests.support.redis_servers import RedisServer


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server
