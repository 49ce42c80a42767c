"""One run: a batch of replies, a fault, and again."""

import asyncio
import random
import sys
from collections import Counter
from dataclasses import dataclass
from time import monotonic

from harness.chaos.faults import LEASE, WORKERS, Faults
from harness.chaos.traffic import FAILURES, HANGING_AFTER, Traffic
from harness.fleet import Fleet, on_tgi
from harness.redis_servers import RedisSentinel
from harness.tgi_server import TgiServer, babble
from harness.waiting import until

PIECES = 24
TOKEN_DELAY = 0.03
KEYS_EXPIRE_WITHIN = 10.0
PROGRESS_EVERY = 20
# A worker's fault is what the project is about, so those come more often. A poison job is six kills.
_WEIGHTS = {"kill -9": 4, "freeze": 4, "drain": 3}


@dataclass(frozen=True, kw_only=True)
class Report:
    faults: Counter[str]
    outcomes: Counter[str]
    taken_over: int
    refusals: int
    keys_left: list[str]

    @property
    def passed(self) -> bool:
        return not self.keys_left and not any(self.outcomes[name] for name in FAILURES)


def schedule(kinds: list[str], count: int, dice: random.Random) -> list[str]:
    """Every kind once, and then the rest by weight, in a random order."""
    rest = dice.choices(kinds, [_WEIGHTS.get(kind, 1) for kind in kinds], k=max(count - len(kinds), 0))
    return dice.sample([*kinds, *rest], count)


async def run_chaos(*, replies: int, faults: int, seed: int) -> Report:
    """The seed fixes the faults and their order. Where each one lands is up to the scheduler."""
    words = babble(PIECES)

    def generate(inputs: str, parameters: object) -> object:
        return iter(lambda: " more", None) if inputs.startswith("Poison") else words(inputs, parameters)

    with RedisSentinel(aof=True, down_after=60) as redis:
        async with TgiServer(generate=generate, token_delay=TOKEN_DELAY) as tgi:
            # Replies here last a second, so they would all finish within the usual grace period.
            settings = {"lease": LEASE, "concurrency": 64, "drain_timeout": 0.2, **on_tgi(tgi)}
            async with Fleet(redis.url, **settings) as fleet:
                traffic = Traffic(fleet, tgi)
                harm = Faults(fleet, redis, tgi, traffic)
                await asyncio.gather(*(harm.add_worker() for _ in range(WORKERS)))
                async with asyncio.TaskGroup() as outer:
                    saving = outer.create_task(traffic.keep_saving())
                    done = await _storm(traffic, harm, replies, faults, random.Random(seed))
                    saving.cancel()
        # The workers were killed, so their keys have to expire.
        end = monotonic() + KEYS_EXPIRE_WITHIN
        await until(lambda: not redis.keys() or monotonic() > end)
        return Report(
            faults=done,
            outcomes=traffic.outcomes,
            taken_over=traffic.taken_over,
            refusals=traffic.refusals,
            keys_left=redis.keys(),
        )


async def _storm(
    traffic: Traffic, harm: Faults, replies: int, faults: int, dice: random.Random
) -> Counter[str]:
    parts = {kind: part for part, kinds in harm.by_part.items() for kind in kinds}
    kinds = schedule(list(parts), faults, dice)
    latest: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        for number, kind in enumerate(kinds):
            part, fault_dice = parts[kind], random.Random(dice.random())
            if part in latest:
                await latest[part]
            if number and number % PROGRESS_EVERY == 0:
                print(f"{number} of {faults} faults, {traffic.outcomes.total()} replies", file=sys.stderr)
            size = replies * (number + 1) // faults - replies * number // faults
            await until(lambda size=size: len(traffic.open) <= size, deadline=2 * HANGING_AFTER)
            batch = [traffic.new_chat() for _ in range(size)]
            for chat in batch:
                tasks.create_task(traffic.run(chat, tenant=dice.choice("abc")))
            await until(
                lambda batch=batch: any(chat.events or chat not in traffic.open for chat in batch),
                deadline=2 * HANGING_AFTER,
            )
            await asyncio.sleep(dice.uniform(0, PIECES * TOKEN_DELAY / 2))
            latest[part] = tasks.create_task(harm.by_part[part][kind](fault_dice))
    return Counter(kinds)
