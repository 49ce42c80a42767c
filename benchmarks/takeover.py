"""How long a reader waits when its worker is killed, drained or frozen, and how fast a cancel lands.

Workers are real processes in front of a TGI stand-in, with default settings but for their slots. A pause is
the longest time between two events that any reader of the failing worker sees, from the fault until its
reply has moved or ended, so it includes the time that the stand-in takes for a token. Exits non-zero if a
worst case misses its target.
"""

import argparse
import asyncio
import itertools
import random
import signal
import statistics
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from time import perf_counter

from harness.fleet import Fleet, on_tgi
from harness.latency import distant
from harness.redis_servers import HOST, RedisServer
from harness.tgi_server import TgiServer
from harness.waiting import until
from worker import Reply
from worker.queue.layout import DEFAULT_LEASE

FAULTS = {"kill -9": signal.SIGKILL, "drain": signal.SIGTERM, "freeze": signal.SIGSTOP}
ENDLESS = 3000
CANCELS_PER_ROUND = 10
CANCEL_TARGET = 0.1


@dataclass(frozen=True)
class Scene:
    """One worker fails while it streams `replies`, each of which has about `logged` tokens by then."""

    name: str
    targets: dict[str, float]
    replies: int = 200
    logged: int = 100
    token_delay: float = 0.05
    round_trip: float = 0
    is_full: bool = False
    """The other worker has twice the slots, all in use. In a drain it has room only as its replies end."""


LOADED = {"kill -9": 1.5, "drain": 0.5}
SCENES = (
    Scene("idle heir", {"kill -9": 1.0, "drain": 0.25, "freeze": DEFAULT_LEASE + 1}, 8, token_delay=0.01),
    Scene("idle heir", LOADED),
    Scene("Redis 20 ms away", LOADED, round_trip=0.02),
    Scene("full fleet", LOADED, replies=64, is_full=True),
)


class Reader:
    """Follows a reply until another worker has it, or it ends."""

    def __init__(self, reply: Reply, worker_id: str) -> None:
        self.tokens = 0
        self.longest_pause = 0.0
        self.task = asyncio.create_task(self._read(reply, worker_id))

    async def _read(self, reply: Reply, worker_id: str) -> None:
        last = perf_counter()
        async for event in reply:
            now = perf_counter()
            self.tokens, self.longest_pause, last = self.tokens + 1, max(self.longest_pause, now - last), now
            if event.type == "error":
                raise AssertionError(event.error)
            if event.worker != worker_id:
                return


@asynccontextmanager
async def staged(scene: Scene) -> AsyncIterator[tuple[Fleet, TgiServer]]:
    """A fleet with no worker yet. Both its workers and its readers are the scene's round trip from Redis."""
    async with AsyncExitStack() as stack:
        port = stack.enter_context(RedisServer()).port
        if scene.round_trip:
            port = await stack.enter_async_context(distant(port, scene.round_trip))
        tgi = TgiServer(generate=lambda *_: itertools.repeat(" word"), token_delay=scene.token_delay)
        await stack.enter_async_context(tgi)
        yield await stack.enter_async_context(Fleet(f"redis://{HOST}:{port}", **on_tgi(tgi))), tgi


async def fill(fleet: Fleet, count: int, tokens: int) -> list[Reply]:
    replies = await asyncio.gather(*(fleet.submit("Go:", max_new_tokens=tokens) for _ in range(count)))

    async def all_run() -> bool:
        return not (await fleet.status()).waiting

    await until(all_run)
    return replies


async def measure_pause(scene: Scene, fault: str) -> float:
    """The longest pause among the failing worker's readers."""
    async with staged(scene) as (fleet, _):
        victim = await fleet.start(concurrency=scene.replies)
        readers = [Reader(reply, victim.id) for reply in await fill(fleet, scene.replies, ENDLESS)]
        await fleet.start(concurrency=2 * scene.replies)
        if scene.is_full:
            # They end some seconds after the drain has begun to look for room.
            await fill(fleet, 2 * scene.replies, scene.logged + round(6 / scene.token_delay))
        await until(lambda: min(reader.tokens for reader in readers) >= scene.logged)
        await asyncio.sleep(random.uniform(0.2, 0.5))  # land anywhere between two renewals
        for reader in readers:
            reader.longest_pause = 0
        victim.signal(FAULTS[fault])
        await asyncio.gather(*(reader.task for reader in readers))
        return max(reader.longest_pause for reader in readers)


async def measure_cancel(fleet: Fleet, tgi: TgiServer) -> float:
    reply = await fleet.submit("Go:")
    await until(reply.snapshot)
    request, started = tgi.requests[-1], perf_counter()
    await fleet.client.cancel(reply.id)
    while request.open:  # noqa: ASYNC110
        await asyncio.sleep(0.0005)
    return perf_counter() - started


def report(name: str, times: list[float], target: float) -> bool:
    met = max(times) <= target
    median, worst = statistics.median(times), max(times)
    figures = f"{len(times):6}{median * 1e3:11.0f}{worst * 1e3:10.0f}{target * 1e3:11.0f}"
    print(f"{name:42}{figures}", "" if met else " missed", flush=True)
    return met


async def run(rounds: int, max_replies: int) -> bool:
    met = []
    print(f"{'':42}{'runs':>6}{'median ms':>11}{'worst ms':>10}{'target ms':>11}")
    for scene in (replace(scene, replies=min(scene.replies, max_replies)) for scene in SCENES):
        for fault, target in scene.targets.items():
            pauses = [await measure_pause(scene, fault) for _ in range(rounds)]
            met.append(report(f"{fault}, {scene.replies} replies, {scene.name}", pauses, target))
    async with staged(SCENES[0]) as (fleet, tgi):
        await fleet.start()
        cancels = [await measure_cancel(fleet, tgi) for _ in range(rounds * CANCELS_PER_ROUND)]
    met.append(report("cancel", cancels, CANCEL_TARGET))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.takeover", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 101), metavar="N")
    parser.add_argument("--max-replies", type=int, default=200, choices=range(1, 201), metavar="N")
    arguments = parser.parse_args()
    sys.exit(not asyncio.run(run(arguments.rounds, arguments.max_replies)))
