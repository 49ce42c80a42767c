"""Redis holds a request's secrets while its reply is open, and no longer."""

import asyncio

import pytest

from harness.gateway import HI
from harness.redis_servers import RedisServer
from harness.waiting import DEADLINE, soon, until
from tests.compatibility import release
from tests.support.queues import QueueRig, claim, events_of, finish, say
from tests.support.replies import Weather
from tests.support.stored import keys_with
from worker.errors import BackendError, InvalidRequest
from worker.protocol.state import ReplyState
from worker.queue.store import QueueStore
from worker.testing.scripted import ScriptedBackend, call

TOKEN = "tok-4f9a1c77"
SECRETS = {"bank": TOKEN, "odd": 'é\x00"\\🙂'}


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def site(redis):
    redis.call("FLUSHALL")
    async with QueueRig(redis) as site:
        yield site


async def test_secrets_reach_each_worker_that_holds_the_job(anywhere):
    await anywhere.submit(secrets=SECRETS)
    first = await anywhere.worker()
    job = await claim(first)
    await say(job, "Hi")
    await anywhere.stop(first)
    heir = await claim(await anywhere.worker())
    assert (job.request.secrets, heir.request.secrets, len(heir.history)) == (SECRETS, SECRETS, 1)


@pytest.mark.parametrize("how", ["success", InvalidRequest, BackendError, "cancel", "delete"])
async def test_they_leave_redis_when_a_running_reply_ends(site, how):
    reply, job = await site.running(secrets=SECRETS, idempotency_key="k")
    assert keys_with(TOKEN, site.redis) == [site.queue.reply_keys(reply.id)[0]]
    if how == "success":
        await finish(job)
    elif isinstance(how, str):
        await getattr(site.client, how)(reply.id)
    else:
        await soon(job.commit(ReplyState(reply.id).failure(how("No."))))
    assert keys_with(TOKEN, site.redis) == []


@pytest.mark.parametrize("verdict", ["cancelled", "expired", "poison", "lost", "unavailable"])
async def test_they_leave_redis_when_the_queue_ends_a_waiting_reply(site, verdict):
    reply = await site.submit(secrets=SECRETS, deadline=DEADLINE)
    await QueueStore(site.client._servers, site.queue).end(reply.id, verdict)
    assert keys_with(TOKEN, site.redis) == []


@pytest.mark.parametrize("verdict", ["cancelled", "expired", "delete"])
async def test_they_stay_through_a_pause_and_leave_if_the_reply_ends_in_it(site, verdict):
    tool = Weather()
    tool.configure(approval=True)
    await site.runner(
        ScriptedBackend(call("weather", city="Oslo")), concurrency=1, tools=["weather"], toolbox=tool
    )
    reply = await site.submit(HI, plugins=["weather"], secrets=SECRETS)

    async def is_paused():
        return (await reply.info()).state == "paused"

    await until(is_paused)
    assert keys_with(TOKEN, site.redis) == [site.queue.reply_keys(reply.id)[0]]
    await QueueStore(site.client._servers, site.queue).end(reply.id, verdict)
    assert keys_with(TOKEN, site.redis) == []


async def test_each_copy_has_them_until_it_ends(site):
    first, second = await site.client.submit_copies("Hi", model=site.model, copies=2, secrets=SECRETS)
    await site.client.cancel(first.id)
    job = await claim(await site.worker())
    assert (job.request.id, job.request.secrets) == (second.id, SECRETS)
    await finish(job)
    assert keys_with(TOKEN, site.redis) == []


async def test_a_repeat_with_a_fresh_token_is_the_same_request_and_stores_nothing(site):
    reply, job = await site.running(secrets=SECRETS, idempotency_key="k")
    await finish(job)
    assert (await site.submit(secrets={"bank": f"{TOKEN}-2"}, idempotency_key="k")).id == reply.id
    assert keys_with(TOKEN, site.redis) == []


async def test_a_submit_that_is_taken_back_leaves_none(site, monkeypatch):
    submit, arrived = QueueStore.submit, asyncio.Event()

    async def unanswered(*arguments):
        await submit(*arguments)
        arrived.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(QueueStore, "submit", unanswered)
    submitting = site.start(site.submit(secrets=SECRETS))
    await soon(arrived.wait())
    assert keys_with(TOKEN, site.redis)
    submitting.cancel()
    await until(lambda: not keys_with(TOKEN, site.redis))


async def test_a_reader_removes_those_of_a_reply_that_the_last_release_ended(site):
    reply = await site.submit(secrets=SECRETS)
    await release.with_released_client(site.redis.url, "await client.cancel(given)", reply.id)
    assert (await events_of(reply))[-1].finish_reason == "cancelled"
    assert keys_with(TOKEN, site.redis) == []
