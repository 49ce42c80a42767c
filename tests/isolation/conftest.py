"""One fleet for all of these tests: a relay with a tokenizer and a gateway, each capped at 1 GiB."""

import asyncio
import itertools
import json
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import aiohttp
import psutil
import pytest_asyncio

from harness.chaos.faults import cap_memory
from harness.chaos.readers import key_of
from harness.fleet import Fleet
from harness.gateway import HI, events_of, gateway_process
from harness.models import SMOLLM
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer
from harness.waiting import SECOND, soon, until

CHATS = "/v1/chat/completions"
CONTEXT = 2**17
TENANTS = {"hostile": "", "capped": "max_open = 1\n", "neighbour": ""}


class Site:
    """The fleet, as its tenants and its operator see it. Jobs for the model `cold` have no worker."""

    async def start(self, stack, folder):
        self.redis = stack.enter_context(RedisServer())
        self.server = TgiServer(
            generate=lambda *_: itertools.repeat(" word"),
            token_delay=0.1,
            max_input_tokens=CONTEXT - 1,
            max_total_tokens=CONTEXT,
        )
        await stack.enter_async_context(self.server)
        self.fleet = await stack.enter_async_context(Fleet(self.redis.url))
        keys = folder / "keys.toml"
        keys.write_text(
            "".join(f'[[keys]]\nkey = "{key_of(it)}"\ntenant = "{it}"\n{TENANTS[it]}' for it in TENANTS)
        )
        self.gateway = await stack.enter_async_context(
            gateway_process(self.redis, keys_file=keys, queue="cold", max_waiting=64, model=self.fleet.model)
        )
        self.relay = await self.fleet.start(
            backend="tgi", backend_url=self.server.url, tokenizer=SMOLLM, retry_timeout=1
        )
        cap_memory(self.gateway)
        cap_memory(self.relay)
        session = aiohttp.ClientSession(self.gateway.url, connector=aiohttp.TCPConnector(limit=0))
        self.http = await stack.enter_async_context(session)

    def request(self, tenant, method, route, body=None):
        """`body` may be JSON's bytes already."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        payload = data and aiohttp.BytesPayload(data, content_type="application/json")
        headers = {"Authorization": f"Bearer {key_of(tenant)}"}
        return self.http.request(method, route, data=payload, headers=headers)

    async def ask(self, tenant, body, route=CHATS, method="POST"):
        """A response's status and JSON."""

        async def exchange():
            async with self.request(tenant, method, route, body) as response:
                return response.status, await response.json()

        return await soon(exchange())

    @contextmanager
    def costing_at_most(self, seconds=1):
        """Neither the gateway nor the relay may use more CPU time than this during the block.

        The seconds are for an idle host. On a busy one, shared cores and caches make the same work take twice
        the CPU time, so the check has room for that. `pytest -s` shows what was used.
        """

        def used():
            return [sum(psutil.Process(it.pid).cpu_times()[:2]) for it in (self.gateway, self.relay)]

        before = used()
        yield
        costs = [round(now - then, 2) for now, then in zip(used(), before, strict=True)]
        print(f"CPU seconds of the gateway and the relay: {costs}")
        assert max(costs) < 2.5 * seconds * SECOND

    @asynccontextmanager
    async def beside_a_neighbour(self):
        """Another tenant's stream has to last through the block unharmed, and its next chat be answered."""
        events = []

        async def read():
            async with self.request("neighbour", "POST", CHATS, {"messages": HI, "stream": True}) as response:
                async for _, event in events_of(response):
                    events.append(event)

        reading = asyncio.create_task(read())
        try:
            await until(lambda: events)
            stream = self.server.requests[-1]
            yield
            so_far = len(events)
            assert (await self.ask("neighbour", {"messages": HI, "max_tokens": 1}))[0] == 200
            await until(lambda: len(events) > so_far)
            assert stream.open, "The neighbour's reply was interrupted."
            assert {event["choices"][0]["delta"]["content"] for event in events} == {" word"}
        finally:
            reading.cancel()
            await asyncio.wait([reading])

    def stored_bytes(self):
        return sum(self.redis.call("MEMORY USAGE", key, "SAMPLES", 0) or 0 for key in self.redis.keys("*"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(tmp_path_factory):
    async with AsyncExitStack() as stack:
        site = Site()
        await site.start(stack, tmp_path_factory.mktemp("site"))
        yield site
