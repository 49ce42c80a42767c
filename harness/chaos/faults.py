"""Each fault does its harm while replies stream, and returns once all is well again."""

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable

from harness.chaos.traffic import Traffic
from harness.fleet import Fleet
from harness.processes import Process
from harness.redis_servers import RedisSentinel
from harness.tgi_server import Cut, ErrorEvent, TgiServer
from worker.protocol import ErrorResponse

LEASE = 1.0
WORKERS = 3


class Faults:
    def __init__(self, fleet: Fleet, redis: RedisSentinel, tgi: TgiServer, traffic: Traffic) -> None:
        self.workers: list[Process] = []
        """Those that no fault is working on."""
        self._fleet = fleet
        self._redis = redis
        self._tgi = tgi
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

    async def add_worker(self) -> None:
        self.workers.append(await self._fleet.start())

    async def kill(self, dice: random.Random) -> None:
        await self._take_busy_worker(dice).kill()
        await self.add_worker()

    async def freeze(self, dice: random.Random) -> None:
        # Mostly it wakes just after the takeover, when a stale write would do the most harm.
        pause, worker = LEASE + dice.uniform(0.2, 1.0), self._take_busy_worker(dice)
        worker.signal(signal.SIGSTOP)
        await asyncio.sleep(pause)
        worker.signal(signal.SIGCONT)
        self.workers.append(worker)

    async def drain(self, dice: random.Random) -> None:
        worker = self._take_busy_worker(dice)
        worker.signal(signal.SIGTERM)
        if code := await worker.wait():
            raise AssertionError(f"A drained worker exited with {code}:\n{worker.log}")
        await self.add_worker()

    async def poison(self, dice: random.Random) -> None:
        """Every worker that writes a token of this job is killed."""
        reply = await self._traffic.submit("Poison:", max_new_tokens=4000)
        async for event in reply:
            if event.worker and (worker := self._fleet.author_of(event)) in self.workers:
                self.workers.remove(worker)
                await worker.kill()
                await self.add_worker()
        if not (isinstance(event, ErrorResponse) and event.code == "poison_job"):
            raise AssertionError(f"A poison job ended in {event}")
        await self._fleet.client.delete(reply.id)

    async def break_streams(self, dice: random.Random) -> None:
        self._tgi.faults.extend(dice.choice((Cut, ErrorEvent))(after=dice.randrange(12)) for _ in range(10))

    async def stop_backend(self, dice: random.Random) -> None:
        await self._tgi.stop()
        await asyncio.sleep(dice.uniform(0.1, 1.0))
        await self._tgi.start()

    async def cancel(self, dice: random.Random) -> None:
        chats = sorted((chat for chat in self._traffic.open if chat.reply), key=lambda chat: chat.prompt)
        for chat in dice.sample(chats, min(len(chats), 5)):
            chat.cancelled = True
            await self._fleet.client.cancel(chat.reply.id)

    async def drop_connections(self, dice: random.Random) -> None:
        await asyncio.to_thread(self._redis.drop_connections)

    async def flush_scripts(self, dice: random.Random) -> None:
        await asyncio.to_thread(self._redis.call, "SCRIPT FLUSH")

    async def fill_memory(self, dice: random.Random) -> None:
        await asyncio.to_thread(self._redis.call, "CONFIG SET", "maxmemory", 1)
        await asyncio.sleep(dice.uniform(0.3, 1.0))
        await asyncio.to_thread(self._redis.call, "CONFIG SET", "maxmemory", 0)

    async def restart_redis(self, dice: random.Random) -> None:
        master = self._redis.master
        master.kill()
        await asyncio.sleep(dice.uniform(0, 1.5 * LEASE))
        await asyncio.to_thread(master.start)
        await asyncio.to_thread(self._redis.wait_for_replica)

    async def fail_over(self, dice: random.Random) -> None:
        """The old master dies, or goes on taking writes that will be thrown away."""
        dies, old = dice.random() < 0.5, self._redis.master
        self._traffic.begin_failover()
        await asyncio.to_thread(self._redis.fail_over, kill=dies)
        await asyncio.sleep(1.0)
        if dies:
            await asyncio.to_thread(old.start)
        await asyncio.to_thread(self._redis.rejoin)
        self._traffic.failing_over = False

    def _take_busy_worker(self, dice: random.Random) -> Process:
        busy = {chat.events[-1].worker for chat in self._traffic.open if chat.is_streaming}
        worker = dice.choice([worker for worker in self.workers if worker.id in busy] or self.workers)
        self.workers.remove(worker)
        return worker
