"""A caller who waits on its connection hears at once that a model's servers are all down."""

import asyncio

import pytest

from harness.waiting import soon, until
from tests.gateway.rig import CHAT, MODEL
from worker.gateway import outages
from worker.queue.router import Router
from worker.queue.store import QueueStore

ROUTE = "/v1/chat/completions"


@pytest.fixture
def checked(monkeypatch):
    """Waits until the gateway has looked at the fleet twice more."""
    checks, check = [], outages.OutageWatch._check

    async def counted(*arguments):
        checks.append(await check(*arguments))

    async def twice():
        checks.clear()
        await until(lambda: len(checks) > 2)

    monkeypatch.setattr(outages, "CHECK_INTERVAL", 0.01)
    monkeypatch.setattr(outages.OutageWatch, "_check", counted)
    return twice


def assert_unavailable(answer):
    assert (answer.status, answer.json["error"]["code"]) == (503, "backend_unavailable")
    assert answer.headers["Retry-After"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_is_refused_without_being_queued(rig, stream):
    await rig.pause(rig.worker)
    answer = await rig.ask("POST", ROUTE, CHAT | {"stream": stream})
    assert_unavailable(answer)
    assert (await rig.client.finished_page("default")).replies == []


async def test_a_request_waits_until_the_last_worker_has_lost_its_backend(rig, checked):
    other = await rig.new_worker()
    await rig.pause(other)
    asking = rig.start(rig.ask("POST", ROUTE, CHAT))
    await checked()
    assert not asking.done()

    await rig.pause(rig.worker)
    assert_unavailable(await soon(asking))
    assert await rig.open_jobs(MODEL) == 0


async def test_the_request_that_finds_the_backend_dead_does_not_wait_for_the_retries(rig):
    asking, _ = await rig.begin(ROUTE, CHAT)
    await rig.pause(rig.worker)
    assert_unavailable(await soon(asking))


async def test_a_model_whose_shard_is_silent_delays_no_other_models_refusal(rig, monkeypatch):
    status_if_down, is_stuck = Router.status_if_down, asyncio.Event()

    async def silent_for_one(router, model):
        if model == "silent":
            is_stuck.set()
            await asyncio.Event().wait()
        return await status_if_down(router, model)

    monkeypatch.setattr(Router, "status_if_down", silent_for_one)
    await rig.new_gateway(queue=["silent"])
    rig.start(rig.ask("POST", ROUTE, CHAT | {"model": "silent"}))
    await soon(is_stuck.wait())
    asking, _ = await rig.begin(ROUTE, CHAT)
    await rig.pause(rig.worker)
    assert_unavailable(await soon(asking))


async def test_a_reply_that_begins_just_as_it_is_given_up_goes_on(rig, checked, monkeypatch):
    end, begun = QueueStore.end, []

    async def end_after_a_token(store, *arguments, **options):
        begun.append(await script.say("Hel"))
        await end(store, *arguments, **options)

    asking, script = await rig.begin(ROUTE, CHAT)
    monkeypatch.setattr(QueueStore, "end", end_after_a_token)
    await rig.pause(rig.worker)
    await until(lambda: begun)
    await checked()
    await script.end()
    assert (await soon(asking)).json["choices"][0]["message"]["content"] == "Hel"


async def test_a_reply_that_has_begun_waits_for_as_long_as_its_workers_expect_their_backend(rig, checked):
    asking, script = await rig.begin(ROUTE, CHAT)
    await script.say("Hel")
    await rig.pause(rig.worker)
    await checked()
    await script.job.release()
    await checked()
    assert not asking.done()

    rig.worker._retry_timeout = 0
    assert_unavailable(await soon(asking))


@pytest.mark.parametrize(
    ("route", "body"),
    [("/v1/replies", CHAT), ("/v1/responses", {"model": MODEL, "input": "Hi", "background": True})],
)
async def test_a_reply_that_outlives_its_request_waits(rig, route, body):
    await rig.pause(rig.worker)
    assert (await rig.ask("POST", route, body)).status < 300
    assert await rig.open_jobs() == 1


async def test_a_model_with_no_worker_yet_is_waited_for(rig, checked):
    await rig.new_gateway(queue=["asleep"])
    asking = rig.start(rig.ask("POST", ROUTE, CHAT | {"model": "asleep"}))
    await checked()
    script = await rig.claim(await rig.new_worker("asleep"))
    await script.end()
    assert (await asking).status == 200
