import asyncio

import pytest

from harness.redis_servers import HOST
from harness.waiting import SECOND, soon
from worker.errors import QueueUnavailable
from worker.queue.connection.node import MAX_CONNECTIONS, Node


@pytest.fixture
async def node(redis):
    node = Node((HOST, redis.port), {})
    yield node
    await node.close()


async def test_waiting_for_a_connection_does_not_count_against_a_commands_timeout(node):
    slow = [node.execute(("BLPOP", "nothing", 1.5 * SECOND), timeout=3600) for _ in range(MAX_CONNECTIONS)]
    *_, answer = await soon(asyncio.gather(*slow, node.execute(("PING",), timeout=SECOND)))
    assert answer == [b"PONG"]


async def test_calls_that_wait_for_a_connection_fail_with_the_first_that_times_out(node, redis):
    redis.freeze()
    first = [node.execute(("PING",), timeout=0.1) for _ in range(MAX_CONNECTIONS)]
    waiting = [node.execute(("PING",), timeout=3600) for _ in range(100)]
    errors = await soon(asyncio.gather(*first, *waiting, return_exceptions=True))
    assert {type(error) for error in errors} == {QueueUnavailable}
    redis.thaw()
    assert await node.execute(("PING",)) == [b"PONG"]
