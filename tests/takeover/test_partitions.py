"""Real workers and a gateway on a cluster of three masters, with six partitions."""

import asyncio
import re
from contextlib import AsyncExitStack

import aiohttp
import pytest

from harness.fleet import MODEL, Fleet
from harness.gateway import HI, gateway_process
from harness.processes import run_to_end
from harness.redis_servers import RedisCluster
from harness.waiting import DEADLINE, soon
from tests.compatibility import release
from tests.compatibility.release import with_released_client
from worker.queue.layout import Queue
from worker.queue.partitions import spread

MAX_SHARE = 0.45
FIRST = Queue.of_model(MODEL)
LOREM = {
    "backend": "lorem",
    "backend_option": "delay=0.01",
    "concurrency": 32,
    "lease": DEADLINE,
    "partitions": 6,
}


class Site:
    """A cluster, two workers and a gateway."""

    async def start(self, stack):
        self.redis = stack.enter_context(RedisCluster("cluster-require-full-coverage no"))
        self.fleet = await stack.enter_async_context(Fleet(self.redis.url, **LOREM))
        await asyncio.gather(self.fleet.start(), self.fleet.start())
        self.gateway = await stack.enter_async_context(gateway_process(self.redis))
        self.session = await stack.enter_async_context(aiohttp.ClientSession(self.gateway.url))

    async def post(self, path, **body):
        async with self.session.post(path, json={"model": MODEL, **body}) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def chat(self):
        return await self.post("/v1/chat/completions", messages=HI, max_tokens=20)

    async def thread(self):
        """A stored response, read again and continued."""
        first = await self.post("/v1/responses", input="Hi", max_output_tokens=16)
        second = await self.post(
            "/v1/responses", input="More", previous_response_id=first["id"], max_output_tokens=16
        )
        async with self.session.get(f"/v1/responses/{second['id']}/input_items") as response:
            assert len((await response.json())["data"]) == 3


@pytest.fixture
async def site():
    async with AsyncExitStack() as stack:
        site = Site()
        await site.start(stack)
        yield site


def commands_run(server):
    """Those inside scripts count too."""
    return sum(stats["calls"] for stats in server.info("commandstats").values())


async def test_the_shards_share_the_work_and_the_loss_of_one_stops_no_new_request(site):
    for server in site.redis.servers:
        server.call("CONFIG RESETSTAT")
    await asyncio.gather(*(site.chat() for _ in range(96)), *(site.thread() for _ in range(6)))
    counts = [commands_run(server) for server in site.redis.servers]
    assert max(counts) <= MAX_SHARE * sum(counts), counts
    assert all(server.keys("*:turn:*") for server in site.redis.servers)

    status = await run_to_end("status", coordinator=site.redis.url)
    assert re.findall(r"jobs key  (\S+)", status.stdout) == [it.prefix + "jobs" for it in spread(FIRST, 6)]

    site.redis.holder_of(FIRST.slot).kill()
    lost_id = FIRST.new_reply_id("default", None)
    # These take more places than the gateway has for its calls to Redis.
    stuck = [asyncio.ensure_future(site.session.get(f"/v1/replies/{lost_id}")) for _ in range(30)]
    try:
        await soon(asyncio.gather(*(site.chat() for _ in range(12)), *(site.thread() for _ in range(6))))
    finally:
        for request in stuck:
            request.cancel()
    async with site.session.get("/v1/models") as response:
        assert [model["id"] for model in (await response.json())["data"]] == [MODEL]
    async with site.session.get("/metrics") as response:
        metrics = await response.text()
    assert f'queue_partitions_down{{model="{MODEL}"}} 2.0' in metrics
    assert f'queue_ready_workers{{model="{MODEL}"}} 2.0' in metrics


async def test_the_released_client_and_gateway_go_on_working_and_share_idempotency_keys(site):
    client = site.fleet.client
    ours = await site.fleet.submit("Hi", idempotency_key="new first", max_new_tokens=4)
    spread_out = [await site.fleet.submit("Hi", max_new_tokens=4) for _ in range(6)]
    program = """
        async def submit(**options):
            reply = await client.submit("Hi", model=given["model"], max_new_tokens=4, **options)
            return reply.id, (await reply.result()).text
        followed = [(await client.follow(id).result()).text for id in given["ids"]]
        keyed = [await submit(idempotency_key=key) for key in ("new first", "old first")]
        return followed, keyed, await submit(), await client.models()
    """
    given = {"model": MODEL, "ids": [reply.id for reply in spread_out]}
    followed, keyed, (_, plain), models = await with_released_client(site.redis.url, program, given)
    theirs = await site.fleet.submit("Hi", idempotency_key="old first", max_new_tokens=4)
    assert keyed == [[reply.id, (await reply.result()).text] for reply in (ours, theirs)]
    assert followed == [(await reply.result()).text for reply in spread_out]
    assert (bool(plain), models) == (True, [MODEL])
    assert len((await client.finished_page("default")).replies) == 9

    async with (
        gateway_process(site.redis, env=release.environment()) as old,
        aiohttp.ClientSession() as session,
    ):
        body = {"model": MODEL, "messages": HI, "max_tokens": 4}
        async with session.post(f"{old.url}/v1/chat/completions", json=body) as response:
            assert (await response.json())["choices"][0]["message"]["content"]
