"""`max_wait` limits the time before a job first starts, and nothing after that."""

import pytest

from harness.gateway import HI
from harness.waiting import DEADLINE, soon, until
from worker import Client
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.errors import InvalidRequest, ReplyFailed
from worker.protocol import TokenResponse
from worker.queue.layout import Queue

MODEL, INSTANT = "m", 0.001


@pytest.fixture
async def client(redis):
    async with Client(redis.url, timeout=DEADLINE) as client:
        yield client


def worker_on(redis):
    return RedisCoordinator(redis.url, model=MODEL, concurrency=8, lease=DEADLINE)


async def assert_too_late(reply):
    with pytest.raises(ReplyFailed) as failure:
        await soon(reply.result())
    assert (failure.value.code, failure.value.retryable) == ("max_wait_exceeded", True)


async def let_pass(client, seconds):
    """Wait until Redis's clock has moved on by so much."""
    await assert_too_late(await client.submit(HI, model="other", max_wait=seconds))


async def test_a_late_job_never_starts_though_nobody_has_looked_at_it(redis, client):
    late = [await client.submit(HI, model=MODEL, max_wait=INSTANT) for _ in range(300)]
    patient = await client.submit(HI, model=MODEL, max_wait=DEADLINE, priority=-1)
    await let_pass(client, INSTANT)
    async with worker_on(redis) as worker:
        assert (await soon(worker.claim())).request.id == patient.id
    await assert_too_late(late[-1])


async def test_a_late_job_does_not_count_against_its_tenant(client):
    await client.submit(HI, model=MODEL, max_wait=INSTANT)
    await let_pass(client, INSTANT)
    reply = await client.submit(HI, model=MODEL, max_open=1)
    assert await reply.position() == 0


async def test_a_job_that_has_begun_may_wait_for_its_next_worker(redis, client):
    async with worker_on(redis) as worker:
        reply = await client.submit(HI, model=MODEL, max_wait=DEADLINE)
        job = await soon(worker.claim())
        await job.commit(TokenResponse(request_id=reply.id, text="Hel", token_id=1))

    async def waits():
        return (await reply.info()).state == "waiting"

    await until(waits)
    queue = Queue.of_model(MODEL)
    await client._servers.execute(queue, ("ZADD", queue.prefix + "start_by", 0, reply.id))
    assert await waits()


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "soon"])
async def test_a_bad_limit_is_refused_by_name(client, seconds):
    with pytest.raises(InvalidRequest) as refusal:
        await client.submit(HI, model=MODEL, max_wait=seconds)
    assert refusal.value.field == "max_wait"
