"""How much sooner a chat's later turns begin when they return to the worker that has them cached.

Two real engine workers with a thread each stand behind a gateway. Each chat opens with a long text of its
own. As in a fleet, a worker's cache holds a little more than its share of the chats. The run without affinity
names a new conversation in every turn, so that the queue knows no home for it, and a turn finds its cache
only by luck. With --aiperf, that program sends the chats and times them. Exits non-zero if the ratio of the
medians misses its target.
"""

import argparse
import asyncio
import json
import os
import random
import secrets
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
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
QUESTION_TOKENS, ANSWER_TOKENS, TEMPLATE_TOKENS = 12, 8, 24
WORDS = ("time", "year", "people", "way", "day", "man", "thing", "woman", "life", "child", "world", "school")
"""Each is one token."""


class Question(NamedTuple):
    """A user's message, and the other fields of the request that it ends."""

    text: str
    fields: dict[str, object]


class Turn(NamedTuple):
    """What was measured of a turn that is not its chat's first."""

    first_token_ms: float
    prompt_tokens: int
    cached_tokens: int


Chat = list[Question]


def write_chats(arguments: argparse.Namespace, *, has_affinity: bool) -> list[Chat]:
    draw = random.Random(f"{arguments.seed} {has_affinity}")

    def question(tokens: int) -> Question:
        fields: dict[str, object] = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
        if not has_affinity:
            fields["conversation"] = secrets.token_hex()
        return Question(" ".join(draw.choices(WORDS, k=tokens)), fields)

    lengths = [arguments.tokens] + [QUESTION_TOKENS] * (arguments.turns - 1)
    return [[question(tokens) for tokens in lengths] for _ in range(arguments.chats)]


@asynccontextmanager
async def gateway_url(arguments: argparse.Namespace) -> AsyncIterator[str]:
    """The address of a gateway in front of the workers."""
    turn_tokens = QUESTION_TOKENS + ANSWER_TOKENS + TEMPLATE_TOKENS
    settings = {
        "model": arguments.model,
        "device": "cpu",
        "threads": 1,
        # A worker's cache has one context for each slot.
        "max_context": arguments.tokens + (arguments.turns + 1) * turn_tokens,
        "concurrency": arguments.cached_chats or arguments.chats // WORKERS + 1,
    }
    async with AsyncExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        fleet = await stack.enter_async_context(Fleet(redis.url, served_name=NAME, **settings))
        await asyncio.gather(*(fleet.start() for _ in range(WORKERS)))
        yield (await stack.enter_async_context(gateway_process(redis))).url


async def ask(http: aiohttp.ClientSession, messages: list[dict[str, str]], question: Question) -> Turn:
    """Take a turn, and add its question and its answer to `messages`."""
    messages.append({"role": "user", "content": question.text})
    body = {"model": NAME, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    started, first_token, answer, usage = perf_counter(), 0.0, "", {}
    async with http.post("/v1/chat/completions", json=body | question.fields) as response:
        response.raise_for_status()
        async for _, chunk in events_of(response):
            if chunk == "[DONE]":
                break
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                answer += choice["delta"].get("content") or ""
                if not first_token and (answer or choice["finish_reason"]):
                    first_token = perf_counter() - started
    messages.append({"role": "assistant", "content": answer})
    return Turn(first_token * 1e3, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


async def drive(url: str, chats: list[Chat], arguments: argparse.Namespace) -> list[Turn]:
    """Each chat takes a turn in every round, a few at a time and in a new order."""
    draw, at_once = random.Random(arguments.seed), asyncio.Semaphore(arguments.concurrency)
    histories: list[list[dict[str, str]]] = [[] for _ in chats]

    async def take_turn(chat: int, number: int) -> Turn:
        async with at_once:
            return await ask(http, histories[chat], chats[chat][number])

    turns = []
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as http:
        for number in range(arguments.turns):
            order = draw.sample(range(len(chats)), len(chats))
            turns += await asyncio.gather(*(take_turn(chat, number) for chat in order))
    return turns[len(chats) :]


async def drive_with_aiperf(url: str, chats: list[Chat], arguments: argparse.Namespace) -> list[Turn]:
    """All chats run at once. Their users read the first answer for long, and think before each turn."""
    draw = random.Random(arguments.seed)

    def session(chat: Chat) -> str:
        pauses = [0, arguments.settle] + [0] * (len(chat) - 2)
        turns = [
            {"text": text, "extra": fields, "delay": 1e3 * (pause + draw.uniform(0, arguments.think))}
            for (text, fields), pause in zip(chat, pauses, strict=True)
        ]
        return json.dumps({"session_id": secrets.token_hex(), "turns": turns})

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "chats.jsonl").write_text("\n".join(map(session, chats)))
        flags = (
            f"profile --url {url} --model {NAME} --endpoint-type chat --streaming --use-server-token-count "
            "--input-file chats.jsonl --custom-dataset-type multi_turn --output-artifact-dir results "
            f"--conversation-num {len(chats)} --concurrency {len(chats)} --workers-max 1 "
            "--no-gpu-telemetry --no-server-metrics --ui-type none"
        )
        with (folder / "log").open("wb") as log:
            process = await asyncio.create_subprocess_exec(
                *(arguments.aiperf, *flags.split(), "--tokenizer", arguments.model),
                env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"},
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        if await process.wait():
            raise SystemExit(f"aiperf failed:\n{(folder / 'log').read_text()[-4000:]}")
        records = list(map(json.loads, (folder / "results/profile_export.jsonl").read_text().splitlines()))
    if failed := [record["error"] for record in records if record.get("error")]:
        raise SystemExit(f"aiperf counts {len(failed)} errors, such as {failed[0]}")
    measures = ("time_to_first_token", "usage_prompt_tokens", "usage_prompt_cache_read_tokens")
    later = [record["metrics"] for record in records if record["metadata"]["turn_index"]]
    return [Turn(*(metrics[measure]["value"] for measure in measures)) for metrics in later]


def report(name: str, turns: list[Turn]) -> float:
    """Print a row, and return its median."""
    times = sorted(turn.first_token_ms for turn in turns)
    median, mean, p90 = statistics.median(times), statistics.mean(times), times[len(times) * 9 // 10]
    cached = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
    shortest = min(turn.prompt_tokens for turn in turns)
    print(f"{name:18}{len(turns):6}{shortest:10}{cached:8.0%}{median:11.0f}{mean:9.0f}{p90:8.0f}", flush=True)
    return median


async def run(arguments: argparse.Namespace) -> bool:
    driver, medians = drive_with_aiperf if arguments.aiperf else drive, []
    async with gateway_url(arguments) as url:
        print(f"{'':18}{'turns':>6}{'shortest':>10}{'cached':>8}{'median ms':>11}{'mean ms':>9}{'p90 ms':>8}")
        for name, has_affinity in (("with affinity", True), ("without", False)):
            chats = write_chats(arguments, has_affinity=has_affinity)
            medians.append(report(name, await driver(url, chats, arguments)))
    ratio = medians[1] / medians[0]
    print(f"The median first token comes {ratio:.1f}x sooner. The target is {TARGET:.0f}x.")
    return ratio >= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.affinity", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--chats", type=int, default=12)
    parser.add_argument("--turns", type=int, default=4, choices=range(2, 101), metavar="N")
    parser.add_argument("--tokens", type=int, default=1000, help="in each chat's first message")
    parser.add_argument("--cached-chats", type=int, help="how many fit in a worker's cache (half, and one)")
    parser.add_argument("--concurrency", type=int, default=4, help="how many chats take a turn at once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--aiperf", type=os.path.abspath, metavar="PATH", help="the aiperf program")
    parser.add_argument("--settle", type=float, default=20, help="with aiperf: seconds after a first turn")
    parser.add_argument("--think", type=float, default=6, help="with aiperf: most seconds before a turn")
    sys.exit(not asyncio.run(run(parser.parse_args())))
