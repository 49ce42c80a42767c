"""One model over several partitions, with a real client and coordinators in this process."""

import asyncio
from collections import Counter
from contextlib import aclosing

import pytest

from harness.redis_servers import RedisCluster, RedisServer
from harness.waiting import DEADLINE, soon, until
from tests.support import approvals
from tests.support.queues import QueueRig, claim, events_of, finish, say
from tests.support.replies import services
from worker.client import router_of
from worker.coordinators.base import Interruption, Slots
from worker.coordinators.redis import partitioned
from worker.errors import (
    BackendUnavailable,
    IdempotencyConflict,
    QueueFull,
    QueueUnavailable,
    TooManyOpenReplies,
)
from worker.launch.coordinator import reach_redis
from worker.queue import directory, finished
from worker.queue.layout import DIRECTORY, Queue
from worker.queue.partition_store import PartitionStore
from worker.queue.partitions import spread
from worker.reply.runner import Runner
from worker.settings import Settings


@pytest.fixture(autouse=True)
def timings_that_suit_any_machine(monkeypatch):
    monkeypatch.setattr(partitioned, "LISTING_INTERVAL", 0.05)
    monkeypatch.setattr(finished, "MAX_DIRECTORY_AGE", 0.05)
    monkeypatch.setattr("worker.queue.router.MAX_LOOKUP_WAIT", DEADLINE)
    monkeypatch.setattr(partitioned, "LISTING_LIFETIME", DEADLINE)
    monkeypatch.setattr("worker.queue.router.TICKET_LIFETIME", DEADLINE)


@pytest.fixture(scope="module")
def cluster():
    # With `everysec`, a busy disk makes Redis put off its writes, and a kill then loses some.
    with RedisCluster("cluster-require-full-coverage no", "appendfsync no", aof=True) as redis:
        yield redis


@pytest.fixture
async def rig(cluster):
    async with QueueRig(cluster) as harness:
        yield harness


def queue_of(reply_or_job):
    return Queue.of_reply(getattr(reply_or_job, "request", reply_or_job).id)


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


async def fill(worker, slots):
    """Claim as a runner does, until the slots are full."""
    jobs = []
    while slots.used < slots.size:
        jobs.append(await soon(worker.claim_within(slots)))
        slots.used += 1
    return jobs


async def first_finished(feed, count):
    async with aclosing(feed):
        return {(await soon(anext(feed))).id for _ in range(count)}


async def retire(rig, size):
    """Make the directory say that the last worker of this size left an hour ago."""
    for copy in spread(DIRECTORY, directory.COPIES):
        server = rig.redis.holder_of(copy.slot)
        server.call("ZINCRBY", copy.prefix + "partitions", -3600_000, f"{size} {rig.model}")
    await rig.client.models()


async def test_a_client_that_knows_nothing_of_partitions_uses_them_all_equally(rig):
    await rig.worker(partitions=6)
    replies = [await rig.submit() for _ in range(12)]
    assert Counter(map(queue_of, replies)) == dict.fromkeys(spread(rig.queue, 6), 2)


async def served(rig, worker, input, answer="Hello", client=None, **options):
    """The partition in which a turn ran."""
    reply = await (client or rig.client).submit(input, model=rig.model, **options)
    await finish(await claim(worker), answer)
    return queue_of(reply)


@pytest.mark.parametrize("opening", ["Hi", "Summarize the plot of Hamlet in a few words."])
async def test_chats_that_open_alike_spread_and_each_keeps_its_partition_through_any_client(rig, opening):
    worker, other = await rig.worker(partitions=3), await rig.new_client()
    homes = [await served(rig, worker, chat(opening), f"Answer {number}") for number in range(3)]
    assert len(set(homes)) == 3
    for number in (2, 1, 0):
        said = [opening, f"Answer {number}", "Why?"]
        assert await served(rig, worker, chat(*said), client=other) == homes[number]
        assert await served(rig, worker, chat(*said, "changed by the client", "And?")) == homes[number]


async def test_quick_turns_of_a_named_conversation_follow_it_to_where_it_last_ran(rig):
    worker = await rig.worker(partitions=3)
    [home] = {await served(rig, worker, "Once", conversation="a") for _ in range(4)}
    for name in "bc":  # At least one of these begins outside the first partition.
        await served(rig, worker, "Once", conversation=name)
        await asyncio.sleep(0.005)  # The order goes by Redis's clock, in milliseconds.
        await served(rig, worker, "Once", conversation=name, idempotency_key=name)
        assert await served(rig, worker, "Once", conversation=name) == rig.queue
    assert await served(rig, worker, "Once", conversation="a") == home


async def test_chats_that_are_alike_in_several_partitions_are_drawn_to_none(rig):
    worker = await rig.worker(partitions=3)
    for turn in (chat("Hi"), chat("Hi", "Hello", "And?")):
        assert len({await served(rig, worker, turn) for _ in range(3)}) == 3


@pytest.mark.parametrize("options", [{}, {"conversation": "one name for all"}])
@pytest.mark.parametrize("at_once", [False, True])
async def test_many_chats_with_one_past_or_one_name_do_not_pile_into_one_partition(rig, options, at_once):
    await served(rig, await rig.worker(partitions=3), chat("Hi"), **options)
    submits = [rig.submit(chat("Hi", "Hello", str(number)), **options) for number in range(60)]
    replies = await asyncio.gather(*submits) if at_once else [await submit for submit in submits]
    assert max(Counter(map(queue_of, replies)).values()) < 30


async def test_next_turn_is_queued_although_no_partition_says_who_had_the_last(rig, monkeypatch):
    await rig.worker(partitions=3)
    monkeypatch.setattr(PartitionStore, "look_for", lambda *_: asyncio.Future())
    monkeypatch.setattr("worker.queue.router.MAX_LOOKUP_WAIT", 0.01)
    reply = await soon(rig.submit(chat("Hi", "Hello", "And?")))
    assert await reply.position() == 0


async def test_one_worker_takes_jobs_from_every_partition_and_never_more_than_its_slots(rig):
    worker, slots = await rig.worker(partitions=6, concurrency=4), Slots(4)
    replies = [await rig.submit() for _ in range(12)]
    jobs, done = await fill(worker, slots), []
    while jobs:
        assert (await rig.status()).running <= 4
        done.append(jobs.pop(0))
        await finish(done[-1], "Hello")
        slots.release()
        jobs += await fill(worker, slots) if len(done) + len(jobs) < len(replies) else []
    assert [(await reply.result()).text for reply in replies] == ["Hello"] * 12


async def test_a_backlog_in_one_partition_does_not_starve_another(rig):
    worker = await rig.worker(partitions=3)
    for number in range(10):
        await rig.submit(idempotency_key=str(number))
    elsewhere = {reply.id for reply in [await rig.submit() for _ in range(3)] if queue_of(reply) != rig.queue}
    await until(lambda: all(member.is_due for member in worker._members))
    for _ in range(3):
        job = await claim(worker)
        elsewhere.discard(job.request.id)
        await finish(job)
    assert not elsewhere


async def test_status_and_the_list_of_models_show_one_model_with_all_its_jobs(rig):
    worker = await rig.worker(partitions=6, concurrency=4)
    for _ in range(12):
        await rig.submit()
    await fill(worker, Slots(4))
    await until(lambda: any("elsewhere" in member._about for member in worker._members))
    fresh = await rig.new_client()
    scanned = [queue for queue in await fresh.status() if queue.model == rig.model]
    for [status] in (scanned, await fresh.status(rig.model)):
        assert (status.waiting, status.running) == (8, 4)
        assert [(it.id, it.running, it.slots) for it in status.workers] == [(worker.worker_id, 4, 4)]
        assert [it.waiting + it.running for it in status.partitions] == [2] * 6
        watched = [rig.redis.master_of(it.jobs_key).call("HLEN", it.jobs_key) for it in status.partitions]
        assert watched == [2] * 6
    assert (await fresh.models()).count(rig.model) == 1


async def test_cancel_and_every_feed_of_finished_replies_reach_all_partitions(rig):
    named = rig.start(first_finished(rig.client.finished("named", models=[rig.model]), 6))
    worker = await rig.worker(partitions=6, concurrency=6)
    ids = {(await rig.submit(tenant=rig.model)).id for _ in range(6)}
    jobs, other = await fill(worker, Slots(6)), await rig.new_client()
    for job in jobs:
        await other.cancel(job.request.id)
        assert await soon(job.interrupted()) is Interruption.CANCELLED
    assert await named == ids
    assert {reply.id for reply in (await other.finished_page(rig.model)).replies} == ids


async def test_a_burst_through_two_clients_gets_exactly_the_cap(rig):
    await rig.worker(partitions=6)
    clients = [await rig.new_client() for _ in range(2)]

    async def submit(number):
        key = f"key {number}" if number % 5 == 0 else None
        return await clients[number % 2].submit("Hi", model=rig.model, max_open=7, idempotency_key=key)

    results = await asyncio.gather(*map(submit, range(30)), return_exceptions=True)
    assert Counter(type(result).__name__ for result in results) == {"Reply": 7, "TooManyOpenReplies": 23}
    assert await rig.client.open_replies(rig.model, "default") == 7
    await rig.submit(tenant="another", max_open=7)


async def test_at_its_cap_a_tenant_can_repeat_a_submit_and_a_reply_that_ends_anywhere_makes_room(rig):
    await rig.worker(partitions=6)
    keyed = await rig.submit(idempotency_key="once", max_open=3)
    others = [await rig.submit(max_open=3) for _ in range(2)]
    assert (await rig.submit(idempotency_key="once", max_open=3)).id == keyed.id
    with pytest.raises(TooManyOpenReplies):
        await rig.submit(max_open=3)
    await rig.client.cancel(others[1].id)
    with pytest.raises(TooManyOpenReplies):
        await rig.client.submit_copies("Hi", model=rig.model, copies=2, max_open=3)
    await rig.submit(max_open=3)


async def test_max_waiting_is_for_the_model_and_not_for_each_partition(rig):
    await rig.worker(partitions=3)
    client = await rig.new_client(max_waiting=6)
    for _ in range(6):
        await client.submit("Hi", model=rig.model)
    with pytest.raises(QueueFull):
        await client.submit("Hi", model=rig.model)


async def test_an_idempotency_key_finds_its_reply_whatever_the_number_of_partitions_becomes(rig):
    first = await rig.submit(idempotency_key="once")
    for size in (3, 6):
        await rig.worker(partitions=size)
        client = await rig.new_client()
        assert (await client.submit("Hi", model=rig.model, idempotency_key="once")).id == first.id
        with pytest.raises(IdempotencyConflict):
            await client.submit("Bye", model=rig.model, idempotency_key="once")
    assert (await rig.status()).waiting == 1


@pytest.mark.parametrize("size", [1, 2])
async def test_jobs_in_retired_partitions_are_served_and_then_those_are_forgotten(rig, monkeypatch, size):
    monkeypatch.setattr(partitioned, "VISIT_SECONDS", 0.2)
    new = await rig.worker(partitions=size, concurrency=3)
    old = await rig.worker(partitions=3)
    replies = [await rig.submit() for _ in range(3)]
    await say(await claim(old), "Hel")
    await rig.stop(old)
    await retire(rig, 3)
    assert [it.is_retired for it in (await rig.status()).partitions] == [False] * size + [True] * 2

    for job in await fill(new, Slots(3)):
        await finish(job, "Hello")
    assert {(await reply.result()).text for reply in replies} == {"Hello"}
    assert await first_finished(rig.client.finished("store", models=[rig.model]), 3) == {
        it.id for it in replies
    }
    assert queue_of(await rig.submit()) in spread(rig.queue, size)

    for reply in replies:
        await rig.client.delete(reply.id)

    async def is_forgotten():
        await rig.client.models()
        return not any(it.is_retired for it in (await rig.status()).partitions) and len(new._members) == size

    await until(is_forgotten)


async def test_a_worker_that_stalls_in_a_survey_forgets_no_partition_that_has_jobs(rig, monkeypatch):
    monkeypatch.setattr(partitioned, "LISTING_INTERVAL", 10 * DEADLINE)
    old, new = await rig.worker(partitions=3), await rig.worker(partitions=1)
    await new._background.stop()
    for _ in range(3):
        await rig.submit()

    async def ask_after_a_stall(*arguments):
        await rig.stop(old)
        await retire(rig, 3)
        await new._list_model()
        return await directory.ask_each(*arguments)

    monkeypatch.setattr(partitioned, "ask_each", ask_after_a_stall)
    await new._survey()
    [status] = await (await rig.new_client()).status(rig.model)
    assert status.waiting == 3


async def test_replies_pause_with_their_secrets_and_are_approved_in_any_partition(rig):
    worker, bank = await rig.worker(partitions=3, tools=approvals.TOOLS), approvals.Bank()
    parts = await services(approvals.model(), toolbox=bank)
    rig.start(Runner(worker, parts, concurrency=1, drain_timeout=DEADLINE).run())
    options = {"plugins": approvals.TOOLS, "secrets": {"bank": "open-sesame"}, "max_open": 3}
    replies = [await rig.submit(approvals.chat(f"refund {number}"), **options) for number in range(3)]
    requests = [await approvals.pause_of(reply) for reply in replies]
    assert len(set(map(queue_of, replies))) == (await rig.status()).paused == 3
    with pytest.raises(TooManyOpenReplies):
        await rig.submit(max_open=3)
    for number, (reply, [asked]) in enumerate(zip(replies, requests, strict=True)):
        queue = queue_of(reply)
        server, (stored, _) = rig.redis.holder_of(queue.slot), queue.reply_keys(reply.id)
        assert server.call("HEXISTS", stored, "secrets")
        await rig.client.approve(reply.id, asked.call_id)
        assert (await soon(reply.result())).text == f"refund {number} done"
        assert not server.call("HEXISTS", stored, "secrets")


async def test_max_wait_and_failing_fast_hold_in_every_partition(rig):
    worker, router = await rig.worker(partitions=3), router_of(rig.client)
    for reply in [await rig.submit(max_wait=0.001) for _ in range(3)]:
        assert (await events_of(reply))[-1].code == "max_wait_exceeded"
    assert await router.status_if_down(rig.model) is None
    worker.pause()
    for member in worker._members:
        await member._renew()
    assert await router.status_if_down(rig.model)
    for _ in range(3):
        with pytest.raises(BackendUnavailable):
            await rig.submit(fail_fast=True)


async def test_with_many_partitions_a_worker_keeps_to_a_group_and_still_helps_the_others():
    with RedisServer() as redis:
        async with QueueRig(redis) as rig:
            worker = await rig.worker(partitions=24, concurrency=3)
            assert len(worker._members) in (8, 9)
            for lot in range(3):
                client = await rig.new_client()
                client._resources.router._lot = lot
                await client.submit("Hi", model=rig.model)
            assert len(set(map(queue_of, await fill(worker, Slots(3))))) == 3


async def test_a_job_that_is_alone_only_in_its_partition_gets_no_strike_for_a_death(rig):
    worker = await rig.worker(partitions=3, concurrency=2)
    replies = [await rig.submit() for _ in range(2)]
    await fill(worker, Slots(2))
    for member in worker._members:
        await member._renew()
    await rig.stop(worker, RuntimeError())
    for reply in replies:
        queue = queue_of(reply)
        record = rig.redis.holder_of(queue.slot).call("HGET", queue.prefix + "jobs", reply.id)
        assert record.split()[5:7] == ["1", "0"]


async def test_a_job_that_has_to_run_alone_waits_for_the_workers_jobs_in_other_partitions(rig):
    worker, slots = await rig.worker(partitions=3, concurrency=2), Slots(2)
    await rig.submit()
    ordinary = await claim(worker)
    slots.used = 1
    suspect = await rig.submit()
    queue = queue_of(suspect)
    server = rig.redis.holder_of(queue.slot)
    record = server.call("HGET", queue.prefix + "jobs", suspect.id).split()
    server.call("HSET", queue.prefix + "jobs", suspect.id, " ".join([*record[:5], "4", *record[6:]]))
    claiming = rig.start(worker.claim_within(slots))
    await until(lambda: server.call("ZCARD", queue.prefix + "held"))
    await rig.submit()
    [third] = [it for it in worker._members if it.queue not in (queue, queue_of(ordinary))]
    await until(lambda: third._awaits_room)
    assert not claiming.done()
    await finish(ordinary)
    assert (await soon(claiming)).request.id == suspect.id
    assert (await rig.status()).waiting == 1


@pytest.mark.parametrize(
    ("holding", "fault"), [("first", "kill"), ("directory", "kill"), ("first", "freeze")]
)
async def test_losing_a_shard_harms_only_its_own_replies(rig, holding, fault):
    shard = rig.redis.holder_of((rig.queue if holding == "first" else DIRECTORY).slot)
    worker, slots = await rig.worker(partitions=3, concurrency=8), Slots(3)
    for _ in range(3):
        await rig.submit(tenant=rig.model)
    jobs = await fill(worker, slots)
    [harmed] = [job for job in jobs if rig.redis.holder_of(queue_of(job).slot) is shard]
    jobs.remove(harmed)
    getattr(shard, fault)()
    try:
        fresh = await rig.new_client(timeout=10 * DEADLINE)
        submits = [
            client.submit(input, model=rig.model, tenant=rig.model, max_open=9)
            for client in (rig.client, fresh)
            for input in ("Hi", chat("Hi", "Hello", "And?"))
        ]
        replies = await soon(asyncio.gather(*submits))
        assert queue_of(harmed) not in set(map(queue_of, replies))
        slots.size += len(replies)
        jobs += await fill(worker, slots)
        for job in jobs:
            await finish(job, "Hello")
            assert (await events_of(fresh.follow(job.request.id)))[-1].text == "Hello"
        ids = {job.request.id for job in jobs}
        assert await first_finished(fresh.finished("store", models=[rig.model]), len(ids)) == ids
        page = await soon(fresh.finished_page(rig.model))
        assert {reply.id for reply in page.replies} == ids
        assert rig.model in await soon(fresh.models())
        [status] = await soon(fresh.status(rig.model))
        assert [it.is_down for it in status.partitions].count(True) == 1
        assert worker.connected
        if holding == "first" and fault == "kill":
            with pytest.raises(QueueUnavailable):  # It may have been used before, and nobody can tell.
                await (await rig.new_client(timeout=0.3)).submit("Hi", model=rig.model, idempotency_key="key")
    finally:
        shard.start() if fault == "kill" else shard.thaw()
    await finish(harmed, "Late")
    assert (await events_of(fresh.follow(harmed.request.id)))[-1].text == "Late"

    async def next_page():
        return (await fresh.finished_page(rig.model, after=page.cursor)).replies

    assert [reply.id for reply in await until(next_page)] == [harmed.request.id]


async def test_a_worker_starts_while_a_shard_is_down_and_serves_it_once_it_is_back(rig):
    keyed = await rig.submit(idempotency_key="before")
    shard = rig.redis.holder_of(rig.queue.slot)
    shard.kill()
    try:
        await reach_redis(Settings(coordinator=rig.redis.url, served_name=rig.model, partitions=3))
        worker = await rig.worker(partitions=3)
        reply = await (await rig.new_client()).submit("Hi", model=rig.model)
        job = await claim(worker)
        assert job.request.id == reply.id
        await finish(job)
    finally:
        shard.start()
    assert (await claim(worker)).request.id == keyed.id


async def test_a_model_without_partitions_costs_a_submit_one_script_and_nothing_else(here):
    await here.submit()
    await here.stop(await here.worker(partitions=1))
    here.redis.call("CONFIG RESETSTAT")
    await here.submit(max_open=5)
    stats = here.redis.info("commandstats")
    assert (stats["cmdstat_evalsha"]["calls"], here.redis.keys("*partitions")) == (1, [])
