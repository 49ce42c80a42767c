"""Leases, fencing and the blame for a worker's death."""

import asyncio

import pytest

from harness.waiting import SECOND, soon, until
from tests.support.queues import claim, claims_nothing, events_of, finish, say, text_of
from worker.coordinators.base import Interruption
from worker.errors import FatalError, JobLost, ReplyFailed


def renewals_held_up(worker):
    """To Redis, a worker that keeps its connections and renews nothing is frozen."""
    return worker._lease_lock


async def test_job_that_outlasts_the_lease_runs_once(here):
    lease = 0.3 * SECOND
    first, reply = await here.worker(lease=lease), await here.submit()
    job = await claim(first)
    rival = here.start((await here.worker(lease=lease)).claim())
    await asyncio.wait([rival], timeout=5 * lease)
    assert not rival.done()
    await finish(job, "once")
    assert (await soon(reply.result())).text == "once"


async def test_worker_that_lost_its_lease_writes_nothing(here):
    sleeper, reply = await here.worker(lease=0.2), await here.submit()
    job = await claim(sleeper)
    await say(job, "a")
    async with renewals_held_up(sleeper):
        heir = await claim(await here.worker())
        with pytest.raises(JobLost):
            await say(job, "stale")
    assert await job.interrupted() is Interruption.LOST
    await say(heir, "b")
    await finish(heir)
    assert text_of(await events_of(reply)) == "ab"


async def test_silent_worker_learns_that_it_lost_its_lease(here, logs):
    sleeper, reply = await here.worker(lease=0.2), await here.submit()
    job = await claim(sleeper)
    async with renewals_held_up(sleeper):
        await claim(await here.worker())
    assert await soon(job.interrupted()) is Interruption.LOST
    assert [line.record["extra"] for line in logs if "no longer" in line] == [{"reply_id": reply.id}]


async def test_killed_workers_keys_expire_with_its_lease(here, monkeypatch):
    monkeypatch.setattr("worker.coordinators.redis.coordinator.LISTING_LIFETIME", 0.2)
    await here.kill(await here.worker(lease=0.2))
    await until(lambda: here.redis.keys() == [])


async def test_claim_cancelled_at_any_point_loses_no_job(here):
    worker = await here.worker()
    replies = [await here.submit() for _ in range(40)]
    jobs = []
    for turns in range(40):
        claiming = asyncio.create_task(worker.claim())
        for _ in range(turns):
            await asyncio.sleep(0)
        claiming.cancel()
        await asyncio.wait([claiming])
        jobs += [] if claiming.cancelled() else [claiming.result()]
    while len(jobs) < len(replies):
        jobs.append(await claim(worker))
    assert sorted(job.request.id for job in jobs) == sorted(reply.id for reply in replies)
    await asyncio.gather(*map(finish, jobs))


async def test_job_that_kills_workers_is_given_up_and_its_neighbours_survive(here, logs):
    innocents = [await here.submit() for _ in range(3)]
    poison = await here.submit("poison")
    innocents += [await here.submit() for _ in range(3)]
    ending = asyncio.gather(*(reply.result() for reply in (*innocents, poison)), return_exceptions=True)
    deaths = 0
    worker = await here.worker()
    while not ending.done():
        # Take all that the worker will hold, so that the poison has as much company as it can.
        jobs = []
        while (await asyncio.wait([claiming := here.start(worker.claim())], timeout=0.05))[0]:
            jobs.append(claiming.result())
        claiming.cancel()
        if any(job.request.input == "poison" for job in jobs):
            await asyncio.gather(*(say(job, "progress") for job in jobs))
            await here.stop(worker, FatalError())
            deaths, worker = deaths + 1, await here.worker()
            assert deaths <= 6
        else:
            await asyncio.gather(*(finish(job, "fine") for job in jobs))

    *results, failure = ending.result()
    assert [result.text for result in results] == ["fine"] * 6
    assert isinstance(failure, ReplyFailed)
    assert (failure.code, failure.retryable) == ("poison_job", False)
    assert (await here.status()).poisoned == [poison.id]
    assert [line.record["extra"] for line in logs if line.startswith("ERROR")] == [{"reply_id": poison.id}]
    await here.stop(worker)
    assert [(status.model, status.poisoned) for status in await here.client.status()] == [
        (here.model, [poison.id])
    ]
    await here.client.delete(poison.id)
    assert await here.client.status() == []


async def test_drains_never_count_against_a_job(here):
    reply = await here.submit()
    for _ in range(10):
        worker = await here.worker()
        await claim(worker)
        await here.stop(worker)
    await finish(await claim(await here.worker()), "fine")
    assert (await soon(reply.result())).text == "fine"


async def test_suspect_goes_only_to_a_worker_with_its_tools(here):
    await here.submit(plugins=["clock"])
    for _ in range(2):
        worker = await here.worker(tools=["clock"])
        await claim(worker)
        await here.stop(worker, FatalError())
    assert "suspects" in here.key_names()
    assert await claims_nothing(await here.worker())
    assert await claim(await here.worker(tools=["clock"]))
