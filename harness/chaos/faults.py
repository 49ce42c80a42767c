"""Each fault does its harm while replies stream, and returns once all is well again."""

import asyncio
import itertools
import math
import random
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from time import monotonic

from harness.chaos.readers import PLAIN, THINKING
from harness.chaos.traffic import Traffic
from harness.fleet import Fleet
from harness.model_server import ModelServer
from harness.processes import Process
from harness.redis_servers import RedisSentinel, ReplicatedCluster
from harness.tgi_server import Cut, ErrorEvent
from worker.errors import QueueFull
from worker.protocol import ErrorResponse
from worker.queue.connection.servers import REFRESH_INTERVAL

LEASE = 1.0
WORKERS = {PLAIN: 3, THINKING: 2}
MAX_PROCESS_BYTES = 2**30


def cap_memory(process: Process) -> None:
    """Make a worker or a gateway fail at its limit, as in a container, before it can fill this machine."""
    if sys.platform == "linux":
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (MAX_PROCESS_BYTES, MAX_PROCESS_BYTES))


class Faults:
    """The faults of a chaos run. Those of workers hit the two models' fleets in turn."""

    def __init__(
        self,
        fleets: Mapping[str, Fleet],
        redis: RedisSentinel | ReplicatedCluster,
        servers: Mapping[str, ModelServer],
        traffic: Traffic,
    ) -> None:
        self._workers: dict[str, list[Process]] = {model: [] for model in fleets}
        """Those that no fault is working on, by model."""
        self._released: list[Process] = []
        self._turns = itertools.cycle([THINKING, PLAIN])
        self._fleets = fleets
        self._client = fleets[PLAIN].client
        self._redis = redis
        self._servers = servers
        self._traffic = traffic

    @property
    def by_part(self) -> dict[str, dict[str, Callable[[random.Random], Awaitable[None]]]]:
        """Faults of different parts overlap. Those of one part take turns."""
        return {
            "worker": {
                "kill -9": self.kill,
                "freeze": self.freeze,
                "drain": self.drain,
                "poison job": self.poison,
            },
            "backend": {"broken streams": self.break_streams, "backend outage": self.stop_backend},
            "client": {"cancels": self.cancel},
            "redis": {
                "dropped connections": self.drop_connections,
                "script flush": self.flush_scripts,
                "out of memory": self.fill_memory,
                "restart with AOF": self.restart_redis,
                "failover": self.fail_over,
            },
        }

    @property
    def unplanned_deaths(self) -> int:
        workers = itertools.chain(self._released, *self._workers.values())
        return sum(worker.returncode is not None for worker in workers)

    async def add_worker(self, model: str) -> None:
        worker = await self._fleets[model].start()
        cap_memory(worker)
        self._workers[model].append(worker)

    async def add_released_worker(self, package: Path) -> None:
        """No fault touches it, so it is there for any job that the others leave."""
        worker = await self._fleets[THINKING].start(env={"PYTHONPATH": str(package)}, partitions=None)
        cap_memory(worker)
        self._released.append(worker)

    async def kill(self, dice: random.Random) -> None:
        model, worker = self._take_busy_worker(dice)
        await worker.kill()
        await self.add_worker(model)

    async def freeze(self, dice: random.Random) -> None:
        model, worker = self._take_busy_worker(dice)
        worker.signal(signal.SIGSTOP)
        # Mostly it wakes just after the takeover, when a stale write would do the most harm.
        await asyncio.sleep(LEASE + dice.uniform(0.2, 1.0))
        worker.signal(signal.SIGCONT)
        self._workers[model].append(worker)

    async def drain(self, dice: random.Random) -> None:
        model, worker = self._take_busy_worker(dice)
        worker.signal(signal.SIGTERM)
        if code := await worker.wait():
            raise AssertionError(f"A drained worker exited with {code}:\n{worker.log}")
        await self.add_worker(model)

    async def poison(self, dice: random.Random) -> None:
        """Every worker that writes a token of this job is killed."""
        fleet, reply = self._fleets[PLAIN], None
        while reply is None:
            try:
                reply = await fleet.submit("Poison:", max_new_tokens=4000)
            except QueueFull:
                await asyncio.sleep(0.2)
        async for event in reply:
            if event.worker and (worker := fleet.author_of(event)) in self._workers[PLAIN]:
                self._workers[PLAIN].remove(worker)
                await worker.kill()
                await self.add_worker(PLAIN)
        if not (isinstance(event, ErrorResponse) and event.code == "poison_job"):
            raise AssertionError(f"A poison job ended in {event}")
        await self._client.delete(reply.id)

    async def break_streams(self, dice: random.Random) -> None:
        for server in self._servers.values():
            server.faults.extend(dice.choice((Cut, ErrorEvent))(after=dice.randrange(12)) for _ in range(10))

    async def stop_backend(self, dice: random.Random) -> None:
        await asyncio.gather(*(server.stop() for server in self._servers.values()))
        await asyncio.sleep(dice.uniform(0.1, 1.0))
        await asyncio.gather(*(server.start() for server in self._servers.values()))

    async def cancel(self, dice: random.Random) -> None:
        chats = sorted((chat for chat in self._traffic.open if chat.reply), key=lambda chat: chat.prompt)
        for chat in dice.sample(chats, min(len(chats), 5)):
            chat.cancelled = True
            await self._client.cancel(chat.reply.id)

    async def drop_connections(self, dice: random.Random) -> None:
        await asyncio.to_thread(self._redis.drop_connections)

    async def flush_scripts(self, dice: random.Random) -> None:
        await asyncio.to_thread(self._redis.call, "SCRIPT FLUSH")

    async def fill_memory(self, dice: random.Random) -> None:
        self._traffic.full_until = math.inf
        await asyncio.to_thread(self._redis.call, "CONFIG SET", "maxmemory", 1)
        await asyncio.sleep(dice.uniform(0.3, 1.0))
        await asyncio.to_thread(self._redis.call, "CONFIG SET", "maxmemory", 0)
        # Until its next probe, a client works out a tenant's share from the limit that it last saw.
        self._traffic.full_until = monotonic() + 2 * REFRESH_INTERVAL

    async def restart_redis(self, dice: random.Random) -> None:
        master = self._redis.choose_master(dice)
        master.kill()
        await asyncio.sleep(dice.uniform(0, 1.5 * LEASE))
        await asyncio.to_thread(master.start)
        await asyncio.to_thread(self._redis.wait_for_replica)

    async def fail_over(self, dice: random.Random) -> None:
        """The old master dies, or goes on taking writes that will be thrown away."""
        dies, old = dice.random() < 0.5, self._redis.choose_master(dice)
        self._traffic.begin_failover()
        await asyncio.to_thread(self._redis.fail_over, kill=dies)
        await asyncio.sleep(1.0)
        if dies:
            await asyncio.to_thread(old.start)
        await asyncio.to_thread(self._redis.rejoin)
        self._traffic.failing_over = False

    def _take_busy_worker(self, dice: random.Random) -> tuple[str, Process]:
        """A worker that is writing a reply if there is one, and its model."""
        model = next(self._turns)
        workers, busy = self._workers[model], {chat.worker for chat in self._traffic.open}
        worker = dice.choice([worker for worker in workers if worker.id in busy] or workers)
        workers.remove(worker)
        return model, worker
