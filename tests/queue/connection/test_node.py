import asyncio

import pytest

from harness.redis_servers import HOST
from harness.waiting import SECOND, soon, until
from worker.errors import QueueUnavailable
from worker.queue.connection import node as nodes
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


async def test_a_large_command_gets_time_to_be_sent(node, redis, monkeypatch):
    monkeypatch.setattr(nodes, "MIN_BYTES_PER_SECOND", 1000)
    redis.freeze()
    large = asyncio.create_task(node.execute(("SET", "large", bytes(10**6)), timeout=0.01))
    with pytest.raises(QueueUnavailable):
        await node.execute(("PING",), timeout=0.1)
    redis.thaw()
    assert await soon(large) == [b"OK"]


async def test_a_probe_that_is_held_up_does_not_put_the_servers_clock_ahead(node, redis):
    redis.freeze()
    probing = asyncio.create_task(node.probe(3600))
    await asyncio.sleep(0.1)
    redis.thaw()
    await soon(probing)
    estimate, (seconds, microseconds) = node.clock_ms(), redis.call("TIME")
    assert estimate <= seconds * 1000 + microseconds / 1000 + 1


async def test_a_connection_that_the_server_has_closed_is_replaced(node, redis):
    [first] = await node.execute(("CLIENT", "ID"))
    redis.call("CLIENT", "KILL", "ID", first)
    await until(lambda: not node._idle[0].is_open)
    assert await node.execute(("CLIENT", "ID")) != [first]


async def test_the_reply_to_a_cancelled_call_reaches_no_other(node):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(node.execute(("BLPOP", "nothing", 0.2)), 0.05)
    assert await node.execute(("PING",)) == [b"PONG"]


async def test_a_subscription_ends_when_its_server_stops_answering(node, redis, monkeypatch):
    monkeypatch.setattr(nodes, "SUBSCRIPTION_PING_INTERVAL", 0.05)
    with pytest.raises(QueueUnavailable, match="subscription to Redis ended"):
        await soon(node.listen(("SUBSCRIBE", "news"), redis.freeze, print))
    redis.thaw()


async def test_a_large_argument_arrives_whole_beside_small_ones(node):
    value = b"\r\n$1" * 2**19
    commands = ("HSET", "é", "large", value, 7, 1.5), ("HMGET", "é", "large", 7)
    assert await node.execute(*commands) == [2, [value, b"1.5"]]
