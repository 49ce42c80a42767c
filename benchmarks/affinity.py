"""How much sooner a chat's later turns begin when they return to the worker that has them cached.

Two real engine workers with a thread each stand behind a gateway. Chats open with a long text of their own,
and take their turns in a shuffled order, a few at a time. The run without affinity names a new conversation
in every turn, so that the queue knows no home for it: a turn then finds its cache by luck, about every other
time. Exits non-zero if the ratio of the medians misses its target.
"""

import argparse
import asyncio
import random
import secrets
import statistics
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from time import perf_counter
from typing import NamedTuple

import aiohttp

from harness.fleet import Fleet
from harness.gateway import events_of, gateway_process
from harness.models import SMOLLM
from harness.redis_servers import RedisServer

TARGET = 3.0
NAME = "affinity"
WORKERS = 2
ANSWER_TOKENS = 8
QUESTION_WORDS = 12
WORDS = ("time", "year", "people", "way", "day", "man", "thing", "woman", "life", "child", "world", "school")
"""Each is one token."""


class Turn(NamedTuple):
    """What was measured of one turn."""

    first_token: float
    prompt_tokens: int
    cached_tokens: int


@asynccontextmanager
async def fleet_url(model: str, kv_memory: str | None) -> AsyncIterator[str]:
    """The address of a gateway in front of the workers."""
    async with AsyncExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        settings = {
            "model": model,
            "served_name": NAME,
            "device": "cpu",
            "threads": 1,
            "kv_memory": kv_memory,
        }
        fleet = await stack.enter_async_context(Fleet(redis.url, **settings))
        await asyncio.gather(*(fleet.start() for _ in range(WORKERS)))
        yield (await stack.enter_async_context(gateway_process(redis))).url


async def take_turn(http: aiohttp.ClientSession, chat: list[dict[str, str]], *, has_affinity: bool) -> Turn:
    """Ask for the chat's next answer, and add it to the chat."""
    body = {"model": NAME, "messages": chat, "max_tokens": ANSWER_TOKENS, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if not has_affinity:
        body["conversation"] = secrets.token_hex()
    started, first_token, answer, usage = perf_counter(), 0.0, "", {}
    async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for _, chunk in events_of(response):
            if chunk == "[DONE]":
                break
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                answer += choice["delta"].get("content") or ""
                if not first_token and (answer or choice["finish_reason"]):
                    first_token = perf_counter() - started
    chat.append({"role": "assistant", "content": answer})
    return Turn(first_token, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


async def later_turns(url: str, arguments: argparse.Namespace, *, has_affinity: bool) -> list[Turn]:
    """Hold the chats, and return all their turns but the first."""
    draw = random.Random(f"{arguments.seed} {has_affinity}")
    chats: list[list[dict[str, str]]] = [[] for _ in range(arguments.chats)]
    at_once = asyncio.Semaphore(arguments.concurrency)

    async def say(http: aiohttp.ClientSession, chat: list[dict[str, str]], text: str) -> Turn:
        async with at_once:
            chat.append({"role": "user", "content": text})
            return await take_turn(http, chat, has_affinity=has_affinity)

    turns = []
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as http:
        for words in [arguments.tokens] + [QUESTION_WORDS] * (arguments.turns - 1):
            draw.shuffle(chats)
            texts = [" ".join(draw.choices(WORDS, k=words)) for _ in chats]
            turns += await asyncio.gather(*map(partial(say, http), chats, texts))
    return turns[len(chats) :]


def report(name: str, turns: list[Turn]) -> float:
    """Print a row, and return its median."""
    times = sorted(turn.first_token * 1e3 for turn in turns)
    median, mean, p90 = statistics.median(times), statistics.mean(times), times[len(times) * 9 // 10]
    cached = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
    shortest = min(turn.prompt_tokens for turn in turns)
    print(f"{name:18}{len(turns):6}{shortest:10}{cached:8.0%}{median:11.0f}{mean:9.0f}{p90:8.0f}", flush=True)
    return median


async def run(arguments: argparse.Namespace) -> bool:
    medians = []
    async with fleet_url(arguments.model, arguments.kv_memory) as url:
        print(f"{'':18}{'turns':>6}{'shortest':>10}{'cached':>8}{'median ms':>11}{'mean ms':>9}{'p90 ms':>8}")
        for name, has_affinity in (("with affinity", True), ("without", False)):
            medians.append(report(name, await later_turns(url, arguments, has_affinity=has_affinity)))
    ratio = medians[1] / medians[0]
    print(f"The median first token comes {ratio:.1f}x sooner. The target is {TARGET:.0f}x.")
    return ratio >= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.affinity", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--chats", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4, choices=range(2, 101), metavar="N")
    parser.add_argument("--tokens", type=int, default=1000, help="in each chat's first message")
    parser.add_argument("--concurrency", type=int, default=4, help="how many chats take a turn at once")
    parser.add_argument("--kv-memory", help="for each worker")
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(not asyncio.run(run(parser.parse_args())))
