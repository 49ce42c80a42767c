"""Mixed load, cancels and kills for a long while. Memory, tasks, sockets and Redis keys have to stay flat.

A gateway, a relay worker and an engine worker live through the run. A second relay is killed or drained
every few seconds. Exits non-zero if something grew, a reply went wrong, or Redis is not empty at the end.
"""

import argparse
import asyncio
import json
import random
import re
import signal
import statistics
import sys
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from time import monotonic

import aiohttp
import psutil

from harness.gateway import gateway_process
from harness.models import SMOLLM
from harness.processes import Process, worker
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer, babble
from harness.tool_scripts import call, pieces
from harness.waiting import until

RELAY_USERS, ENGINE_USERS = 24, 2
RETENTION = 10
# Users keep a fixed pace, since the keys in Redis go with the rate of replies, whatever the machine's speed.
PACE = 2.0
LIFE_OF_A_VICTIM = (4, 10)
SAMPLE_INTERVAL = 2
# What may be added between the second fifth of the run and the last: a share, and then an amount.
ALLOWED = {"MB": (0.03, 3), "tasks": (0.2, 10), "sockets": (0.2, 5), "keys": (0.2, 50)}
ANSWER = "It is 42."


def model(inputs: str, parameters: dict) -> list[str]:
    if "calculator" not in inputs:
        return list(babble()(inputs, parameters))
    before, _, written = inputs.rpartition("<|assistant|>")
    text = ANSWER if "<tool_response>\n" in before else call("calculator", expression="6*7")
    return pieces(text.removeprefix(written))


class User:
    """Each way of using the gateway returns whether it went as it should."""

    def __init__(self, http: aiohttp.ClientSession, tgi: TgiServer, model: str, seed: int) -> None:
        self._http = http
        self._tgi = tgi
        self._model = model
        self._dice = random.Random(seed)

    async def keep_asking(self, outcomes: Counter, end: float) -> None:
        ways = [self.stream, self.disconnect, self.cancel, self.mistake]
        ways += [self.stream, self.tool] if self._model == "relay" else [self.grammar]
        due = monotonic() + self._dice.uniform(0, PACE)
        while monotonic() < end:
            await asyncio.sleep(due - monotonic())
            due = max(due, monotonic() - PACE) + PACE
            way = self._dice.choice(ways)
            outcomes[way.__name__ if await way() else f"WRONG {way.__name__}"] += 1

    def _body(self, **options: object) -> dict:
        chat = [{"role": "user", "content": f"Tell story number {self._dice.randrange(10**9)}."}]
        return {
            "model": self._model,
            "messages": chat,
            "max_tokens": 99 if self._model == "relay" else 16,
            **options,
        }

    async def _complete(self, **options: object) -> dict:
        async with self._http.post("/v1/chat/completions", json=self._body(**options)) as response:
            return await response.json()

    async def stream(self) -> bool:
        body = self._body(stream=True)
        async with self._http.post("/v1/chat/completions", json=body) as response:
            *chunks, last = [line[6:] async for line in response.content if line.startswith(b"data: ")]
        if last.strip() != b"[DONE]" or any(b'"error"' in chunk for chunk in chunks):
            return False
        text = "".join(json.loads(chunk)["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        prompt = f"<|prompter|>{body['messages'][0]['content']}<|endoftext|><|assistant|>"
        return self._model != "relay" or text == self._tgi.text_for(prompt)

    async def disconnect(self) -> bool:
        async with self._http.post("/v1/chat/completions", json=self._body(stream=True)) as response:
            await response.content.readline()
            response.close()
            return response.status == 200

    async def cancel(self) -> bool:
        async with self._http.post("/v1/replies", json=self._body()) as response:
            reply = await response.json()
        await asyncio.sleep(self._dice.uniform(0, 0.5))
        async with self._http.post(f"/v1/replies/{reply['id']}/cancel") as response:
            return (await response.json())["status"] in ("cancelled", "completed")

    async def tool(self) -> bool:
        answer = await self._complete(plugins=["calculator"])
        return "choices" in answer and answer["choices"][0]["message"]["content"] == ANSWER

    async def grammar(self) -> bool:
        answer = await self._complete(response_format={"type": "regex", "value": "yes|no"})
        return "choices" in answer and answer["choices"][0]["message"]["content"] in ("yes", "no")

    async def mistake(self) -> bool:
        return "error" in await self._complete(tool_choice="required")


async def keep_killing(settings: dict, outcomes: Counter) -> None:
    dice = random.Random(0)
    while True:
        async with worker(**settings) as victim:
            await asyncio.sleep(dice.uniform(*LIFE_OF_A_VICTIM))
            fault = dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            victim.signal(fault)
            await victim.wait()
            outcomes[fault.name] += 1


async def keep_sampling(
    processes: dict[str, Process], redis: RedisServer, tgi: TgiServer, series: dict
) -> None:
    while True:
        await asyncio.sleep(SAMPLE_INTERVAL)
        for name, process in processes.items():
            watched = psutil.Process(process.pid)
            tasks = re.search(
                r"^process_asyncio_tasks (.*)", (await process.get("/metrics"))[1], re.MULTILINE
            )
            series[name, "MB"].append(watched.memory_info().rss / 1e6)
            series[name, "tasks"].append(float(tasks[1]))
            series[name, "sockets"].append(len(watched.net_connections("all")))
        series["Redis", "keys"].append(redis.call("DBSIZE"))
        series["Redis", "MB"].append(int(redis.info("memory")["used_memory"]) / 1e6)
        tgi.requests[:] = [request for request in tgi.requests if request.open]
        tgi.paths.clear()


def report(series: dict) -> bool:
    print("| Process | Measure | Second fifth | Last fifth | |\n|---|---|--:|--:|---|")
    flat = True
    for (name, unit), samples in series.items():
        fifth = len(samples) // 5
        early, late = statistics.median(samples[fifth : 2 * fifth]), statistics.median(samples[-fifth:])
        share, amount = ALLOWED[unit]
        grew = late > early * (1 + share) + amount
        print(f"| {name} | {unit} | {early:.0f} | {late:.0f} | {'GREW' if grew else 'flat'} |")
        flat &= not grew
    return flat


async def soak(redis: RedisServer, seconds: float) -> bool:
    outcomes, series = Counter(), defaultdict(list)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        tgi = await enter(TgiServer(generate=model, token_delay=0.02))
        common = {"coordinator": redis.url, "retention": RETENTION}
        relay = {
            **common,
            "served_name": "relay",
            "backend_url": tgi.url,
            "tokenizer": "none",
            "tools": "calculator",
        }
        engine = {**common, "served_name": "engine", "model": SMOLLM, "threads": 1, "kv_memory": "32MB"}
        processes = {
            "relay": await enter(worker(**relay, concurrency=32)),
            "engine": await enter(worker(**engine)),
            "gateway": await enter(gateway_process(redis)),
        }
        http = await enter(aiohttp.ClientSession(processes["gateway"].url))
        end = monotonic() + seconds
        models = ["relay"] * RELAY_USERS + ["engine"] * ENGINE_USERS
        async with asyncio.TaskGroup() as tasks:
            chores = [
                tasks.create_task(keep_killing(relay, outcomes)),
                tasks.create_task(keep_sampling(processes, redis, tgi, series)),
            ]
            await asyncio.gather(
                *(User(http, tgi, name, seed).keep_asking(outcomes, end) for seed, name in enumerate(models))
            )
            for chore in chores:
                chore.cancel()
        for process in processes.values():
            process.signal(signal.SIGTERM)
            outcomes["clean exit" if await process.wait() == 0 else "WRONG exit"] += 1
    with suppress(TimeoutError):
        await until(lambda: not redis.keys(), deadline=3 * RETENTION)
    print(dict(outcomes), f"\nKeys left in Redis: {len(redis.keys())}")
    return report(series) and not redis.keys() and not any("WRONG" in outcome for outcome in outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    minutes = parser.parse_args().minutes
    with RedisServer() as server:
        sys.exit(not asyncio.run(soak(server, max(minutes * 60, 10 * SAMPLE_INTERVAL))))
