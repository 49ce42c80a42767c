"""How long a reader waits when its worker is killed, drained or frozen, and how fast a cancel lands.

Workers are real processes with default settings, in front of a TGI stand-in. A pause is the time
between the old worker's last token and the new one's first, so it includes the 10 ms that the
stand-in takes for a token. Exits non-zero if a worst case misses its target.
"""

import argparse
import asyncio
import itertools
import random
import signal
import statistics
import sys
from time import perf_counter

from harness.fleet import Fleet, on_tgi
from harness.processes import Process
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer
from harness.waiting import until
from worker import Reply
from worker.coordinators.redis.coordinator import DEFAULT_LEASE

STREAMS = 8
TOKEN_DELAY = 0.01
CANCELS_PER_ROUND = 10
FAULTS = {
    "kill -9": (signal.SIGKILL, 1.0),
    "drain": (signal.SIGTERM, 0.25),
    "freeze": (signal.SIGSTOP, DEFAULT_LEASE + 1),
}
CANCEL_TARGET = 0.1


async def pause_of(reply: Reply, victim: Process) -> float:
    last = perf_counter()
    async for event in reply:
        if event.worker != victim.id:
            return perf_counter() - last
        last = perf_counter()
    raise AssertionError("The reply ended on its first worker.")


async def measure_pause(fleet: Fleet, victim: Process, fault: signal.Signals) -> tuple[float, Process]:
    """The longest pause among the victim's readers, and the worker that took over."""
    replies = [await fleet.submit("Go:", max_new_tokens=3000) for _ in range(STREAMS)]
    pauses = asyncio.gather(*(pause_of(reply, victim) for reply in replies))
    heir = await fleet.start()
    await asyncio.sleep(random.uniform(0.2, 0.5))  # land anywhere between two renewals
    victim.signal(fault)
    longest = max(await pauses)
    await victim.kill()
    for reply in replies:
        await fleet.client.delete(reply.id)
    return longest, heir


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
    print(
        f"{name:10}{len(times):6}{median * 1e3:11.0f}{worst * 1e3:10.0f}{target * 1e3:11.0f}",
        "" if met else " missed",
    )
    return met


async def run(rounds: int) -> bool:
    met = []
    with RedisServer() as redis:
        endless = TgiServer(generate=lambda *_: itertools.repeat(" word"), token_delay=TOKEN_DELAY)
        async with endless as tgi, Fleet(redis.url, **on_tgi(tgi)) as fleet:
            worker = await fleet.start()
            print(f"{'':10}{'runs':>6}{'median ms':>11}{'worst ms':>10}{'target ms':>11}")
            for name, (fault, target) in FAULTS.items():
                pauses = []
                for _ in range(rounds):
                    pause, worker = await measure_pause(fleet, worker, fault)
                    pauses.append(pause)
                met.append(report(name, pauses, target))
            cancels = [await measure_cancel(fleet, tgi) for _ in range(rounds * CANCELS_PER_ROUND)]
            met.append(report("cancel", cancels, CANCEL_TARGET))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.takeover", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="N")
    sys.exit(not asyncio.run(run(parser.parse_args().rounds)))
