"""What one gateway needs to hold many open streams: Redis connections, memory and CPU time.

All of the requests arrive at once, and a real worker writes filler words to every stream. After a
while the replies are cancelled, and each stream's text is compared with its reply's.
Exits non-zero if a target is missed.
"""

import argparse
import asyncio
import compileall
import sys
from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter

import aiohttp
import psutil

from harness.gateway import HI, events_of, gateway_process
from harness.processes import ROOT, worker
from harness.redis_servers import RedisServer
from harness.waiting import until
from worker import Client
from worker.launch.process import run_async
from worker.settings import Settings

CONNECTIONS_TARGET = 20
MEMORY_TARGET = 300e6
WORD_DELAY = 0.5
HOLD = 10
SAMPLE_INTERVAL = 0.5
TIMEOUT = 80
BODY = {"model": "lorem", "messages": HI, "ignore_eos": True, "max_tokens": 10**6}

Texts = dict[str, list[str]]
"""The pieces of each reply that has begun to arrive."""


@dataclass
class Peaks:
    connections: int = 0
    memory: int = 0


async def read_chat(http: aiohttp.ClientSession, texts: Texts) -> None:
    async with http.post("/v1/chat/completions", json=BODY | {"stream": True}) as response:
        async for _, event in events_of(response):
            if event != "[DONE]":
                texts[response.headers["X-Reply-Id"]].append(event["choices"][0]["delta"].get("content", ""))


async def read_reply(http: aiohttp.ClientSession, texts: Texts) -> None:
    async with http.post("/v1/replies", json=BODY) as response:
        reply = await response.json()
    async with http.get(reply["events_url"]) as response:
        async for _, event in events_of(response):
            if event["type"] == "token":
                texts[reply["id"]].append(event["text"])


ROUTES = {"/v1/chat/completions": read_chat, "/v1/replies": read_reply}


async def watch(process: psutil.Process, redis_port: int, peaks: Peaks) -> None:
    while True:
        sockets = await asyncio.to_thread(process.net_connections, "tcp")
        to_redis = sum(bool(socket.raddr) and socket.raddr.port == redis_port for socket in sockets)
        peaks.connections = max(peaks.connections, to_redis)
        peaks.memory = max(peaks.memory, process.memory_info().rss)
        await asyncio.sleep(SAMPLE_INTERVAL)


async def hold(process: psutil.Process, texts: Texts) -> tuple[float, float]:
    """Tokens a second, and the gateway's CPU seconds for each."""
    tokens, cpu_time = sum(map(len, texts.values())), sum(process.cpu_times()[:2])
    await asyncio.sleep(HOLD)
    tokens, cpu_time = sum(map(len, texts.values())) - tokens, sum(process.cpu_times()[:2]) - cpu_time
    return tokens / HOLD, cpu_time / tokens


async def measure(redis: RedisServer, client: Client, route: str, streams: int) -> bool:
    peaks = Peaks()
    texts: Texts = defaultdict(list)
    async with (
        gateway_process(redis) as gateway,
        aiohttp.ClientSession(
            gateway.url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
        ) as http,
        asyncio.timeout(TIMEOUT),
        asyncio.TaskGroup() as tasks,
    ):
        process, started = psutil.Process(gateway.pid), perf_counter()
        idle_memory = process.memory_info().rss
        watching = tasks.create_task(watch(process, redis.port, peaks))
        readers = [tasks.create_task(ROUTES[route](http, texts)) for _ in range(streams)]
        await until(lambda: len(texts) == streams, deadline=TIMEOUT)
        opening_time = perf_counter() - started
        rate, cpu_time = await hold(process, texts)
        still_open = sum(not reader.done() for reader in readers)
        for reply_id in texts:
            await client.cancel(reply_id)
        await asyncio.wait(readers)
        watching.cancel()
    right = sum(
        [(await client.follow(reply_id).result()).text == "".join(texts[reply_id]) for reply_id in texts]
    )
    print(
        f"| `{route}` | {still_open:,} | {right:,} | {peaks.connections} "
        f"| {idle_memory / 1e6:.0f} / {peaks.memory / 1e6:.0f} MB | {opening_time:.1f} s "
        f"| {rate:,.0f} | {1e6 * cpu_time:.0f} µs |",
        flush=True,
    )
    is_lean = 0 < peaks.connections < CONNECTIONS_TARGET and peaks.memory < MEMORY_TARGET
    return is_lean and still_open == right == streams


async def main(streams: int) -> bool:
    print("| Route | Open | Right text | Redis connections | RSS, idle / peak ", end="")
    print("| Until all had text | Tokens/s | CPU a token |\n" + "|---" * 8 + "|")
    lorem = {"backend": "lorem", "backend_option": [f"delay={WORD_DELAY}"]}
    with RedisServer() as redis:
        async with (
            worker(coordinator=redis.url, concurrency=streams, **lorem),
            Client(redis.url) as client,
        ):
            return all([await measure(redis, client, route, streams) for route in ROUTES])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=2000)
    compileall.compile_dir(ROOT / "worker", quiet=True)  # as an installed package is
    sys.exit(not run_async(main(parser.parse_args().streams), Settings()))
