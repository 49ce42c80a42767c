"""A conversation's next turn goes to the worker, and the model server, that served its last."""

import asyncio
import random
from collections import Counter

import pytest

from harness.waiting import DEADLINE, soon, until
from tests.support.queues import claim, claims_nothing, finish, say
from tests.support.replies import Script
from worker.backends.pool import Pool
from worker.errors import InvalidRequest
from worker.queue import worker_store
from worker.telemetry.metrics import REGISTRY


@pytest.fixture(autouse=True)
def long_wait(monkeypatch):
    """No test depends on whether a job's home is quick."""
    monkeypatch.setattr(worker_store, "HOME_WAIT", 10 * DEADLINE)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


async def served_by(site, worker, input="Hi", answer="Hello", **options):
    await site.submit(input, **options)
    await finish(await claim(worker), answer)


async def next_id(worker):
    return (await claim(worker)).request.id


async def with_full_home(site, **options):
    """A worker that is home to the conversation `a` and has no free slot, and another worker."""
    home, other = await site.worker(concurrency=1), await site.worker(concurrency=8)
    await served_by(site, home, conversation="a", **options)
    await site.submit()
    return home, await claim(home), other


async def test_next_turn_is_left_to_the_worker_that_served_the_last(anywhere):
    home, other = await anywhere.worker(), await anywhere.worker()
    await served_by(anywhere, home, chat("Hi"))
    reply = await anywhere.submit(chat("Hi", "Hello", "And?"))
    assert await claims_nothing(other)
    assert await next_id(home) == reply.id


async def test_home_is_the_worker_that_is_called(here, monkeypatch):
    monkeypatch.setattr("worker.coordinators.redis.coordinator.HEARTBEAT_INTERVAL", 10 * DEADLINE)
    other, home = [await here.worker(lease=100 * DEADLINE) for _ in range(2)]
    await served_by(here, home, conversation="a")
    assert await claims_nothing(other)
    claiming = here.start(home.claim())
    await until(lambda: here.redis.call("ZCARD", here.queue.prefix + "idle") == 2)
    reply = await here.submit(conversation="a")
    assert (await soon(claiming)).request.id == reply.id


async def test_turn_after_a_cancelled_one_goes_to_the_same_worker(here):
    home, other = await here.worker(), await here.worker()
    first = await here.submit(chat("Hi"))
    await say(await claim(home), "Hel")
    await here.client.cancel(first.id)
    await here.submit(chat("Hi", "Hel", "Stop"))
    assert await claims_nothing(other)


async def test_job_waits_only_briefly_for_a_full_home_and_its_conversation_moves(here, monkeypatch):
    home, running, other = await with_full_home(here)
    reply = await here.submit(conversation="a")
    assert await claims_nothing(other)
    with monkeypatch.context() as patched:
        patched.setattr(worker_store, "HOME_WAIT", 0.01)
        job = await claim(other)
    assert job.request.id == reply.id
    await asyncio.gather(finish(job), finish(running))
    await here.submit(conversation="a")
    assert await claims_nothing(home)


async def test_job_that_waits_for_its_home_holds_up_no_other(here):
    home, running, other = await with_full_home(here)
    waits, behind = await here.submit(conversation="a"), await here.submit()
    assert await next_id(other) == behind.id
    await finish(running)
    assert await next_id(home) == waits.id


@pytest.mark.parametrize("behind", [{"priority": -1}, {"tenant": "other"}])
async def test_no_lower_priority_or_other_tenant_overtakes_a_job_that_waits_for_its_home(here, behind):
    _, _, other = await with_full_home(here)
    replies = [await here.submit(conversation="a"), await here.submit(**behind)]
    assert [await next_id(other) for _ in replies] == [reply.id for reply in replies]


@pytest.mark.parametrize("ahead", [{"priority": 1}, {"tenant": "other"}])
async def test_home_takes_its_own_job_only_in_its_turn(here, ahead):
    home = await here.worker()
    await served_by(here, home, conversation="a")
    replies = [await here.submit(**ahead), await here.submit(conversation="a")]
    assert [await next_id(home) for _ in replies] == [reply.id for reply in replies]


async def test_job_whose_home_has_a_slot_stays_for_it_whoever_is_behind(here):
    home, other = await here.worker(concurrency=1), await here.worker(concurrency=8)
    await served_by(here, home, conversation="a")
    fits, does_not_fit = [await here.submit(conversation="a", priority=1) for _ in range(2)]
    behind = await here.submit()
    assert [await next_id(other), await next_id(other)] == [does_not_fit.id, behind.id]
    assert await next_id(home) == fits.id


@pytest.mark.parametrize("trouble", ["left", "paused", "draining", "lacks a tool"])
async def test_no_job_waits_for_a_home_that_cannot_run_it(here, trouble):
    home, other = await here.worker(), await here.worker(tools=["clock"])
    await served_by(here, home, conversation="a")
    if trouble == "left":
        await here.stop(home)
    elif trouble != "lacks a tool":
        home.pause() if trouble == "paused" else home.drain()
    reply = await here.submit(conversation="a", plugins=["clock"] if trouble == "lacks a tool" else [])
    assert await next_id(other) == reply.id


async def test_job_that_was_handed_over_waits_for_nobody_and_takes_its_conversation_along(here):
    home, other = await here.worker(), await here.worker()
    await served_by(here, home, chat("Hi"))
    await here.submit(chat("Hi", "Hello", "And?"))
    await (await claim(home)).release()
    await finish(await claim(other), "More")
    await here.submit(chat("Hi", "Hello", "And?", "changed by the client", "So?"))
    assert await claims_nothing(home)


async def test_overloaded_home_leaves_its_conversation_to_the_others(here):
    home, other = await here.worker(concurrency=32), await here.worker(concurrency=32)
    await served_by(here, home, conversation="hot")
    for _ in range(5):
        await here.submit(conversation="hot")
    for _ in range(4):
        await claim(home)
    assert await claims_nothing(home)
    assert await claim(other)


async def test_workers_that_take_no_jobs_do_not_make_a_home_look_overloaded(here):
    home, other, paused = [await here.worker(concurrency=32) for _ in range(3)]
    paused.pause()
    await until(lambda: here.redis.call("HGET", here.queue.prefix + "state", "unready") == "1")
    await served_by(here, home, conversation="a")
    for worker in (home, other) * 12:
        await here.submit()
        await claim(worker)
    await here.submit(conversation="a")
    assert await claims_nothing(other)


async def test_first_turn_is_left_to_a_less_busy_worker_that_can_run_it(here):
    quick, slow = await here.worker(concurrency=8, tools=["clock"]), await here.worker(concurrency=8)
    for _ in range(3):
        await here.submit(chat("Hi"))
    for _ in range(2):
        await claim(quick)
    assert await claims_nothing(quick)
    needs_clock = await here.submit(chat("Hi"), plugins=["clock"])
    assert await next_id(quick) == needs_clock.id
    assert await claim(slow)


async def test_opening_that_several_workers_have_served_belongs_to_none(here):
    first, second = await here.worker(), await here.worker()
    await served_by(here, first, chat("Hi"), "Hello")
    await served_by(here, second, chat("Hi"), "Good day")
    for worker in (first, second):
        await served_by(here, worker, chat("Hi", "Neither", str(worker)))
    await here.submit(chat("Hi", "Hello", "And?"))
    assert await claims_nothing(second)


async def test_homes_go_with_the_retention_and_with_the_last_worker(here):
    brief = await here.worker(retention=0.05)
    await here.submit(conversation="a")
    job = await claim(brief)
    await finish(job)
    await until(lambda: not {"homes", "home_ends"} & set(here.key_names()))
    await here.stop(brief)
    worker = await here.worker()
    await served_by(here, worker, conversation="a")
    assert {"homes", "home_ends"} <= set(here.key_names())
    await here.stop(worker)
    assert not {"homes", "home_ends"} & set(here.key_names())


@pytest.mark.parametrize("name", [7, "x" * 4097, "\ud800"])
async def test_bad_name_is_refused(here, name):
    with pytest.raises(InvalidRequest) as caught:
        await here.submit(conversation=name)
    assert caught.value.field == "conversation"


def follow_ups(place):
    return REGISTRY.get_sample_value("chat_worker_follow_up_turns_total", {"place": place}) or 0


class Servers:
    """Model servers that answer each request differently, with the number of the one that did."""

    def __init__(self, count):
        self._answers = 0
        self.all = {f"server {index}": Script(self._writer(index)) for index in range(count)}

    def _writer(self, index):
        def write(_):
            self._answers += 1
            return [f"{index} answers {self._answers}"]

        return write


async def talk(site, chats, turns):
    """The servers of each chat's turns. All open with "Hi", and their turns come one by one in any order."""
    draw, texts = random.Random(0), [[] for _ in range(chats)]
    for _ in range(turns):
        for said in draw.sample(texts, chats):
            said.append("And?" if said else "Hi")
            reply = await site.submit(chat(*said))
            said.append((await soon(reply.result())).text)
    return [[answer.split()[0] for answer in said[1::2]] for said in texts]


async def test_chats_that_open_alike_spread_over_the_workers_and_each_stays(here):
    for server in Servers(4).all.values():
        await here.runner(server, concurrency=8)
    await until(lambda: here.redis.call("ZCARD", here.queue.prefix + "idle") == 4)
    before = follow_ups("same"), follow_ups("other")
    places = await talk(here, chats=32, turns=3)
    assert all(len(set(turns)) == 1 for turns in places)
    assert len({turns[0] for turns in places}) > 1
    assert (follow_ups("same"), follow_ups("other")) == (before[0] + 64, before[1])


async def test_equally_busy_workers_are_called_in_turn(here):
    workers = [await here.worker() for _ in range(3)]
    for order in (workers, workers[::-1]):
        for worker in order:
            assert await claims_nothing(worker)
            await asyncio.sleep(0.005)  # The order goes by Redis's clock, in milliseconds.
        listed = here.redis.call("ZRANGE", here.queue.prefix + "idle", 0, -1)
        assert listed == [worker.worker_id for worker in order]


async def test_another_relay_sends_a_next_turn_to_the_same_server(here):
    servers = Servers(4).all
    first = await here.runner(Pool(servers), concurrency=8)
    answers = [(await soon((await here.submit(chat("Hi"))).result())).text for _ in range(12)]
    assert Counter(answer.split()[0] for answer in answers) == dict.fromkeys("0123", 3)
    await here.runner(Pool(dict(reversed(servers.items()))), concurrency=8)
    first.drain()
    await soon(first.task)
    for answer in random.Random(0).sample(answers, 12):
        reply = await here.submit(chat("Hi", answer, "And?"))
        assert (await soon(reply.result())).text.split()[0] == answer.split()[0]


async def test_successor_is_told_the_server_of_the_reply_that_it_takes_over(here):
    await here.submit(chat("Hi"))
    job = await claim(await here.worker())
    job.route.server = "abcd1234"
    await say(job, "Hel")
    await job.release()
    assert (await claim(await here.worker())).route.last_server == "abcd1234"
