"""The engine's speed on a CPU, end to end through Redis, interleaved against its peers.

docs/performance.md has the method and the figures.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import signal
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import engine_contenders as contenders
from benchmarks.engine_contenders import Contender, Prompt
from benchmarks.engine_plot import Figure, plot
from benchmarks.engine_start import compare_starts
from harness.models import SMOLLM
from harness.redis_servers import RedisServer
from worker._util.host import usable_cores
from worker.prompting.tokenizer import load_tokenizer

BF16, Q8_0, Q4_0 = LLAMAS = ("llama-server BF16", "llama-server Q8_0", "llama-server Q4_0")
BATCHING, GENERATE = "transformers batching", "generate"
START = "start"
WORKERS = {
    "native": {"says": "bfloat16 on the native"},
    "native int8": {"says": "int8 on the native", "quantize": "int8"},
    "portable": {"says": " on cpu)", "native": "off"},
}


class Load(NamedTuple):
    chats: int
    prompt_tokens: int = 128
    new_tokens: int = 64
    gap: float = 0.0
    """Seconds between arrivals. Staggered chats also sample."""

    def __str__(self) -> str:
        chats = f"{self.chats} chat{'s' * (self.chats > 1)}"
        return f"{chats}, {self.prompt_tokens} in, {self.new_tokens} out{', staggered' * bool(self.gap)}"


@dataclass(frozen=True)
class Scenario:
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    loads: tuple[Load, ...]
    rounds: int = 3
    model: str = SMOLLM


SCENARIOS = {
    "native": Scenario(("native",), (BF16,), (Load(1), Load(16))),
    "int8": Scenario(("native int8",), (Q8_0, Q4_0), (Load(1), Load(16))),
    START: Scenario(("native",), (), ()),
    "portable": Scenario(("portable",), (BATCHING,), (Load(1), Load(16))),
    "generate": Scenario(("native", "portable"), (GENERATE,), (Load(16),)),
    "follow-up": Scenario(("native", "portable"), (), ()),
    "360m": Scenario(
        ("native",), (BF16,), (Load(1), Load(16)), rounds=2, model="HuggingFaceTB/SmolLM2-360M-Instruct"
    ),
    "long": Scenario(("native",), (BF16,), (Load(1, 2048),)),
    "staggered": Scenario(("native",), (BF16,), (Load(16, gap=0.25),)),
    "deep-queue": Scenario(("native",), (), (Load(16), Load(160)), rounds=1),
    "long-replies": Scenario(("native",), (), (Load(16), Load(16, new_tokens=640)), rounds=1),
}
# `generate` answers one at a time, so a few chats show its rate at any number.
_GENERATE_CHATS = 2
# One short chat takes a second, which is too little for a steady figure.
_SHORT_LOAD_REPEATS = 3
_QUIET_CORES = 0.15


class Prompts:
    """Random words of one token each, so no prompt is ever found in a cache by chance."""

    def __init__(self, model: str) -> None:
        vocabulary = load_tokenizer(model).get_vocab()
        self._words = sorted((f" {w[1:]}", i) for w, i in vocabulary.items() if re.fullmatch("Ġ[a-z]{3,}", w))
        self._random = random.Random(0)

    def make(self, length: int) -> Prompt:
        words, ids = zip(*self._random.choices(self._words, k=length), strict=True)
        return Prompt("".join(words), list(ids))


class Run(NamedTuple):
    tokens_per_second: float
    first_token_ms: float
    """The median over the chats."""
    foreign_cores: float
    """What other programs used meanwhile."""


def foreign_cpu_seconds() -> float:
    """A running total of the CPU time that is not of this process or its children, a hypervisor's too."""
    ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
    machine = psutil.cpu_times()
    busy = machine.user + machine.nice + machine.system + getattr(machine, "steal", 0)
    return busy - sum(sum(each.cpu_times()[:2]) for each in ours)


async def run(contender: Contender, prompts: list[Prompt], new_tokens: int, gap: float = 0.0) -> Run:
    async def chat(number: int, prompt: Prompt) -> float:
        await asyncio.sleep(number * gap)
        asked = time.perf_counter()
        times = [
            time.perf_counter() async for _ in contender.tokens(prompt, new_tokens, number if gap else None)
        ]
        if len(times) != new_tokens:
            raise SystemExit(f"A reply had {len(times)} tokens, not {new_tokens}.")
        return times[0] - asked

    foreign, start = foreign_cpu_seconds(), time.perf_counter()
    waits = await asyncio.gather(*(chat(*numbered) for numbered in enumerate(prompts)))
    elapsed = time.perf_counter() - start
    foreign = (foreign_cpu_seconds() - foreign) / elapsed
    return Run(len(prompts) * new_tokens / elapsed, 1000 * statistics.median(waits), foreign)


async def compare(
    field: dict[str, Contender], scenario: Scenario, load: Load, prompts: Prompts
) -> list[Figure]:
    runs: dict[str, list[Run]] = {name: [] for name in field}
    memory: dict[str, float | None] = {}
    for number in range(scenario.rounds * (_SHORT_LOAD_REPEATS if load == Load(1) else 1)):
        batch = [prompts.make(load.prompt_tokens) for _ in range(load.chats)]
        for name in list(field)[:: -1 if number % 2 else 1]:
            share = batch[:_GENERATE_CHATS] if name == GENERATE else batch
            runs[name].append(await run(field[name], share, load.new_tokens, load.gap))
            # After the first round, as each later one only adds its chats to the prefix cache.
            memory.setdefault(name, field[name].memory())

    figures = []
    for name in field:
        rate, wait, foreign = map(statistics.median, zip(*runs[name], strict=True))
        line = f"  {load!s:36}{name:22}{rate:7.1f} tokens/s"
        if name != GENERATE:
            line += f", first token {wait:6.0f} ms"
        if memory[name]:
            line += f", {memory[name]:5.0f} MiB"
        print(line + disturbance(foreign), flush=True)
        figures.append(Figure(str(load), name, round(rate, 1)))
    for ours, peer in itertools.product(scenario.ours, scenario.peers):
        pairs = zip(runs[ours], runs[peer], strict=True)
        ratios = [a.tokens_per_second / b.tokens_per_second for a, b in pairs]
        line = f"    {ours} against {peer}: {statistics.median(ratios):.2f}x the rate"
        line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
        if memory[peer]:
            line += f", {memory[ours] / memory[peer]:.2f}x the memory"
        print(line, flush=True)
    return figures


def disturbance(foreign_cores: float) -> str:
    return f"  DISTURBED: others used {foreign_cores:.2f} cores" if foreign_cores > _QUIET_CORES else ""


async def follow_up(name: str, contender: Contender, rounds: int, prompts: Prompts) -> None:
    """A turn of 24 new tokens after 1,500 that the worker has seen, against as many that it has not."""
    pairs = []
    for _ in range(rounds):
        history, turn = prompts.make(1500), prompts.make(24)
        cold = Prompt(*(a + b for a, b in zip(history, prompts.make(24), strict=True)))
        warm = Prompt(history.text + turn.text, history.ids + turn.ids)
        pairs.append([await run(contender, [prompt], 2) for prompt in (cold, warm)])
    cold_ms, warm_ms = (statistics.median(pair[which].first_token_ms for pair in pairs) for which in (0, 1))
    noise = disturbance(statistics.median(pair[0].foreign_cores for pair in pairs))
    times = f"{cold_ms:.0f} ms cold, {warm_ms:.0f} ms cached"
    print(f"  {name:10} first token {times}, {cold_ms / warm_ms:.1f}x{noise}")


@asynccontextmanager
async def start(scenario: Scenario, arguments: argparse.Namespace) -> AsyncIterator[dict[str, Contender]]:
    model, threads = scenario.model, arguments.threads
    with RedisServer() as redis:
        starters: dict[str, AbstractAsyncContextManager[Contender]] = {
            name: contenders.worker(redis.url, name, model, threads, **WORKERS[name])
            for name in scenario.ours
        }
        for peer in scenario.peers:
            if peer in LLAMAS:
                slots = max(load.chats for load in scenario.loads)
                context = max(load.prompt_tokens + load.new_tokens for load in scenario.loads) + 64
                program, precision = arguments.llama_server, peer.split()[-1]
                starters[peer] = contenders.llama_server(program, model, precision, threads, slots, context)
            else:
                starter = contenders.generate if peer == GENERATE else contenders.continuous_batching
                starters[peer] = starter(model, threads)
        async with AsyncExitStack() as stack:
            yield {name: await stack.enter_async_context(starter) for name, starter in starters.items()}


async def measure(name: str, scenario: Scenario, arguments: argparse.Namespace) -> list[Figure]:
    # So that the servers are stopped too.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    if name == START:
        await compare_starts(arguments.threads, scenario.rounds)
        return []
    prompts = Prompts(scenario.model)
    async with start(scenario, arguments) as field:
        for label, contender in field.items():
            await run(contender, [prompts.make(128) for _ in range(2)], 4)
            if not scenario.loads:
                await follow_up(label, contender, scenario.rounds, prompts)
        return [figure for load in scenario.loads for figure in await compare(field, scenario, load, prompts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"default: {' '.join(SCENARIOS)}")
    parser.add_argument("--llama-server", metavar="PATH", help="built for this CPU, beside llama-quantize")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, help="default: each scenario's own")
    parser.add_argument("--results", type=Path, default=Path("build/engine.json"), help="kept between runs")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="draw the kept results, and measure nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"no such scenario: {min(unknown)}")

    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    if arguments.plot:
        drawn = [name for name in ("native", "int8", "portable") if name in results]
        arguments.plot.write_text(plot([[Figure(*figure) for figure in results[name]] for name in drawn]))
        return
    for name in arguments.scenarios or SCENARIOS:
        scenario = replace(SCENARIOS[name], rounds=arguments.rounds or SCENARIOS[name].rounds)
        if set(scenario.peers) & set(LLAMAS) and not arguments.llama_server:
            print(f"{name}: without its peer, as there is no --llama-server")
            scenario = replace(scenario, peers=())
        print(f"{name}: {scenario.model}, {arguments.threads} threads, rounds: {scenario.rounds}", flush=True)
        results[name] = asyncio.run(measure(name, scenario, arguments))
        arguments.results.parent.mkdir(parents=True, exist_ok=True)
        arguments.results.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
