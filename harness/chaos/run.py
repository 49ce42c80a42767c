"""One run: a batch of replies, a fault, and again."""

import asyncio
import random
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import aiohttp

from harness.chaos import hostile, plugin, usage
from harness.chaos.faults import LEASE, WORKERS, Faults, cap_memory
from harness.chaos.judge import FAILURES
from harness.chaos.models import PIECES, TOKEN_DELAY, PlainModel, ThinkingModel
from harness.chaos.readers import PLAIN, THINKING, Readers, key_of
from harness.chaos.traffic import HANGING_AFTER, TENANTS, Traffic
from harness.fleet import Fleet, on_tgi
from harness.gateway import gateway_process
from harness.redis_servers import RedisSentinel, ReplicatedCluster
from harness.waiting import until
from worker.queue.layout import SIZES_KEY

KEYS_EXPIRE_WITHIN = 10.0
PROGRESS_EVERY = 20
FAULTS_PER_ATTACK = 8
MAX_KEY_BYTES = 2**20
"""No key may be larger once every job has ended. A request that was refused must not stay in Redis."""
_LARGEST_KEY = """
local largest = 0
for _, key in ipairs(redis.call('KEYS', '*')) do
  largest = math.max(largest, redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0) or 0)
end
return largest
"""
# A worker's fault is what the project is about, so those come more often. A poison job is six kills.
_WEIGHTS = {"kill -9": 4, "freeze": 4, "drain": 3}


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a run did, and what became of its replies."""

    faults: Counter[str]
    outcomes: Counter[str]
    routes: Counter[tuple[str, str]]
    """The replies of each model and reader."""
    taken_over: Counter[str]
    resumed: int
    decisions: Counter[str]
    refusals: int
    attacks: Counter[tuple[str, str]]
    """How the hostile tenant's requests ended, by attack and error code."""
    unplanned_deaths: int
    largest_key_bytes: int
    keys_left: list[str]
    use: dict[str, usage.Use]
    """By tenant."""

    @property
    def passed(self) -> bool:
        is_harmed = self.unplanned_deaths or any(self.outcomes[name] for name in FAILURES)
        has_leaked = self.keys_left or self.largest_key_bytes > MAX_KEY_BYTES
        is_miscounted = not all(use.is_right for use in self.use.values())
        return not (is_harmed or has_leaked or is_miscounted or hostile.unexpected(self.attacks))


def schedule(kinds: list[str], count: int, dice: random.Random) -> list[str]:
    """Every kind once, and then the rest by weight, in a random order."""
    rest = dice.choices(kinds, [_WEIGHTS.get(kind, 1) for kind in kinds], k=max(count - len(kinds), 0))
    return dice.sample([*kinds, *rest], count)


def plan_attacks(names: list[str], faults: int) -> dict[int, list[str]]:
    """The attacks that begin with each batch. They are evenly spread, and each comes at least once."""
    count = max(len(names), faults // FAULTS_PER_ATTACK)
    planned: dict[int, list[str]] = {}
    for number in range(count):
        planned.setdefault(number * faults // count, []).append(names[number % len(names)])
    return planned


async def run_chaos(
    *, replies: int, faults: int, seed: int, release: Path | None = None, partitions: int = 1
) -> Report:
    """The seed fixes the faults and their order. Where each one lands is up to the scheduler.

    `release` is the absolute path of a folder with the last release's package. One of its workers then
    stays in the fleet, with tools that ask for no approval. With several `partitions`, Redis is a cluster.
    """
    deployment = ReplicatedCluster(aof=True) if partitions > 1 else RedisSentinel(aof=True, down_after=60)
    with deployment as redis, tempfile.NamedTemporaryFile("r") as ledger:
        async with AsyncExitStack() as stack:
            models = {PLAIN: PlainModel(), THINKING: ThinkingModel(dice=random.Random(seed))}
            for model in models.values():
                await stack.enter_async_context(model)
            fleets = {
                name: await stack.enter_async_context(
                    Fleet(redis.url, served_name=name, partitions=partitions, **settings)
                )
                for name, settings in _worker_settings(models, ledger.name).items()
            }
            gateway = await _start_gateway(stack, redis)
            client = fleets[PLAIN].client
            readers = Readers(client, gateway)
            traffic = Traffic(client, readers, models, ledger)
            enemy = hostile.HostileTenant(gateway)
            harm = Faults(fleets, redis, models, traffic)
            await asyncio.gather(*(harm.add_worker(name) for name in WORKERS for _ in range(WORKERS[name])))
            if release is not None:
                await harm.add_released_worker(release)
            async with asyncio.TaskGroup() as outer:
                saving = outer.create_task(traffic.keep_saving())
                done = await _storm(traffic, harm, enemy, replies, faults, random.Random(seed))
                await traffic.settle()
                largest = max(master.call("EVAL", _LARGEST_KEY, 0) for master in redis.masters)
                await traffic.save_the_rest()
                use = {
                    tenant: await usage.audit(gateway, tenant, traffic.finished.values())
                    for tenant in (*TENANTS, hostile.TENANT)
                }
                await traffic.delete_the_rest()
                deaths = harm.unplanned_deaths
                saving.cancel()
        # The workers were killed, so their keys have to expire.
        end = monotonic() + KEYS_EXPIRE_WITHIN
        await until(lambda: not _keys_left(redis) or monotonic() > end)
        return Report(
            faults=done,
            outcomes=traffic.outcomes,
            routes=traffic.routes,
            taken_over=traffic.taken_over,
            resumed=readers.resumed,
            decisions=readers.decisions,
            refusals=traffic.refusals,
            attacks=enemy.endings,
            unplanned_deaths=deaths,
            largest_key_bytes=largest,
            keys_left=_keys_left(redis),
            use=use,
        )


def _keys_left(redis: RedisSentinel | ReplicatedCluster) -> list[str]:
    """Recorded use, and the notes of tools that ask and of partitions, are meant to outlast the workers."""
    names = redis.keys()
    lasting = (":guarded", f"}}:{SIZES_KEY}")
    return [name for name in names if not (usage.is_recorded_use(name) or name.endswith(lasting))]


def _worker_settings(models: dict[str, PlainModel | ThinkingModel], ledger: str) -> dict[str, dict]:
    # Replies here last a second, so they would all finish within the usual grace period.
    shared = {"lease": LEASE, "concurrency": 64, "drain_timeout": 0.2}
    tools = {"tools": f"shop={plugin.__file__}", "tool_option": f"shop.ledger={ledger}"}
    return {
        PLAIN: shared | on_tgi(models[PLAIN]),
        THINKING: shared | tools | {"backend": "openai", "backend_url": models[THINKING].url},
    }


async def _start_gateway(
    stack: AsyncExitStack, redis: RedisSentinel | ReplicatedCluster
) -> aiohttp.ClientSession:
    """Start a gateway process with a key for each tenant, and return a session on it."""
    keys = stack.enter_context(tempfile.NamedTemporaryFile("w", buffering=1))  # noqa: SIM115
    for name in (*TENANTS, hostile.TENANT):
        keys.write(f'[[keys]]\nkey = "{key_of(name)}"\ntenant = "{name}"\n{usage.LIMITS.get(name, "")}')
    gateway = await stack.enter_async_context(
        gateway_process(redis, keys_file=keys.name, queue=list(WORKERS), max_waiting=hostile.MAX_WAITING)
    )
    cap_memory(gateway)
    session = aiohttp.ClientSession(gateway.url, connector=aiohttp.TCPConnector(limit=0))
    return await stack.enter_async_context(session)


async def _storm(
    traffic: Traffic,
    harm: Faults,
    enemy: hostile.HostileTenant,
    replies: int,
    faults: int,
    dice: random.Random,
) -> Counter[str]:
    parts = {kind: part for part, kinds in harm.by_part.items() for kind in kinds}
    kinds = schedule(list(parts), faults, dice)
    attacks = plan_attacks(list(enemy.attacks), faults)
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
            for name in attacks.get(number, ()):
                tasks.create_task(enemy.attack(name))
                await asyncio.sleep(0.2)  # so that the batch meets the attack's jobs
            batch = [traffic.start(tasks, dice) for _ in range(size)]
            await until(
                lambda batch=batch: any(chat.has_begun or chat not in traffic.open for chat in batch),
                deadline=2 * HANGING_AFTER,
            )
            await asyncio.sleep(dice.uniform(0, PIECES * TOKEN_DELAY / 2))
            latest[part] = tasks.create_task(harm.by_part[part][kind](fault_dice))
    return Counter(kinds)
