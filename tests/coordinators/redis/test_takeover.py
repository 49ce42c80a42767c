"""Replies move between whole workers: in batches, only to where there is room, and before new work."""

import asyncio
import signal
from pathlib import Path

import psutil
import pytest

from harness.fleet import Fleet, on_tgi
from harness.tgi_server import TgiServer
from harness.tool_scripts import call
from harness.waiting import DEADLINE, soon, until
from tests.support.queues import claim, finish, say, text_of
from tests.support.replies import HANG, Script
from worker.coordinators.base import Interruption, Slots
from worker.errors import JobLost


def stalling():
    """A backend whose every stream stops after one token."""
    return Script(["a", "b", "c"], faults=[(1, HANG)] * 1000)


async def loads(site):
    """How many jobs each live worker holds, by its id."""
    return {worker.id: worker.running for worker in (await site.status()).workers}


async def holds(site, expected):
    async def is_so():
        return await loads(site) == {runner.id: count for runner, count in expected.items()}

    await until(is_so)


async def crash(site, runner):
    runner.task.cancel()
    await site.kill(runner.coordinator)


async def test_two_hundred_replies_are_taken_over_in_a_few_round_trips(here):
    first = await here.worker()
    replies = [await here.submit(str(number)) for number in range(200)]
    jobs = [await claim(first) for _ in replies]
    await asyncio.gather(*(say(job, "I am ", job.request.input) for job in jobs))
    await here.stop(first)

    heir, trips = await here.worker(concurrency=200), []
    node = await heir._servers.master(here.queue)
    execute, slots = node.execute, Slots(200)
    node.execute = lambda *commands, **options: trips.append(commands) or execute(*commands, **options)
    taken = {}
    while slots.used < 200:
        job = await soon(heir.claim_within(slots))
        taken[job.request.input], slots.used = text_of(job.history), slots.used + 1
    assert taken == {str(number): f"I am {number}" for number in range(200)}
    assert len([trip for trip in trips if "false_deaths" not in str(trip[0])]) < 10


async def seems_gone(site, *texts):
    """A reply whose worker holds still, and an heir that has read its log on a false alarm."""
    first, reply = await site.worker(lease=10 * DEADLINE), await site.submit()
    job = await claim(first)
    await say(job, *texts)
    heir = await site.worker()
    await first._lease_lock.acquire()
    site.redis.call("HSET", site.queue.prefix + "state", "next_watch", 2**50)
    site.redis.call("HSET", site.queue.prefix + "missing", first.worker_id, 0)
    await until(lambda: reply.id in heir._preloader._logs)
    return first, job, heir


async def confirm_death(site, worker):
    await site.kill(worker)
    site.redis.call("ZADD", site.queue.prefix + "workers", 0, worker.worker_id)
    site.redis.call("HDEL", site.queue.prefix + "state", "next_watch")


def ranges_read(site):
    return site.redis.info("commandstats")["cmdstat_xrange"]["calls"]


async def test_log_is_read_while_a_death_is_confirmed_and_not_again(here):
    first, _, heir = await seems_gone(here, *"x" * 300)
    before = ranges_read(here)
    await confirm_death(here, first)
    job = await claim(heir)
    assert (text_of(job.history), ranges_read(here)) == ("x" * 300, before)
    await say(job, "y")
    assert text_of(await here.client.follow(job.request.id).snapshot()) == "x" * 300 + "y"


@pytest.mark.parametrize("change", ["grown", "rewritten"])
async def test_log_that_has_changed_since_it_was_read_ahead_is_read_again(here, change):
    first, job, heir = await seems_gone(here, "a")
    if change == "grown":
        await say(job, "b")
    else:  # As after a failover, and another worker's attempt.
        log = here.queue.log_key(job.request.id)
        here.redis.call("DEL", log)
        here.redis.call("XADD", log, "1-0", "by", "0" * 20 + "<", "token", '{"text": "ab"}')
    await confirm_death(here, first)
    assert text_of((await claim(heir)).history) == "ab"


async def test_log_that_is_lost_just_after_it_was_found_unchanged_is_not_used(here, monkeypatch):
    first, job, heir = await seems_gone(here, "a")
    check, read_requests, checked = heir._store.check, heir._store.read_requests, asyncio.Event()

    async def check_and_lose(reply_ids):
        statuses = await check(reply_ids)
        here.redis.call("DEL", here.queue.log_key(job.request.id))  # As in a failover.
        checked.set()
        return statuses

    async def read_afterwards(reply_ids):
        await checked.wait()
        return await read_requests(reply_ids)

    monkeypatch.setattr(heir._store, "check", check_and_lose)
    monkeypatch.setattr(heir._store, "read_requests", read_afterwards)
    await confirm_death(here, first)
    job = await claim(heir)
    assert job.history == []
    await finish(job)


async def test_what_was_read_on_a_false_alarm_is_dropped(here):
    first, job, heir = await seems_gone(here, "a")
    first._lease_lock.release()
    await until(lambda: not heir._preloader._logs)
    await finish(job)


async def test_short_logs_resume_together_and_do_not_wait_for_a_long_one(here, monkeypatch):
    monkeypatch.setattr("worker.queue.history.MAX_ENTRIES_PER_READ", 1)
    monkeypatch.setattr("worker.coordinators.redis.loader.MAX_HOLD_SECONDS", DEADLINE)
    first = await here.worker()
    for length in (2, 5000, 1, 3):
        await here.submit()
        await say(await claim(first), *"x" * length)
    await here.stop(first)

    heir = await here.worker(concurrency=4)
    job = await soon(heir.claim_within(Slots(4)))
    assert [len(it.history) for it in (job, *(waiting for _, waiting in heir._ready))] == [1, 2, 3]


async def test_a_batch_is_cut_where_its_requests_get_large(here):
    for _ in range(6):
        await here.submit("x" * 3_000_000)
    assert len(await (await here.worker())._take(Slots(6))) == 3


async def test_a_backlog_is_shared_with_the_other_workers_that_have_room(here):
    workers = [await here.worker(concurrency=100) for _ in range(3)]
    for _ in range(30):
        await here.submit()
    assert len(await workers[0]._take(Slots(100))) == 10


async def test_copies_that_fit_no_one_worker_are_spread_without_waiting_for_a_heartbeat(here, monkeypatch):
    monkeypatch.setattr("worker.coordinators.redis.coordinator.HEARTBEAT_INTERVAL", 3600)
    monkeypatch.setattr("tests.support.queues.DEADLINE", 3600)
    runners = [await here.runner(stalling(), concurrency=2) for _ in range(3)]
    await until(lambda: here.redis.call("ZCARD", here.queue.prefix + "idle") == 3)
    await here.client.submit_copies("Hi", model=here.model, copies=6)
    await holds(here, dict.fromkeys(runners, 2))


async def test_a_draining_worker_keeps_streaming_until_a_peer_has_room(here):
    backend = stalling()
    leaving, peer = await here.runner(backend, concurrency=2), await here.runner(stalling(), concurrency=2)
    replies = [await here.submit() for _ in range(4)]
    await holds(here, {leaving: 2, peer: 2})
    await until(lambda: backend.sent == 2)
    peers = [lease.claim.reply_id for lease in peer.coordinator._leases.values()]

    offers, offer = [], leaving.coordinator._writer.offer
    leaving.coordinator._writer.offer = lambda lease: offers.append(lease) or offer(lease)
    leaving.drain()
    await until(lambda: len(offers) > 6)
    assert (backend.open_streams, (await here.status()).waiting) == (2, 0)

    await here.client.cancel(peers[0])
    await holds(here, {leaving: 1, peer: 2})
    offers.clear()
    await until(lambda: len(offers) > 3)
    assert (backend.open_streams, (await here.status()).waiting) == (1, 0)

    await here.runner(Script(["a", "b", "c"]), concurrency=1)
    await soon(leaving.task)
    finals = await until(lambda: ended(replies, 2))
    assert sorted(final.text for final in finals if final.finish_reason != "cancelled") == ["abc"]


async def ended(replies, count):
    finals = [final for reply in replies if (final := await reply.final())]
    return len(finals) == count and finals


async def test_a_reply_is_not_offered_to_a_peer_that_lacks_its_tools(here):
    worker = await here.worker(tools=["clock"])
    await here.submit(plugins=["clock"])
    job = await claim(worker)
    await here.worker(concurrency=8)
    worker.drain()
    assert not await soon(job.release())
    await say(job, "still mine")
    heir = await here.worker(tools=["clock"])
    assert await soon(job.release())
    assert text_of((await claim(heir)).history) == "still mine"


async def test_an_event_that_follows_an_accepted_offer_does_not_count_as_stored(here):
    worker, _ = await here.worker(), await here.submit()
    job, heir = await claim(worker), await here.worker()
    worker.drain()
    here.redis.freeze()
    releasing = here.start(job.release())
    await until(lambda: job._lease.is_offered and not worker._writer._pending)
    finishing = here.start(finish(job))
    await until(lambda: job._lease.state == "finishing")
    here.redis.thaw()
    with pytest.raises(JobLost):
        await finishing
    await soon(releasing)
    assert (await claim(heir)).history == []


@pytest.mark.parametrize("margin", [0, 2])
async def test_a_dead_workers_replies_go_first_and_may_use_the_margin(here, margin):
    dying = await here.runner(stalling(), concurrency=3)
    orphans = [await here.submit() for _ in range(3)]
    await holds(here, {dying: 3})
    heir = await here.runner(stalling(), concurrency=2, margin=margin)
    own = [await here.submit() for _ in range(2)]
    await holds(here, {dying: 3, heir: 2})
    new = await here.submit(priority=100)
    await crash(here, dying)
    await holds(here, {heir: 2 + margin})

    async def states(replies):
        return sorted([(await reply.info()).state for reply in replies])

    assert await states(orphans) == ["running"] * margin + ["waiting"] * (3 - margin)
    for reply in own:
        await here.client.cancel(reply.id)
    await holds(here, {heir: 3 if margin else 2})
    assert await states([new]) == ["waiting"]


async def test_the_margin_is_not_used_while_a_peer_has_room(here):
    first = await here.worker()
    await here.submit()
    await claim(first)
    full, peer = await here.worker(), await here.worker()
    await here.stop(first)
    slots = Slots(1, margin=1)
    slots.used = 1
    await until(lambda: full._handed_over)
    assert await full._take(slots) == []
    await here.stop(peer)
    assert await soon(full.claim_within(slots))


@pytest.mark.parametrize("writes", [True, False])
async def test_a_worker_that_misses_the_notice_of_a_cancel_still_learns_why(here, logs, writes):
    worker, reply = await here.worker(), await here.submit()
    job = await claim(worker)
    await worker._background.stop()  # and with it the subscription
    worker._background.start(worker._writer.run())
    await here.client.cancel(reply.id)
    if writes:
        with pytest.raises(JobLost):
            await say(job, "a")
    else:
        await worker._renew()
    assert await soon(job.interrupted()) is Interruption.CANCELLED
    assert not [line for line in logs if "no longer" in line]


async def test_a_tools_forked_child_does_not_hide_its_workers_death(redis, tmp_path):
    script = [call("spawn", note=str(tmp_path / "child")), "Done"]
    server = TgiServer(generate=lambda inputs, _: [script["Started" in inputs]])
    settings = {"chat_template": "chatml", "tools": Path(__file__).with_name("forking_plugin.py")}
    async with server, Fleet(redis.url, lease=100 * DEADLINE, **settings, **on_tgi(server)) as fleet:
        victim = await fleet.start()
        await soon((await fleet.submit([{"role": "user", "content": "Hi"}], plugins=["spawn"])).result())
        child = psutil.Process(int((tmp_path / "child").read_text()))
        try:
            victim.signal(signal.SIGKILL)
            await until(lambda: redis.call("PUBSUB", "SHARDCHANNELS", f"*:worker:{victim.id}") == [])
            assert child.is_running()
        finally:
            child.kill()
