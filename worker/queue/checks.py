"""Checks at start that a Redis can hold a queue, so that a missing command never looks like an outage."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from worker._util.background import Background
from worker.errors import ConfigError, QueueUnavailable
from worker.queue import layout
from worker.queue.connection.node import Command, Node
from worker.queue.connection.servers import Servers, persistently
from worker.queue.layout import Queue

CONNECT_TIMEOUT = 5.0

# Each command with arguments that get past its arity. KEY is a key of no use, and CHANNEL a channel.
IN_SCRIPTS = """
    TIME, DEL KEY, EXISTS KEY, PERSIST KEY, PTTL KEY, PEXPIRE KEY 1, PEXPIREAT KEY 1,
    HSET KEY 0 0, HSETNX KEY 0 0, HGET KEY 0, HMGET KEY 0, HDEL KEY 0, HEXISTS KEY 0, HINCRBY KEY 0 0,
    HLEN KEY, HKEYS KEY, HSTRLEN KEY 0,
    ZADD KEY 0 0, ZREM KEY 0, ZCARD KEY, ZSCORE KEY 0, ZRANK KEY 0, ZCOUNT KEY 0 0,
    ZLEXCOUNT KEY - +, ZRANGE KEY 0 0, ZRANGEBYLEX KEY - +, ZRANGEBYSCORE KEY 0 0, ZREMRANGEBYSCORE KEY 0 0,
    XADD KEY * 0 0, XDEL KEY 0, XLEN KEY, XREVRANGE KEY + -,
    SPUBLISH CHANNEL 0, PUBSUB SHARDNUMSUB CHANNEL, PUBLISH QUEUES 0
"""
DIRECT = "EVALSHA 0 0, XRANGE KEY - +"
ONLY_FOR_CLIENTS_IN_SCRIPTS = """
    XGROUP CREATE KEY 0 0, XREADGROUP GROUP 0 0 STREAMS KEY >, XAUTOCLAIM KEY 0 0 0 0, XCLAIM KEY 0 0 0 0
"""
ONLY_FOR_CLIENTS = "XREAD STREAMS KEY 0, XACK KEY 0 0, SCAN 0 COUNT 1"
_TRY = "local reply = redis.pcall(unpack(ARGV)) redis.pcall('DEL', KEYS[1]) return reply"


@dataclass(frozen=True)
class RedisReport:
    """What a server that can hold a queue says of itself, and what its operator should know."""

    info: dict[str, str]
    warnings: list[str]


async def check_redis(servers: Servers, queue: Queue, timeout: float = CONNECT_TIMEOUT) -> RedisReport:
    """Raises `ConfigError` if the queue's master cannot be reached, or refuses what a worker needs."""
    try:
        return await persistently(lambda: _check(servers, queue), timeout)
    except QueueUnavailable as error:
        raise ConfigError(f"Cannot reach Redis at {servers.address}. {error}") from error


async def _check(servers: Servers, queue: Queue) -> RedisReport:
    await servers.execute(queue, ("EVAL", "return 0", 1, queue.prefix + "check"))
    node = await servers.master(queue)
    direct = DIRECT + ", WAIT 0 1" if node.has_replica else DIRECT
    if refused := await _refused(node, queue, IN_SCRIPTS, direct):
        raise ConfigError(
            f"Redis refuses {refused} Allow what docs/redis.md lists under Managed Redis, or use a "
            "server that has it."
        )
    await _subscribe(servers, queue)

    warnings = []
    if refused := await _refused(node, queue, ONLY_FOR_CLIENTS_IN_SCRIPTS, ONLY_FOR_CLIENTS):
        warnings.append(f"Redis refuses {refused} Workers do without that, but clients and gateways cannot.")
    if not node.info and servers.address.takes_script_flags:  # fakeredis has nothing to tell
        warnings.append(
            "Redis answers no INFO, so writes wait for no replica, tenants have no share of its memory, "
            "and a restart or an eviction policy goes unnoticed. Allow INFO."
        )
    policy = node.info.get("maxmemory_policy", "noeviction")
    if policy != "noeviction" and node.info.get("maxmemory") != "0":
        at_risk = "jobs and replies" if policy.startswith("allkeys") else "finished replies"
        warnings.append(
            f"Redis has maxmemory-policy {policy}, so it may drop {at_risk} when full. Set it to noeviction."
        )
    return RedisReport(node.info, warnings)


async def _refused(node: Node, queue: Queue, in_scripts: str, direct: str) -> str:
    """A sentence's end that names the commands which the server refuses, or nothing if it takes all."""
    key = queue.prefix + "check"
    names = {"KEY": key, "CHANNEL": queue.prefix + layout.NEWS_CHANNEL, "QUEUES": layout.QUEUES_CHANNEL}

    def parse(listing: str) -> list[Sequence[str]]:
        return [[names.get(word, word) for word in command.split()] for command in listing.split(",")]

    commands = parse(in_scripts) + parse(direct)
    sent: list[Command] = [("EVAL", _TRY, 1, key, *command) for command in parse(in_scripts)]
    answers = await node.refusals(sent + parse(direct))
    refused = {
        " ".join(command[:2]) if command[0].endswith("PUBLISH") else command[0]: answer
        for command, answer in zip(commands, answers, strict=True)
        if answer
    }
    return f"{', '.join(refused)} ({next(iter(refused.values()))})." if refused else ""


async def _subscribe(servers: Servers, queue: Queue) -> None:
    """Subscribe once, as a worker does. Raises `ConfigError` if that is refused."""
    answered = asyncio.Event()
    background = Background(on_failure=answered.set)
    background.start(
        servers.listen(queue, [queue.prefix + layout.WORK_CHANNEL], answered.set, lambda _: None)
    )
    try:
        await answered.wait()
    finally:
        await background.stop()
    background.raise_failure()
