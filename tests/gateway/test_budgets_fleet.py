"""Budgets, with real gateway and worker processes."""

import asyncio
import signal
from collections import Counter

import aiohttp
import pytest

from harness import processes
from harness.gateway import HI, gateway_process
from harness.redis_servers import RedisCluster
from harness.waiting import DEADLINE, until
from tests.compatibility import release
from tests.gateway.rig import CHAT, bearer, key
from worker import Client

ACME, RIVAL = key("acme"), key("rival")
MODEL = "filler"
LOREM = {"served_name": MODEL, "backend": "lorem", "backend_option": ["delay=0", "words=1000"]}
BODY = {"model": MODEL, "messages": HI}


def entry(api_key, limits=""):
    return f'[[keys]]\nkey = "{api_key.key}"\ntenant = "{api_key.tenant}"\n{limits}\n'


@pytest.fixture
def keys_file(tmp_path):
    return tmp_path / "keys.toml"


async def use_at(url):
    async with aiohttp.ClientSession(url, headers=bearer(ACME)) as http, http.get("/v1/usage") as response:
        return (await response.json())["usage"]


async def test_a_burst_through_two_gateways_generates_no_token_beyond_the_budget(keys_file):
    budget = 3000
    keys_file.write_text(entry(ACME, f"tokens_per_day = {budget}"))
    requests = [
        ("/v1/chat/completions", BODY | {"max_tokens": 60}),
        ("/v1/chat/completions", BODY | {"max_tokens": 30, "n": 2, "stream": True}),
        ("/v1/messages", BODY | {"max_tokens": 60}),
        ("/v1/responses", {"model": MODEL, "input": "Hi", "max_output_tokens": 60, "background": True}),
        ("/v1/replies", BODY),
    ]
    with RedisCluster() as redis:
        async with (
            processes.worker(wait=False, coordinator=redis.url, concurrency=64, partitions=6, **LOREM),
            gateway_process(redis, keys_file=keys_file, queue=MODEL) as one,
            gateway_process(redis, keys_file=keys_file, queue=MODEL) as other,
            aiohttp.ClientSession(headers=bearer(ACME), connector=aiohttp.TCPConnector(limit=0)) as http,
            Client(redis.url, timeout=DEADLINE) as client,
        ):
            await until(client.models, deadline=processes.START_DEADLINE)

            async def ask(number):
                route, body = requests[number % len(requests)]
                async with http.post((one, other)[number % 2].url + route, json=body) as response:
                    await response.read()
                    return "taken" if response.ok else response.status

            outcomes = Counter(await asyncio.gather(*map(ask, range(200))))
            # No request and no report asks for this, so it shows that sweeps settle what nobody reads.
            await until(lambda: not redis.keys("*:reservations:*") and not redis.keys("*:due"))
            finals = [it.final for it in (await client.finished_page("acme", limit=400)).replies]
            [queue], use = await client.status([MODEL]), await use_at(one.url)

    late = outcomes.pop(503, 0) + outcomes.pop(529, 0)  # On a busy machine, Redis may not answer in time.
    assert outcomes.keys() == {"taken", 429}
    assert queue.tokens >= sum(final.usage.completion_tokens for final in finals) > 0
    total = sum(final.usage.prompt_tokens + final.usage.completion_tokens for final in finals)
    assert budget / 3 < total <= budget
    assert queue.tokens <= budget
    assert 0 <= use["day"]["requests"] - outcomes["taken"] <= late
    assert use["day"]["total_tokens"] == total
    assert (use["open_replies"], use["reserved_tokens"]) == (0, 0)


async def test_a_reply_is_charged_when_its_gateway_is_dead_and_a_released_worker_ends_it(rig, keys_file):
    environment = release.environment()
    keys_file.write_text(entry(ACME, "tokens_per_day = 1000"))
    async with gateway_process(rig.redis, keys_file=keys_file, queue=MODEL) as gateway:
        rig.url = gateway.url
        created = await rig.ask("POST", "/v1/replies", BODY | {"max_tokens": 20}, headers=bearer(ACME))
    async with processes.worker(coordinator=rig.redis.url, env=environment, **LOREM) as worker:
        final = await rig.client.follow(created.json["id"]).result()
        release.assert_runs_the_release(worker)
    assert rig.redis.keys("*:reservations:*")

    await rig.new_gateway(keys=[ACME])
    await until(lambda: not rig.redis.keys("*:reservations:*"))
    day = (await use_at(rig.url))["day"]
    assert (day["prompt_tokens"], day["completion_tokens"]) == (final.usage.prompt_tokens or 0, 20)


async def test_sighup_reads_the_keys_again_and_a_broken_file_changes_nothing(rig, keys_file):
    async def statuses(*keys):
        return [(await rig.ask("POST", "/v1/replies", CHAT, headers=bearer(it))).status for it in keys]

    async def reload(text, words):
        keys_file.unlink() if text is None else keys_file.write_text(text)
        gateway.signal(signal.SIGHUP)
        await gateway.says(words)

    keys_file.write_text(entry(ACME))
    async with gateway_process(rig.redis, keys_file=keys_file) as gateway:
        rig.url = gateway.url
        assert await statuses(ACME, RIVAL) == [201, 401]
        await until(lambda: rig.redis.keys("*:use:*"))
        await reload(entry(ACME, "requests_per_minute = 2") + entry(RIVAL), "Keys in force: 2")
        assert await statuses(ACME, ACME, RIVAL) == [201, 429, 201]

        await reload(entry(RIVAL)[:-4], "not valid TOML.* stay in force")
        await reload("", "has no keys.* stay in force")
        await reload(None, "Cannot read.* stay in force")
        assert await statuses(ACME, RIVAL, key("stranger")) == [429, 201, 401]

        await reload(entry(RIVAL), "Keys in force: 1")
        assert await statuses(ACME, RIVAL) == [401, 201]
        assert RIVAL.key not in gateway.log
