"""Paused replies among real processes: all of them restarted, and some of them of the last release."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest

from harness.chaos import plugin
from harness.fleet import MODEL, Fleet
from harness.gateway import gateway_process
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer
from harness.waiting import soon, until
from tests.compatibility import release
from tests.plugins.test_processes import asking_for, call_then_report, chatml_on
from tests.support.approvals import pause_of
from worker.errors import ReplyEnded
from worker.queue.layout import JOB_KEYS, Queue


class Shop:
    """A fleet with the chaos run's plugin, whose `refund` asks first, except under the last release."""

    async def open(self, stack, ledger):
        self.redis = stack.enter_context(RedisServer("appendfsync always", aof=True))
        server = await stack.enter_async_context(TgiServer(generate=call_then_report))
        tools = {"tools": f"shop={plugin.__file__}", "tool_option": f"shop.ledger={ledger}"}
        self.fleet = await stack.enter_async_context(Fleet(self.redis.url, **chatml_on(server), **tools))
        self.client, self._ledger = self.fleet.client, ledger
        ledger.touch()

    @property
    def runs(self):
        return self._ledger.read_text().splitlines()

    def submit(self, tool, name, **options):
        return self.fleet.submit(chat(tool, name), plugins=[tool], **options)

    async def paused(self, name, **options):
        reply = await self.submit("refund", name, **options)
        [request] = await pause_of(reply)
        return reply, request.call_id


def chat(tool, name):
    return [{"role": "user", "content": asking_for(tool, chat=name)}]


@pytest.fixture
async def shop(tmp_path):
    async with AsyncExitStack() as stack:
        shop = Shop()
        await shop.open(stack, tmp_path / "ledger")
        yield shop


async def test_a_pause_outlives_every_process_and_two_approvals_at_once_have_one_effect(shop):
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))

        async def start_all():
            return await asyncio.gather(
                shop.fleet.start(), stack.enter_async_context(gateway_process(shop.redis))
            )

        async def ask(method, route, body=None):
            async with http.request(method, gateway.url + route, json=body) as response:
                return await response.json()

        worker, gateway = await start_all()
        body = {"model": MODEL, "messages": chat("refund", "one"), "plugins": ["refund"]}
        reply = shop.client.follow((await ask("POST", "/v1/replies", body))["id"])
        await pause_of(reply)
        before = await ask("GET", f"/v1/replies/{reply.id}")

        await asyncio.gather(worker.kill(), gateway.kill())
        await asyncio.to_thread(shop.redis.restart)
        heir, gateway = await start_all()
        assert await ask("GET", f"/v1/replies/{reply.id}") == before
        assert (before["status"], shop.runs) == ("paused", [])

        [call_id] = [request["call_id"] for request in before["pending"]]
        over_http = ask("POST", f"/v1/replies/{reply.id}/calls/{call_id}", {"approve": True})
        await soon(asyncio.gather(over_http, shop.client.approve(reply.id, call_id)))
        final = await soon(reply.result())
    assert (final.text, final.worker) == ("Result: refund is done for one", heir.id)
    assert shop.runs == ["refund one"]


async def test_the_last_release_never_runs_a_call_that_needs_approval(shop):
    environment = release.environment()
    new = await shop.fleet.start()
    (kept, call_id), (followed, lost_id) = (
        await shop.paused("kept", deadline=3600),
        await shop.paused("followed"),
    )

    # Its clients cannot see a request, so their replies never pause. They leave those of others alone.
    body = """
        reply = await client.submit(given["chat"], model=given["model"], plugins=["refund"])
        await client.status()
        return (await anext(client.finished("saver"))).final.text
    """
    given = {"chat": chat("refund", "unseen"), "model": MODEL}
    assert "this chat cannot ask" in await release.with_released_client(shop.redis.url, body, given)

    old = await shop.fleet.start(env=environment)
    release.assert_runs_the_release(old)
    await new.kill()
    await until(lambda: shop.redis.call("HLEN", Queue.of_model(MODEL).prefix + "roster") == 1)
    await shop.client.approve(kept.id, call_id)
    fresh = await shop.submit("refund", "fresh", priority=100)
    plain = await soon((await shop.submit("order", "plain", priority=-100)).result())
    assert (plain.worker, shop.runs) == (old.id, ["order plain"])
    assert [(await reply.info()).state for reply in (kept, fresh, followed)] == [
        "waiting",
        "waiting",
        "paused",
    ]

    await shop.fleet.start()
    await shop.client.deny(fresh.id, (await pause_of(fresh))[0].call_id)
    await soon(asyncio.gather(kept.result(), fresh.result()))

    # Its clients skip the new events. They take a reply that is paused for lost, and end it.
    body = (
        "return [[getattr(event, 'code', event.type) async for event in client.follow(it)] for it in given]"
    )
    read, lost = await release.with_released_client(shop.redis.url, body, [kept.id, followed.id])
    assert [kind for kind in read if kind != "token"] == ["tool_call", "tool_result", "generated_text"]
    assert lost[-1] == "reply_lost"
    with pytest.raises(ReplyEnded):
        await shop.client.approve(followed.id, lost_id)
    assert shop.runs == ["order plain", "refund kept"]
    assert not {name.rpartition(":")[2] for name in shop.redis.keys("*")} & set(JOB_KEYS)
