"""Requests wait through an outage of a model's servers until every worker has given up on its own."""

from harness.waiting import soon, until
from tests.gateway.rig import CHAT, MODEL
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.gateway import outages


async def test_a_request_waits_while_any_worker_still_expects_its_backend(rig, monkeypatch):
    checks, check = [], outages.OutageWatch._check

    async def counted(watch):
        checks.append(await check(watch))

    async def one_has_given_up():
        [queue] = await rig.client.status([MODEL])
        return sum(worker.backend_is_gone for worker in queue.workers) == 1

    monkeypatch.setattr(outages, "CHECK_INTERVAL", 0.01)
    monkeypatch.setattr(outages.OutageWatch, "_check", counted)
    async with RedisCoordinator(rig.redis.url, model=MODEL, retry_timeout=0) as hopeless:
        hopeless.pause()
        rig.worker.pause()
        await until(one_has_given_up)
        asking = rig.start(rig.ask("POST", "/v1/chat/completions", CHAT))
        await until(lambda: len(checks) > 2 or asking.done())
        assert not asking.done()

        rig.worker._retry_timeout = 0
        answer = await soon(asking)
    assert (answer.status, answer.json["error"]["code"]) == (503, "backend_unavailable")
    assert await rig.open_jobs(MODEL) == 0
