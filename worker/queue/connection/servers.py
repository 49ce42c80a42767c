"""Finds the master that holds a queue, and keeps up with failovers."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.exceptions import MovedError

from worker._util.backoff import jittered_delays
from worker.errors import ConfigError, QueueFull, QueueUnavailable
from worker.queue import scripts
from worker.queue.connection.address import HostPort, RedisAddress
from worker.queue.connection.node import COMMAND_TIMEOUT, Command, Node, ScriptMissing, transfer_time
from worker.queue.layout import Queue

T = TypeVar("T")

REFRESH_INTERVAL = 0.5
DISCOVERY_TIMEOUT = 2.0
REPLICA_TIMEOUT_MS = 500
_ALL_SLOTS = range(REDIS_CLUSTER_HASH_SLOTS)
# From Redis 7.2 on, WAIT covers only what precedes the connection's own last write, and a script that is
# sent again may write nothing. This one writes to a hash, and leaves it as it was.
_TOUCH = "#!lua flags=allow-oom\nredis.call('HSET', KEYS[1], '', '') redis.call('HDEL', KEYS[1], '')"


class Closed(QueueUnavailable):
    """The connections were closed on purpose, so trying again cannot help."""

    default_message = "The client was closed."


class ShardDown(QueueUnavailable):
    """One master of a cluster does not answer. Queues on the others may still be served."""

    default_message = "The shard of the Redis cluster that holds this queue does not answer."


def retry_delays() -> Iterator[float]:
    return jittered_delays(0.02, 0.25)


async def persistently(attempt: Callable[[], Awaitable[T]], timeout: float) -> T:
    """Repeat something that is safe to repeat while Redis is away, for up to `timeout` seconds."""
    failure = QueueUnavailable("Redis did not answer in time.")
    delays = retry_delays()
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while True:
                try:
                    return await attempt()
                except Closed:
                    raise
                except QueueUnavailable as error:
                    failure = error
                await asyncio.sleep(next(delays))
    raise failure


class ScriptCall(NamedTuple):
    """What one run of a script is given."""

    keys: Sequence[str]
    arguments: Command


class Servers:
    """The servers of one Redis deployment. Call `close` when done.

    While Redis is away, a call keeps trying for `timeout` seconds, or tries once if that is `None`. Then it
    raises `QueueUnavailable`.
    """

    def __init__(self, address: RedisAddress, timeout: float | None = None) -> None:
        self.address = address
        self.timeout = timeout
        self._clustered = address.mode == "cluster"
        self._seeds = list(address.seeds)
        self._nodes: dict[HostPort, Node] = {}
        self._sentinels: dict[HostPort, Node] = {}
        self._masters: list[tuple[range, Node]] = []
        self._used: set[Node] = set()
        self._down: set[Node] = set()
        """The masters of a cluster that failed their last probe. Calls that need one of them still try it."""
        self._while_up: dict[asyncio.Timeout, Queue] = {}
        self._stale = True
        self._closed = False
        self._refreshing = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None

    async def master(self, queue: Queue | None) -> Node:
        """The queue's master, or any master."""
        if self._stale:
            async with self._refreshing:
                if self._stale and not self._closed:
                    await self._refresh()
        if self._closed:
            raise Closed
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._watch())
        node = self._holder_of(queue)
        if node is None:
            self._stale = True
            self._end_hopeless_calls()
            raise QueueUnavailable("No server of the Redis cluster holds this queue.")
        if node not in self._used:
            await self._begin_using(node)
        return node

    @property
    def has_shard_down(self) -> bool:
        return bool(self._down)

    def is_up(self, queue: Queue) -> bool:
        """Whether the queue's master has answered since the last fault."""
        return not self._stale and self._holder_of(queue) in self._used

    def is_down(self, queue: Queue) -> bool:
        """Whether the queue is on a shard of a cluster that is known not to answer."""
        if not (self._clustered and self._masters):
            return False
        node = self._holder_of(queue)
        return node is None or node in self._down

    @asynccontextmanager
    async def while_up(self, queue: Queue) -> AsyncIterator[None]:
        """End the block with `ShardDown` as soon as the queue's shard is found to be down.

        It is for callers that have other shards to turn to, and so should not wait out the timeout.
        """
        if self.is_down(queue):
            raise ShardDown
        try:
            async with asyncio.timeout(None) as guard:
                self._while_up[guard] = queue
                try:
                    yield
                finally:
                    self._while_up.pop(guard, None)
        except TimeoutError:
            raise ShardDown from None

    async def reach(self, queue: Queue) -> Node:
        """As `master`, but keeps trying as other calls do."""
        if self.timeout is None:
            return await self.master(queue)
        return await persistently(lambda: self.master(queue), self.timeout)

    async def execute(self, queue: Queue, *commands: Command) -> list[Any]:
        return await self._call(queue, lambda node: node.execute(*commands))

    async def run(
        self,
        name: str,
        queue: Queue,
        keys: Sequence[str],
        arguments: Command,
        *,
        durable: bool = False,
        timeout: float = COMMAND_TIMEOUT,
    ) -> Any:
        """Run lua/NAME.lua. If `durable`, it has only worked once a replica has it too, if there is one."""
        call = ScriptCall(keys, arguments)
        [result] = await self.run_each(name, queue, [call], durable=durable, timeout=timeout)
        return result

    async def run_each(
        self,
        name: str,
        queue: Queue,
        calls: Sequence[ScriptCall],
        *,
        durable: bool = False,
        timeout: float = COMMAND_TIMEOUT,
    ) -> list[Any]:
        """As `run`, for several calls of a script in one round trip."""
        flags = self.address.takes_script_flags
        # Work that was accepted must be able to finish, or a full Redis could never empty.
        script = scripts.load(name, even_when_full=flags and name != "submit")

        def commands(*head: str) -> list[Command]:
            return [(*head, len(keys), *keys, *arguments) for keys, arguments in calls]

        async def evaluate(node: Node) -> list[Any]:
            confirm: list[Command] = []
            if durable and node.has_replica:
                if not node.takes_wait:  # A refusal must come before the write, not after it.
                    await node.execute(("WAIT", 0, 1))
                    node.takes_wait = True
                confirm = [("EVAL", _TOUCH, 1, calls[0].keys[0]), ("WAIT", 1, REPLICA_TIMEOUT_MS)]
            try:
                replies = await node.execute(*commands("EVALSHA", script.sha), *confirm, timeout=timeout)
            except ScriptMissing:
                replies = await node.execute(*commands("EVAL", script.source), *confirm, timeout=timeout)
            if confirm and replies[-1] == 0:
                raise QueueUnavailable("No Redis replica confirmed the write.")
            return replies[: len(calls)]

        return await self._call(queue, evaluate, sending=sum(transfer_time(it.arguments) for it in calls))

    async def listen(
        self,
        queue: Queue | None,
        channels: Sequence[str],
        on_subscribed: Callable[[], None],
        on_message: Callable[[bytes], None],
    ) -> NoReturn:
        """Stay subscribed. Messages may have been missed whenever `on_subscribed` is called."""
        subscribe = ("SSUBSCRIBE" if queue else "SUBSCRIBE", *channels)
        delays = retry_delays()

        def subscribed() -> None:
            nonlocal delays
            delays = retry_delays()
            on_subscribed()

        while True:
            try:
                node = await self.master(queue)
                await self._guarded(node, node.listen(subscribe, subscribed, on_message))
            except QueueUnavailable:
                pass
            except QueueFull:
                # Redis 8 takes no subscriber while it is full, so a queue's listener has to poll.
                if queue is not None:
                    on_subscribed()
            await asyncio.sleep(next(delays))

    async def scan(self, pattern: str) -> set[str]:
        """The matching keys on the masters that are up. This walks the whole keyspace, so use it rarely."""
        return await self._call(None, lambda _: self._scan(pattern))

    async def _scan(self, pattern: str) -> set[str]:
        found: set[str] = set()
        for node in {node for _, node in self._masters} - self._down:
            if node not in self._used:
                await self._begin_using(node)
            cursor = None
            while cursor != b"0":
                [(cursor, keys)] = await node.execute(("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 5000))
                found.update(key.decode() for key in keys)
        return found

    async def close(self) -> None:
        self._closed = True
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
            self._watcher = None
        for node in [*self._nodes.values(), *self._sentinels.values()]:
            await node.close()
        self._nodes, self._sentinels, self._masters, self._stale = {}, {}, [], True

    def _holder_of(self, queue: Queue | None) -> Node | None:
        for slots, node in self._masters:
            if node not in self._down if queue is None else queue.slot in slots:
                return node
        return None

    async def _begin_using(self, node: Node) -> None:
        await self._guarded(node, self._check(node))
        self._used.add(node)

    async def _check(self, node: Node) -> None:
        """Probe a master, and note whether it is down."""
        try:
            await self._probe(node)
        except QueueUnavailable:
            if self._clustered and self._nodes.get(node.endpoint) is node:
                self._down.add(node)
                self._used.discard(node)
                self._end_hopeless_calls()
            raise
        self._down.discard(node)

    def _end_hopeless_calls(self) -> None:
        for guard, queue in list(self._while_up.items()):
            if self.is_down(queue):
                del self._while_up[guard]
                guard.reschedule(0)

    async def _call(
        self, queue: Queue | None, call: Callable[[Node], Awaitable[T]], *, sending: float = 0
    ) -> T:
        """`sending` is the time that a large call needs on top of the timeout."""

        async def attempt() -> T:
            node = await self.master(queue)
            return await self._guarded(node, call(node))

        return await (attempt() if self.timeout is None else persistently(attempt, self.timeout + sending))

    async def _guarded(self, node: Node, call: Awaitable[T]) -> T:
        """Await a call. If Redis fails it, the next one first finds the masters again.

        For a shard that is down that is left to `_watch`, or each retry would delay the other shards' calls.
        """
        was_down = node in self._down
        try:
            return await call
        except QueueUnavailable as error:
            self._stale = self._stale or not was_down
            # Where INFO is denied, this is the first sign of a cluster.
            self._clustered = self._clustered or isinstance(error.__cause__, MovedError)
            raise

    async def _watch(self) -> None:
        # A replaced master goes on accepting writes for many seconds, so no error would tell us.
        while True:
            await asyncio.sleep(REFRESH_INTERVAL)
            with suppress(QueueUnavailable, ConfigError):
                async with self._refreshing:
                    await self._refresh()
                for node in [*self._used, *self._down]:
                    await self._watch_node(node)

    async def _watch_node(self, node: Node) -> None:
        """One probe can time out because this process stalled, so only a second marks a master as down."""
        if node not in self._down:
            with suppress(QueueUnavailable):
                await self._probe(node)
                return
        with suppress(QueueUnavailable):
            await self._check(node)

    async def _refresh(self) -> None:
        try:
            self._masters = [(slots, self._node(endpoint)) for slots, endpoint in await self._discover()]
        except QueueUnavailable:
            if not self._masters:  # otherwise they may well be up while every Sentinel is down
                raise
        current = {node for _, node in self._masters}
        # After a fault a server may have restarted: `master` probes it before its next use.
        self._used = set() if self._stale else self._used & current
        self._down &= current
        self._stale = False
        for node in [node for node in self._nodes.values() if node not in current]:
            await self._nodes.pop(node.endpoint).close()

    async def _discover(self) -> list[tuple[range, HostPort]]:
        failure = QueueUnavailable("Redis is unavailable.")
        for seed in list(self._seeds):
            try:
                return await self._ask(seed)
            except QueueUnavailable as error:
                failure = error
                self._seeds.sort(key=seed.__eq__)  # ask it last next time
        raise failure

    async def _ask(self, seed: HostPort) -> list[tuple[range, HostPort]]:
        if self.address.mode == "sentinel":
            return [(_ALL_SLOTS, await self._ask_sentinel(seed))]
        node = self._node(seed)
        if not self._masters and not self._clustered:
            await self._probe(node)
            self._clustered = node.info.get("cluster_enabled") == "1"
        if not self._clustered:
            return [(_ALL_SLOTS, seed)]
        [shards] = await node.execute(("CLUSTER", "SLOTS"), timeout=DISCOVERY_TIMEOUT)
        masters = []
        for first, last, *members in shards:
            endpoints = [(host.decode() if host else seed[0], port) for host, port, *_ in members]
            masters.append((range(first, last + 1), endpoints[0]))
            self._seeds += [endpoint for endpoint in endpoints if endpoint not in self._seeds]
        # Prefer a master as the guide, since only connections to masters are kept.
        self._seeds.sort(key=lambda endpoint: all(endpoint != master for _, master in masters))
        return masters

    async def _ask_sentinel(self, seed: HostPort) -> HostPort:
        if seed not in self._sentinels:
            self._sentinels[seed] = Node(seed, self.address.sentinel_options)
        name = self.address.master_name
        command = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)
        [master] = await self._sentinels[seed].execute(command, timeout=DISCOVERY_TIMEOUT)
        if master is None:
            raise QueueUnavailable(f"Sentinel knows no master named {name!r}.")
        return master[0].decode(), int(master[1])

    def _node(self, endpoint: HostPort) -> Node:
        if endpoint not in self._nodes:
            self._nodes[endpoint] = Node(endpoint, self.address.options_for(endpoint))
        return self._nodes[endpoint]

    @staticmethod
    async def _probe(node: Node) -> None:
        await node.probe(DISCOVERY_TIMEOUT)
        version = node.info.get("redis_version", "7")
        if int(version.split(".")[0]) < 7:
            raise ConfigError(f"Redis {version} is too old. Use Redis or Valkey 7.0 or later.")
        if "sentinel" in (node.info.get("redis_mode"), node.info.get("server_mode")):
            raise ConfigError("That server is a Sentinel. Use redis+sentinel://HOST:PORT/MASTER.")
