"""Order, routing and load, on one real server."""

import asyncio
import itertools
import random

import pytest

from harness.waiting import SECOND, soon, until
from tests.support.queues import claim, claims_nothing, events_of, finish, say, text_of, token
from worker.coordinators.base import Interruption, Slots
from worker.coordinators.redis import writer
from worker.errors import InvalidRequest, ReplyFailed, UnknownTool
from worker.protocol import ReasoningResponse


async def submit_many(site, options):
    replies = []
    for start in range(0, len(options), 50):
        replies += await asyncio.gather(*(site.submit(**each) for each in options[start : start + 50]))
    return replies


def commands_run(redis):
    return redis.info("stats")["total_commands_processed"]


async def test_ten_thousand_jobs_of_one_tenant_delay_another_by_one_turn(here):
    await submit_many(here, [{"tenant": "bulk"}] * 10_000)
    worker = await here.worker()
    for _ in range(20):
        await finish(await claim(worker))
    small = await here.submit(tenant="small")
    assert await small.position() == 1
    assert [(await claim(worker)).request.tenant for _ in range(3)] == ["bulk", "small", "bulk"]
    assert here.redis.call("HLEN", (await here.status()).jobs_key) == 10_000 - 20 + 1


async def test_tenant_that_comes_late_gets_turns_but_no_arrears(here):
    await submit_many(here, [{"tenant": "a"}] * 10)
    worker = await here.worker()
    for _ in range(5):
        await claim(worker)
    await submit_many(here, [{"tenant": "b"}] * 3)
    assert "".join([(await claim(worker)).request.tenant for _ in range(8)]) == "abababaa"


@pytest.mark.parametrize("seed", range(3))
async def test_worker_always_gets_the_first_job_in_line_that_it_can_run(here, seed):
    draw = random.Random(seed)
    needs, replies = {}, []
    for _ in range(60):
        tools = draw.sample("abcd", draw.randrange(4))
        replies.append(
            await here.submit(plugins=tools, tenant=draw.choice("xyz"), priority=draw.randrange(2))
        )
        needs[replies[-1].id] = set(tools)
    places = {reply.id: await reply.position() for reply in replies}
    line = sorted(places, key=places.get)
    workers = {tools: await here.worker(tools=list(tools)) for tools in ("", "a", "bc", "acd", "abcd")}
    while line:
        tools = draw.choice(list(workers))
        if expected := next((reply_id for reply_id in line if needs[reply_id] <= set(tools)), None):
            job = await claim(workers[tools])
            assert job.request.id == expected
            line.remove(expected)
            await finish(job)
        else:
            assert await claims_nothing(workers[tools])
    assert not {"jobs", "waiting", "lines", "turns", "tenants", "held"} & set(here.key_names())


async def test_jobs_that_a_worker_cannot_run_do_not_slow_its_claims(here):
    combinations = itertools.combinations("abcdefghijklm", 5)
    await submit_many(here, [{"plugins": list(tools)} for tools in itertools.islice(combinations, 1000)])
    plain, worker = await here.submit(), await here.worker()
    before = commands_run(here.redis)
    assert (await claim(worker)).request.id == plain.id
    assert commands_run(here.redis) - before < 200


async def test_each_job_wakes_one_worker_and_the_least_busy(here, monkeypatch):
    monkeypatch.setattr("worker.coordinators.redis.coordinator.HEARTBEAT_INTERVAL", 3600)
    workers = [await here.worker(lease=3600) for _ in range(10)]
    jobs = {worker: [] for worker in workers}

    async def serve(worker):
        while True:
            jobs[worker].append(await worker.claim())

    def all_idle():
        return here.redis.call("ZCARD", here.queue.prefix + "idle") == len(workers)

    serving = here.start(asyncio.gather(*map(serve, workers)))
    await until(all_idle)
    here.redis.call("CONFIG RESETSTAT")
    for count in range(1, 21):
        await here.submit()
        await until(lambda count=count: sum(map(len, jobs.values())) == count and all_idle())
    assert [len(held) for held in jobs.values()] == [2] * 10
    assert here.redis.info("commandstats")["cmdstat_evalsha"]["calls"] < 20 * len(workers)
    serving.cancel()
    await asyncio.wait([serving])


async def test_job_is_taken_though_the_worker_that_was_called_never_comes(here):
    absent, busy = await here.worker(), await here.worker()
    await here.submit()
    await claim(busy)
    assert await claims_nothing(absent)
    claiming = here.start(busy.claim())
    await until(lambda: here.redis.call("ZCARD", here.queue.prefix + "idle") == 2)
    reply = await here.submit()
    assert (await soon(claiming)).request.id == reply.id


async def test_tools_that_no_one_worker_has_together_are_refused(here):
    await here.worker(tools=["a"])
    await here.worker(tools=["b"])
    with pytest.raises(UnknownTool, match="no one worker"):
        await here.submit(plugins=["a", "b"])
    assert (await here.status()).waiting == 0


async def test_job_says_how_long_it_waited(here):
    clock = asyncio.get_running_loop().time
    started = clock()
    await here.submit()
    await asyncio.sleep(0.1)
    worker = await here.worker()
    job = await claim(worker)
    assert 0.099 <= job.waited <= clock() - started + 0.002
    started = clock()
    await job.release()
    assert (await claim(worker)).waited <= clock() - started + 0.002


async def test_deadline_interrupts_a_running_job(here):
    worker = await here.worker()
    await here.submit(deadline=0.5 * SECOND)
    assert await soon((await claim(worker)).interrupted()) is Interruption.EXPIRED


async def test_deadline_ends_a_reply_that_no_worker_takes(here):
    with pytest.raises(ReplyFailed) as failure:
        await soon((await here.submit(deadline=0.1)).result())
    assert failure.value.code == "deadline_exceeded"
    assert (await here.status()).waiting == 0


async def test_paused_worker_claims_nothing_until_it_resumes(here):
    worker = await here.worker()
    worker.pause()
    reply = await here.submit()
    assert await claims_nothing(worker)
    claiming = here.start(worker.claim())
    worker.resume()
    assert (await soon(claiming)).request.id == reply.id


async def test_paused_worker_keeps_its_job_and_learns_when_a_peer_is_ready(here):
    worker, reply = await here.worker(), await here.submit()
    job = await claim(worker)
    worker.pause()

    async def is_seen_paused():
        return (await here.status()).workers[0].activity == "paused"

    await until(is_seen_paused)
    await say(job, "still mine")
    assert not worker.peer_is_ready
    peer = await here.worker()
    await until(lambda: worker.peer_is_ready)
    await job.release()
    assert (await claim(peer)).request.id == reply.id


@pytest.mark.parametrize(
    ("payload", "named"),
    [
        (b"\xff not json", "Invalid JSON"),
        (b'{"id": "x", "input": "Hi", "parameters": {"sampling_parameters": {"top_p": 7}}}', "top_p"),
        (b'{"id": "x", "input": "Hi", "from_the_future": 1}', "from_the_future"),
    ],
)
async def test_unparseable_job_fails_alone_and_names_the_field(here, payload, named):
    bad, good = await here.submit(), await here.submit()
    here.redis.call("HSET", here.queue.reply_keys(bad.id)[0], "request", payload)
    assert (await claim(await here.worker())).request.id == good.id
    with pytest.raises(ReplyFailed, match=named) as failure:
        await soon(bad.result())
    assert failure.value.code == "invalid_request"
    feed = here.client.finished("store")
    assert (await soon(anext(feed))).final.code == "invalid_request"
    await feed.aclose()


async def test_one_client_follows_two_thousand_replies_over_few_connections(here):
    replies = await submit_many(here, [{}] * 2000)
    scripts_before = here.scripts_run()
    readers = [here.watch(reply) for reply in replies]
    await until(
        lambda: sum(len(reader._followers) for reader in here.client._resources.readers.values()) == 2000
    )
    assert here.scripts_run() - scripts_before < 200
    worker, slots, jobs = await here.worker(), Slots(2000), []
    while slots.used < 2000:
        jobs.append(await soon(worker.claim_within(slots)))
        slots.used += 1
    for job in jobs:
        await job.send(token(job, job.request.id))
    await until(lambda: all(reader.events for reader in readers))
    assert here.redis.info("clients")["connected_clients"] < 20  # the worker's included
    await asyncio.gather(*map(finish, jobs))
    await soon(asyncio.gather(*(reader.task for reader in readers)))
    assert [reader.text for reader in readers] == [reply.id for reply in replies]


async def test_slow_reader_misses_no_notice_and_holds_up_no_other(here, monkeypatch):
    monkeypatch.setattr("worker.queue.reader.SWEEP_INTERVAL", 3600)
    reply, job = await here.running()
    texts = [f"{number} " for number in range(300)]

    async def read_slowly(seed):
        draw, events = random.Random(seed), []
        async for event in reply:
            events.append(event)
            await asyncio.sleep(draw.choice((0, 0, 0.002)))
        return text_of(events)

    stalled = aiter(reply)
    readers = asyncio.gather(*map(read_slowly, range(8)))
    await say(job, "")
    await anext(stalled)
    for text in texts:
        await say(job, text)
    await finish(job)
    assert await soon(readers) == ["".join(texts)] * 8
    assert text_of(await events_of(stalled)) == "".join(texts)


async def test_first_reasoning_and_first_text_wait_for_no_timer(here, monkeypatch):
    monkeypatch.setattr(writer, "GATHER_TIME", 10**8)
    reply, job = await here.running()
    reader = here.watch(reply)
    await job.commit(token(job, ""))
    await job.send(ReasoningResponse(request_id=reply.id, text="Hm."))
    await until(lambda: any(event.type == "reasoning" for event in reader.events))
    await job.send(token(job, "a"))
    await reader.sees("a")
    await finish(job, "a")


@pytest.mark.parametrize(("wrong", "right"), [("max_tokens", "max_new_tokens"), ("prioritty", "priority")])
async def test_a_misspelt_option_gets_the_nearest_right_one(here, wrong, right):
    with pytest.raises(InvalidRequest, match=f"^{wrong}: there is no such option. Did you mean {right}"):
        await here.submit(**{wrong: 3})


async def test_a_worker_that_takes_the_only_job_is_listed_as_idle_by_that_claim(here, monkeypatch):
    monkeypatch.setattr("worker.coordinators.redis.coordinator.HEARTBEAT_INTERVAL", 3600)
    worker = await here.worker(lease=3600, concurrency=2)
    await here.submit()
    assert not await worker.fetch(Slots(2))
    assert here.redis.call("ZCARD", here.queue.prefix + "idle") == 1
    assert await until(worker.next_job)


async def test_a_new_reply_is_read_only_once_it_has_news_and_misses_none(here, monkeypatch):
    monkeypatch.setattr("worker.queue.reader.SWEEP_INTERVAL", 3600)
    worker, first = await here.worker(), await here.submit()
    await finish(await claim(worker))
    await soon(first.result())  # The client now has a reader.
    reader = await here.client._reader(first.id)

    # One ends before anybody follows it, and one is followed while it waits.
    ended = await here.submit()
    await finish(await claim(worker))
    await until(lambda: ended.id not in reader._silent)
    await soon(ended.result())
    waiting = await here.submit()
    following = here.start(waiting.result())
    await until(lambda: waiting.id in reader._followers)
    assert not any(follower.is_new for follower in reader._followers[waiting.id])
    await finish(await claim(worker))
    await soon(following)
