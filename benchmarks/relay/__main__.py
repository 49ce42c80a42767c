"""What a worker costs in front of a remote model. Run it on an otherwise idle machine."""

import argparse
import asyncio
import compileall
import gc
import itertools
import statistics
from contextlib import AsyncExitStack
from functools import partial
from time import monotonic

import psutil
import uvloop

from benchmarks.pacing import TOKENS_PER_SECOND
from benchmarks.relay import contenders
from benchmarks.relay.contenders import MODEL
from harness.processes import ROOT
from harness.redis_servers import RedisServer
from worker import Client
from worker.protocol import TokenResponse

STREAMS = 256
MEGABYTE = 10**6
READ_ONE_IN = 4


async def cpu(backend: str, rounds: int) -> None:
    """CPU time per token, in interleaved rounds against the bare loop."""
    async with AsyncExitStack() as stack:
        relays = {
            "bare loop": await stack.enter_async_context(contenders.bare(backend)),
            "Open-Assistant": await stack.enter_async_context(contenders.on_open_assistant(backend, STREAMS)),
            "Redis": (await stack.enter_async_context(contenders.on_redis(backend, STREAMS)))[0],
        }
        for relay in relays.values():
            await relay.run("warm up", STREAMS, 8)
        for prompt, tokens in (("flat out", 500), ("paced", 150)):
            costs: dict[str, list[float]] = {name: [] for name in relays}
            for _ in range(rounds):
                for name, relay in relays.items():
                    before = relay.cpu_seconds()
                    await relay.run(prompt, STREAMS, tokens)
                    costs[name].append((relay.cpu_seconds() - before) / (STREAMS * tokens) * 1e6)
            for name, samples in costs.items():
                ratio = statistics.median(a / b for a, b in zip(samples, costs["bare loop"], strict=True))
                cost = statistics.median(samples)
                print(f"{STREAMS} streams {prompt}, {name}: {cost:.1f} µs a token, {ratio:.2f}x")


async def arrivals(client: Client, tokens: int, *, after: float, follow: bool) -> list[tuple[float, float]]:
    """When each token was written by the server, and when it reached the reader."""
    await asyncio.sleep(after)
    reply = await client.submit([{"role": "user", "content": "paced"}], model=MODEL, max_new_tokens=tokens)
    if not follow:
        return []
    return [(-event.log_prob, monotonic()) async for event in reply if isinstance(event, TokenResponse)]


async def thousand(
    backend: str, rounds: int, *, streams: int = 1000, tokens: int = 500, hold: float = 15
) -> None:
    """Replies arrive as fast as they end. Readers share the machine, so only every fourth reply has one."""
    life = tokens / TOKENS_PER_SECOND
    gap = life / streams
    async with contenders.on_redis(backend, 2 * streams) as (relay, client):
        await relay.run("warm up", 16, 8)
        gc.disable()  # A reader's own pauses are not the worker's.
        readers = asyncio.gather(
            *(
                arrivals(client, tokens, after=n * gap, follow=n % READ_ONE_IN == 0)
                for n in range(int((life + hold) / gap))
            )
        )
        await asyncio.sleep(life)
        began, before = monotonic(), relay.cpu_seconds()
        psutil.cpu_times_percent()
        await asyncio.sleep(hold)
        stolen = getattr(psutil.cpu_times_percent(), "steal", 0)
        cores, memory = (relay.cpu_seconds() - before) / hold, relay.process.memory_info().rss
        times = itertools.chain(*await readers)
        delays = [read - sent for sent, read in times if 0 < sent - began < hold]
        gc.enable()
    cuts = statistics.quantiles(delays, n=100)
    # A job that waits in the queue adds to no token's delay, so a worker that falls behind shows only here.
    served = len(delays) * READ_ONE_IN / hold / TOKENS_PER_SECOND
    print(
        f"{streams} streams of {tokens} tokens at {TOKENS_PER_SECOND} a second: {served:.0f} served at once, "
        f"{cores:.2f} cores, {memory / MEGABYTE:.0f} MB, "
        f"{cuts[49] * 1e3:.0f} ms added at p50, {cuts[98] * 1e3:.0f} ms at p99 "
        f"(the hypervisor took {stolen:.0f}% of the CPU time)"
    )


async def redis(backend: str, rounds: int, *, tokens: int = 200) -> None:
    """What a token costs Redis when every reply has a reader."""
    async with contenders.on_redis(backend, STREAMS) as (relay, client):

        def used() -> tuple[float, int]:
            times = relay.redis.info("cpu")
            seconds = float(times["used_cpu_sys"]) + float(times["used_cpu_user"])
            return seconds, int(relay.redis.info("memory")["used_memory"])

        await relay.run("warm up", 16, 8)
        before = used()
        await asyncio.gather(*(arrivals(client, tokens, after=0, follow=True) for _ in range(STREAMS)))
        seconds, size = ((now - then) / (STREAMS * tokens) for now, then in zip(used(), before, strict=True))
    print(f"Redis, with {STREAMS} streams, all read: {seconds * 1e6:.0f} µs and {size:.0f} bytes a token")


async def burst(backend: str, rounds: int, *, jobs: int = 32) -> None:
    """The slowest first token among jobs that are sent at once."""

    async def first_token(client: Client) -> None:
        reply = await client.submit([{"role": "user", "content": "paced"}], model=MODEL, max_new_tokens=20)
        await anext(aiter(reply))

    worst = []
    async with contenders.on_redis(backend, jobs) as (relay, client):
        for _ in range(rounds):
            began = monotonic()
            await asyncio.gather(*(first_token(client) for _ in range(jobs)))
            worst.append(monotonic() - began)
            await relay.run("wait for the rest", 1, 1)
    print(f"{jobs} jobs at once: the last first token came after {max(worst):.3f} s in the worst round")


async def start(backend: str, rounds: int) -> None:
    """From exec to /ready, with the model's tokenizer in the cache, and with none."""
    compileall.compile_dir(ROOT / "worker", quiet=True)  # as an installed package is
    with RedisServer() as server:
        for tokenizer in (None, "none"):
            times = []
            for _ in range(rounds + 1):
                began = monotonic()
                async with contenders.relay_worker(backend, coordinator=server.url, tokenizer=tokenizer):
                    times.append(monotonic() - began)
            print(
                f"Start-up with {'no' if tokenizer else 'a'} tokenizer: {statistics.median(times[1:]):.2f} s"
            )


async def tenfold(backend: str, rounds: int) -> None:
    """Time and memory at ten times the queue depth, and at ten times the reply length."""
    for jobs, tokens in ((1000, 64), (10_000, 64), (64, 1000), (64, 10_000)):
        async with contenders.on_redis(backend, 64) as (relay, _):
            began, before = monotonic(), relay.cpu_seconds()
            running, peak = asyncio.ensure_future(relay.run("flat out", jobs, tokens)), 0
            while not (await asyncio.wait([running], timeout=0.05))[0]:
                peak = max(peak, relay.process.memory_info().rss)
            await running
            print(
                f"{jobs} jobs of {tokens} tokens on 64 slots: {monotonic() - began:.1f} s, "
                f"{relay.cpu_seconds() - before:.1f} s of worker CPU, {peak / MEGABYTE:.0f} MB"
            )


MEASURES = {
    **{measure.__name__: measure for measure in (cpu, thousand, redis, burst, start, tenfold)},
    "five-hundred": partial(thousand, streams=500),
}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    async with contenders.token_server() as backend:
        for name in arguments.only:
            await MEASURES[name](backend, arguments.rounds)


if __name__ == "__main__":
    uvloop.run(main())
