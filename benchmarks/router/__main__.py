"""Our fleet beside smg on the same four model servers: affinity, CPU time, first token, and kills.

smg is installed into .peers/ by the first run. Run this on an otherwise idle machine.
"""

import argparse
import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median, quantiles
from time import monotonic

import aiohttp
import uvloop

from benchmarks.router import contenders
from benchmarks.router.chat_server import MODEL
from benchmarks.router.contenders import Contender
from harness.gateway import events_of
from harness.waiting import soon, until

SERVERS = 4
STREAMS, SLOTS = 128, 64
LARGER_BATCHES = "batch_interval=0.05"
CHATS, TURNS, TURN_TOKENS = 32, 6, 8
IDLE_REQUESTS, IDLE_PAUSE = 150, 0.03
KILLED_STREAMS, KILLED_TOKENS = 32, 80
WHOLE_TEXT = "".join(f" w{number}" for number in range(KILLED_TOKENS))


def user_message(kind: str, characters: int = 200) -> dict[str, str]:
    """A message that is like no other. `kind` tells the server which tokens to write."""
    return {"role": "user", "content": f"{kind} {random.randbytes(characters // 3).hex(' ')}"}


@dataclass
class Stream:
    """One streamed chat, as OpenAI's clients ask for it."""

    http: aiohttp.ClientSession
    contender: Contender
    reply_id: str | None = None
    pieces: list[str] = field(default_factory=list)

    async def read(self, messages: list[dict[str, str]], tokens: int) -> AsyncIterator[str]:
        body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": True}
        async with self.http.post(f"{self.contender.url}/v1/chat/completions", json=body) as response:
            self.reply_id = response.headers.get("X-Reply-Id")
            async for _, event in events_of(response):
                for choice in () if event == "[DONE]" else event.get("choices", ()):
                    if text := choice["delta"].get("content"):
                        self.pieces.append(text)
                        yield text

    async def read_again(self) -> str:
        """The reply's text from our own route, for a client whose connection broke."""
        async with self.http.get(f"{self.contender.url}/v1/replies/{self.reply_id}/events") as response:
            return "".join([it["text"] async for _, it in events_of(response) if it["type"] == "token"])


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


async def affinity(http: aiohttp.ClientSession, routers: list[Contender]) -> None:
    """Where the turns of concurrent chats go."""

    async def chat(router: Contender) -> list[str]:
        messages, servers = [], []
        for _ in range(TURNS):
            await asyncio.sleep(random.uniform(0, 0.2))
            messages.append(user_message("name", 200 if messages else 2000))
            names = [name async for name in Stream(http, router).read(messages, TURN_TOKENS)]
            messages.append({"role": "assistant", "content": "".join(names)})
            servers.append(names[0])
        return servers

    stayed, spreads = [], []
    for router in routers:
        chats = await asyncio.gather(*(chat(router) for _ in range(CHATS)))
        count = sum(last == server for servers in chats for last, server in pairwise(servers))
        stayed.append(f"{count} of {CHATS * (TURNS - 1)}")
        loads = Counter(server for servers in chats for server in servers)
        spreads.append(f"{max(loads.values()) * SERVERS / loads.total():.2f}x")
    row("Follow-up turns on their last server", *stayed)
    row("Turns on the busiest server, against the mean", *spreads)


async def cpu(http: aiohttp.ClientSession, routers: list[Contender], rounds: int, tokens: int) -> None:
    """CPU time for a token, a request's start and end included, in interleaved rounds. smg comes last."""

    async def stream(router: Contender, tokens: int) -> list[float]:
        await asyncio.sleep(random.random())
        times = Stream(http, router).read([user_message("clock")], tokens)
        delays = [monotonic() - float(written) async for written in times]
        assert len(delays) == tokens
        return delays

    async def load(router: Contender, tokens: int) -> list[float]:
        streams = await asyncio.gather(*(stream(router, tokens) for _ in range(STREAMS)))
        return [delay for delays in streams for delay in delays]

    costs: dict[str, list[dict[str, float]]] = {router.name: [] for router in routers}
    delays: dict[str, list[float]] = {router.name: [] for router in routers}
    for router in routers:
        await load(router, TURN_TOKENS)
    for router in routers * rounds:
        before = router.cpu_seconds()
        delays[router.name] += await load(router, tokens)
        used = router.cpu_seconds()
        costs[router.name].append({it: (used[it] - before[it]) * 1e6 / STREAMS / tokens for it in used})

    def delay(name: str) -> str:
        percentiles = quantiles(delays[name], n=100)
        return f"{percentiles[49] * 1e3:.1f} / {percentiles[98] * 1e3:.1f} ms"

    totals = {name: [sum(parts.values()) for parts in samples] for name, samples in costs.items()}
    for fleet in routers[:-1]:
        name, option = fleet.name, fleet.name.replace("Ours", "").replace(" ", ", with ")
        ratios = [ours / theirs for ours, theirs in zip(totals[name], totals["smg"], strict=True)]
        shares = ", ".join(f"{role} {median(it[role] for it in costs[name]):.0f}" for role in fleet.pids)
        ours, theirs = median(totals[name]), median(totals["smg"])
        row(f"CPU a token{option}", f"{ours:.0f} µs: {shares}", f"{theirs:.0f} µs")
        row("The same, against smg", f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})", "1x")
        row("Its delay, median / p99", delay(name), delay("smg"))


async def first_token(http: aiohttp.ClientSession, routers: list[Contender], server: Contender) -> None:
    """The time that a router adds to the first token of a lone request."""
    waits: dict[str, list[float]] = {it.name: [] for it in (*routers, server)}
    for contender in [*routers, server] * IDLE_REQUESTS:
        await asyncio.sleep(IDLE_PAUSE)
        messages, sent = [user_message("count")], monotonic()
        arrivals = [monotonic() async for _ in Stream(http, contender).read(messages, 2)]
        waits[contender.name].append(arrivals[0] - sent)
    *routed, direct = (median(samples) * 1e3 for samples in waits.values())
    row(f"First token added when idle, to {direct:.1f} ms", *(f"{wait - direct:.1f} ms" for wait in routed))


async def through_a_kill(
    http: aiohttp.ClientSession, routers: list[Contender], kill: Callable[[], object]
) -> list[list[Stream]]:
    """Each router's streams, read as far as they go. `kill` is called once all of them have text."""

    async def read(stream: Stream) -> None:
        with suppress(aiohttp.ClientError):
            async for _ in stream.read([user_message("count")], KILLED_TOKENS):
                pass

    streams = [[Stream(http, router) for _ in range(KILLED_STREAMS)] for router in routers]
    everyone = [stream for each in streams for stream in each]
    reading = asyncio.gather(*map(read, everyone))
    await until(lambda: all(stream.pieces for stream in everyone))
    assert all(len(stream.pieces) < KILLED_TOKENS for stream in everyone)
    kill()
    await soon(reading)
    return streams


def survivors(streams: list[Stream]) -> str:
    return f"{sum(''.join(stream.pieces) == WHOLE_TEXT for stream in streams)} of {len(streams)}"


async def kills(http: aiohttp.ClientSession, routers: list[Contender], servers: list[Contender]) -> None:
    """Replies whose whole text is right after `kill -9`. Nothing is as it was afterwards."""
    ours, smg = routers
    streams = await through_a_kill(http, routers, lambda: servers[-1].kill("server"))
    row("Whole replies, a model server killed", *map(survivors, streams))

    [streams_of_ours] = await through_a_kill(http, [ours], lambda: ours.kill("workers"))
    row("Whole replies, a worker killed", survivors(streams_of_ours), "It has none")

    streams = await through_a_kill(http, routers, lambda: (ours.kill("gateway"), smg.kill("router")))
    row("Whole replies, the gateway or router killed", *map(survivors, streams))
    await ours.restart()
    for stream in streams[0]:
        stream.pieces = [await soon(stream.read_again())]
    row("The same, for a client that comes back with the reply's id", survivors(streams[0]), "It keeps none")


async def main(arguments: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(contenders.model_server()) for _ in range(SERVERS)]
        urls = [server.url for server in servers]
        routers = [
            await stack.enter_async_context(contenders.ours(urls, SLOTS)),
            await stack.enter_async_context(contenders.smg(urls)),
        ]
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
        http = await stack.enter_async_context(session)

        async def cpu_at_two_intervals() -> None:
            async with contenders.ours(urls, SLOTS, LARGER_BATCHES) as thrifty:
                await cpu(http, [routers[0], thrifty, routers[1]], arguments.rounds, arguments.tokens)

        measures = {
            "affinity": lambda: affinity(http, routers),
            "cpu": cpu_at_two_intervals,
            "first-token": lambda: first_token(http, routers, servers[0]),
            "kills": lambda: kills(http, routers, servers),
        }
        print(f"| Measure | Ours | smg {contenders.SMG_VERSION} |\n|---|--:|--:|")
        for name, measure in measures.items():
            if not arguments.only or name in arguments.only:
                await measure()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=["affinity", "cpu", "first-token", "kills"])
    parser.add_argument("--rounds", type=int, default=3, help="of the CPU measure")
    parser.add_argument("--tokens", type=int, default=256, help="in each reply of the CPU measure")
    uvloop.run(main(parser.parse_args()))
