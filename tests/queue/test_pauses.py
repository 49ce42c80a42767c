"""Paused replies in a real Redis, with whole workers in this process."""

import asyncio

import pytest

from harness.redis_servers import RedisServer
from harness.waiting import soon, until
from tests.support.approvals import TOOLS, Bank, chat, model, pause_of, until_state
from tests.support.queues import QueueRig
from worker import SyncClient
from worker.client import pause_store
from worker.errors import (
    CallNotFound,
    DecisionConflict,
    InvalidRequest,
    ReplyEnded,
    ReplyFailed,
    ReplyNotFound,
    TooManyOpenReplies,
)
from worker.protocol.decisions import Choice, Decision
from worker.queue import reader
from worker.queue.layout import ATTEMPT_ID_LENGTH, JOB_KEYS, MAX_PAUSED_PER_TENANT, digest
from worker.queue.pauses import PauseStore
from worker.queue.store import QueueStore


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def site(redis):
    async with QueueRig(redis) as rig:
        yield rig
        assert not set(JOB_KEYS) & set(rig.key_names()), "Every test ends its replies."


@pytest.fixture
def bank():
    return Bank()


async def serve(site, bank, **parts):
    return await site.runner(model(), concurrency=2, tools=TOOLS, toolbox=bank, **parts)


async def paused(site, *calls, **options):
    """A reply that has paused, and the ids of the calls that it waits for."""
    reply = await site.submit(chat(*calls), plugins=TOOLS, **options)
    return reply, *(asked.call_id for asked in await pause_of(reply))


async def text_of(reply):
    return (await soon(reply.result())).text


def make_overdue(site, reply, field, value):
    """Move a time into the past, so that no test depends on how soon a reply pauses."""
    site.redis.call("HSET", site.queue.reply_keys(reply.id)[0], field, value)
    site.redis.call("ZADD", site.queue.prefix + "wakeups", "XX", 1, reply.id)


async def test_a_reply_pauses_and_resumes_on_every_kind_of_deployment(anywhere, bank):
    await serve(anywhere, bank)
    reply, refund, transfer = await paused(anywhere, "refund 5", "transfer 6")
    await anywhere.client.approve(reply.id, refund, {"amount": 50})
    await anywhere.client.answer(reply.id, transfer, 'Åda "/" 🙂')

    async def is_asked_again():
        return [asked.question for asked in await reply.pending()] == ["Sure?"]

    await until(is_asked_again)
    await anywhere.client.answer(reply.id, transfer, False)
    await soon(reply.result())
    assert bank.runs == [("refund", 50), ("transfer", 6, 'Åda "/" 🙂', False)]


async def test_a_paused_reply_holds_no_slot_delays_no_drain_and_is_no_work_for_the_autoscaler(site, bank):
    runner = await serve(site, bank)
    reply, call_id = await paused(site, "refund 5")
    assert (await reply.info()).state == "paused"
    status = await site.status()
    assert (status.waiting, status.running, status.paused, status.workers[0].running) == (0, 0, 1, 0)
    assert site.redis.call("HLEN", status.jobs_key) == 0

    runner.drain()
    await soon(runner.task)
    await site.stop(runner.coordinator)
    assert [queue.paused for queue in await site.client.status() if queue.model == site.model] == [1]
    await site.client.approve(reply.id, call_id)
    assert (site.redis.call("HLEN", status.jobs_key), await reply.pending()) == (1, [])
    await serve(site, bank)
    assert await text_of(reply) == "refund 5 done"


async def test_a_worker_with_two_slots_answers_beside_a_thousand_paused_replies(site, bank):
    await serve(site, bank)
    replies = []
    for _ in range(10):
        replies += await site.client.submit_copies(
            chat("refund 1"), model=site.model, copies=100, plugins=TOOLS
        )

    async def count_paused():
        return (await site.status()).paused

    for count in range(100, 1001, 100):
        await until(lambda count=count: site.redis.call("HLEN", site.queue.prefix + "paused") >= count)
    assert await text_of(await site.submit(chat("balance 2"), plugins=TOOLS)) == "balance 2 done"

    # Copies share their input, which has to outlast a queue that is idle but for them.
    [asked] = await replies[-1].pending()
    await site.client.approve(replies[-1].id, asked.call_id)
    assert await text_of(replies[-1]) == "refund 1 done"
    assert (await count_paused(), bank.runs) == (999, [("balance", 2), ("refund", 1)])
    await asyncio.gather(*(site.client.delete(reply.id) for reply in replies))


async def test_of_decisions_that_come_at_once_the_first_wins(site, bank):
    await serve(site, bank)
    reply, call_id = await paused(site, "refund 5")
    amounts = [1, 2, 3] * 3
    approvals = [site.client.approve(reply.id, call_id, {"amount": amount}) for amount in amounts]
    outcomes = await asyncio.gather(*approvals, return_exceptions=True)
    await soon(reply.result())
    [(_, winner)] = bank.runs
    assert [type(it) for it in outcomes] == [
        type(None) if it == winner else DecisionConflict for it in amounts
    ]
    await site.client.approve(reply.id, call_id, {"amount": winner})


async def test_a_repeat_stores_the_decision_again_if_a_failover_has_just_lost_it(site, bank, monkeypatch):
    runner = await serve(site, bank)
    reply, call_id = await paused(site, "refund 5")
    await site.kill(runner.coordinator)
    await site.client.approve(reply.id, call_id)

    async def store_after_a_failover(*arguments):
        monkeypatch.undo()
        site.redis.call("HDEL", site.queue.reply_keys(reply.id)[0], "decisions")
        return await PauseStore._store(*arguments)

    monkeypatch.setattr(PauseStore, "_store", store_after_a_failover)
    await site.client.approve(reply.id, call_id)
    assert await reply.pending() == []
    await site.client.cancel(reply.id)


@pytest.mark.parametrize("further", [0, 5])
async def test_a_reader_whose_events_a_failover_lost_is_reset_by_a_shorter_log_that_has_paused(
    site, bank, further
):
    """The log will not grow before its request is decided, and only this reader can show the request."""
    await serve(site, bank)
    reply, call_id = await paused(site, "refund 5")
    await until_state(reply, "paused")
    length = site.redis.call("XLEN", site.queue.log_key(reply.id))
    again = site.client.follow(reply.id, after=f"{length + further}-{'a' * ATTEMPT_ID_LENGTH}")
    watcher = site.watch(again)
    await until(lambda: "approval_request" in [event.type for event in watcher.events])
    assert watcher.events[0].from_start
    await site.client.approve(reply.id, call_id)
    assert (await watcher.final()).text == "refund 5 done"
    assert watcher.resets == 1


async def test_a_reader_at_the_end_of_a_paused_log_waits_there(site, bank, monkeypatch):
    monkeypatch.setattr(reader, "SWEEP_INTERVAL", 0.01)
    await serve(site, bank)
    reply, call_id = await paused(site, "refund 5")
    await until_state(reply, "paused")
    client = await site.new_client()
    watcher = site.watch(client.follow(reply.id, after=(await reply.snapshot())[-1].cursor))
    checks, check = [], QueueStore.check
    monkeypatch.setattr(QueueStore, "check", lambda *arguments: checks.append(1) or check(*arguments))
    await until(lambda: len(checks) > 5)
    await site.client.approve(reply.id, call_id)
    assert (await watcher.final()).text == "refund 5 done"
    assert watcher.resets == 0


async def test_redis_parses_no_decisions_for_the_readers_of_a_reply_that_is_not_due(site, bank):
    await serve(site, bank)
    reply, _ = await paused(site, "refund 5")
    site.redis.call("HSET", site.queue.reply_keys(reply.id)[0], "decisions", "parsing this would fail")
    assert (await reply.info()).state == "paused"
    await site.client.cancel(reply.id)


async def test_a_decision_that_comes_before_the_pause_is_not_lost(site, bank):
    await serve(site, bank)
    bank.balance_is_known.clear()
    reply = await site.submit(chat("balance 1", "refund 2"), plugins=TOOLS)
    [asked] = await until(reply.pending)
    await site.client.approve(reply.id, asked.call_id)
    assert (await reply.info()).state == "running"
    bank.balance_is_known.set()
    assert await text_of(reply) == "balance 1 done | refund 2 done"


async def test_decisions_that_are_sent_together_are_stored_all_or_none(site, bank):
    await serve(site, bank)
    reply, first, second = await paused(site, "refund 1", "refund 2")
    yes, no = Decision.read("approved"), Decision.read("denied")
    for other in (Choice("call_other", yes), Choice(first, no)):
        with pytest.raises((CallNotFound, DecisionConflict)):
            await pause_store(site.client, reply.id).decide(reply.id, [Choice(first, yes), other])
    assert [asked.call_id for asked in await reply.pending()] == [first, second]
    await site.client.cancel(reply.id)


async def test_a_late_repeat_with_a_cursor_does_not_answer_the_next_question(site, bank):
    await serve(site, bank)
    reply, call_id = await paused(site, "transfer 1")
    [first] = await reply.pending()
    await site.client.answer(reply.id, call_id, "Ada", cursor=first.cursor)
    [second] = await pause_of(reply, 2)
    await site.client.answer(reply.id, call_id, "Ada", cursor=first.cursor)
    with pytest.raises(DecisionConflict):
        await site.client.deny(reply.id, call_id, cursor=first.cursor)
    with pytest.raises(CallNotFound):
        await site.client.answer(reply.id, call_id, True, cursor="1-abc")
    assert await reply.pending() == [second]
    await site.client.cancel(reply.id)


async def test_a_paused_reply_can_be_cancelled_or_deleted_and_then_not_decided(site, bank):
    await serve(site, bank)
    reply, call_id = await paused(site, "refund 5", secrets={"bank": "hunter2hunter2"})
    await site.client.cancel(reply.id)
    assert (await soon(reply.result())).finish_reason == "cancelled"
    assert not site.redis.call("HEXISTS", site.queue.reply_keys(reply.id)[0], "secrets")
    with pytest.raises(ReplyEnded):
        await site.client.approve(reply.id, call_id)

    reply, call_id = await paused(site, "refund 5")
    await site.client.delete(reply.id)
    with pytest.raises(ReplyNotFound):
        await site.client.approve(reply.id, call_id)
    assert bank.runs == []


async def test_a_deadline_ends_a_paused_reply_that_nobody_reads(site, bank):
    await serve(site, bank)
    reply, _ = await paused(site, "refund 5", deadline=3600)
    hash_key = site.queue.reply_keys(reply.id)[0]
    wakeup = site.redis.call("ZSCORE", site.queue.prefix + "wakeups", reply.id)
    assert float(wakeup) == float(site.redis.call("HGET", hash_key, "deadline"))
    make_overdue(site, reply, "deadline", 1)
    await until(lambda: site.redis.call("HEXISTS", hash_key, "finished"))
    with pytest.raises(ReplyFailed) as raised:
        await reply.result()
    assert raised.value.code == "deadline_exceeded"


async def test_a_deadline_still_holds_after_a_pause(site, bank):
    runner = await serve(site, bank)
    reply, call_id = await paused(site, "refund 5", deadline=3600)
    runner.drain()
    await soon(runner.task)
    await site.client.approve(reply.id, call_id)
    assert site.redis.call("ZSCORE", site.queue.prefix + "deadlines", reply.id)
    await site.client.cancel(reply.id)


async def test_silence_is_a_denial_even_if_nobody_reads(site, bank):
    await serve(site, bank, approval_timeout=0.01)
    reply = await site.submit(chat("refund 5", "transfer 6"), plugins=TOOLS)
    await until(lambda: site.redis.call("HEXISTS", site.queue.reply_keys(reply.id)[0], "finished"))
    assert ((await text_of(reply)).count("did not respond in time"), bank.runs) == (2, [])


async def test_an_approval_after_the_timeout_is_refused_even_with_no_worker_to_notice(site, bank):
    runner = await serve(site, bank)
    reply, call_id = await paused(site, "refund 5")
    await site.kill(runner.coordinator)
    make_overdue(site, reply, "due", '{"1": "1"}')
    with pytest.raises(DecisionConflict, match="Nobody decided in time"):
        await site.client.approve(reply.id, call_id)
    await site.client.cancel(reply.id)


async def test_a_second_pause_does_not_give_a_request_more_time(site, bank):
    await serve(site, bank)
    reply, first, _ = await paused(site, "refund 1", "refund 2")
    wakeup = site.redis.call("ZSCORE", site.queue.prefix + "wakeups", reply.id)
    await site.client.approve(reply.id, first)
    await pause_of(reply, 2)
    assert site.redis.call("ZSCORE", site.queue.prefix + "wakeups", reply.id) == wakeup
    await site.client.cancel(reply.id)


async def test_paused_replies_count_against_their_tenants_caps(site, bank):
    await serve(site, bank)
    reply, _ = await paused(site, "refund 5", tenant="acme")
    assert await site.client.open_replies(site.model, "acme") == 1
    with pytest.raises(TooManyOpenReplies):
        await site.submit(chat(), tenant="acme", max_open=1)

    counts = site.queue.prefix + "paused_tenants"
    site.redis.call("HSET", counts, digest("acme"), MAX_PAUSED_PER_TENANT)
    over = await site.submit(chat("refund 5"), plugins=TOOLS, tenant="acme")
    assert "Too many chats are waiting" in await text_of(over)
    other, _ = await paused(site, "refund 5", tenant="other")
    await until_state(other, "paused")
    site.redis.call("HSET", counts, digest("acme"), 1)
    for each in (reply, other):
        await site.client.cancel(each.id)
    assert (await site.client.open_replies(site.model, "acme"), bank.runs) == (0, [])


async def test_a_caller_that_will_not_decide_says_so(site, bank):
    await serve(site, bank)
    reply = await site.submit(chat("refund 5"), plugins=TOOLS, pause_for=())
    assert ("cannot ask" in await text_of(reply), bank.runs) == (True, [])
    with pytest.raises(InvalidRequest, match="pause_for"):
        await site.submit(chat(), pause_for=["approvals"])


async def test_a_sync_client_decides_too(site, bank):
    def converse():
        with SyncClient(site.redis.url) as client:
            reply = client.submit(chat("refund 1", "refund 2", "transfer 3"), model=site.model, plugins=TOOLS)
            for event in reply:
                if event.type == "input_request":
                    client.answer(reply.id, event.call_id, event.question == "Sure?" or "Ada")
                elif event.type == "approval_request" and event.call.arguments["amount"] == 1:
                    client.approve(reply.id, event.call.id)
                elif event.type == "approval_request":
                    client.deny(reply.id, event.call.id, "No")

    await serve(site, bank)
    await soon(asyncio.to_thread(converse))
    assert sorted(bank.runs) == [("refund", 1), ("transfer", 3, "Ada", True)]
