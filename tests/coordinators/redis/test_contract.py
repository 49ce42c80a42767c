"""What the coordinator and the client promise, on every kind of deployment."""

import asyncio
import time
from contextlib import aclosing

import pytest

from harness.waiting import DEADLINE, soon, until
from tests.support.queues import claim, claims_nothing, events_of, finish, say, text_of, token
from worker.coordinators.base import Interruption
from worker.errors import (
    IdempotencyConflict,
    JobLost,
    QueueFull,
    ReplyFailed,
    ReplyNotFound,
    StreamBroken,
    TooManyOpenReplies,
    UnknownTool,
)
from worker.protocol import AttemptStarted, GeneratedTextResponse, Usage
from worker.protocol.state import ReplyState


@pytest.fixture
def site(anywhere):
    return anywhere


async def test_worker_gets_the_request_unchanged(site):
    metadata = {"empty": [], "big": 2**63 + 1, "text": "a\x00\r\n🙂"}
    chat = [{"role": "user", "content": "Hi"}]
    reply = await site.submit(chat, seed=2**64 - 1, top_k=3, tenant="a b:c", user="u", metadata=metadata)
    job = await claim(await site.worker())
    request = job.request
    assert (request.id, request.tenant, request.user, request.metadata) == (reply.id, "a b:c", "u", metadata)
    assert (request.parameters.seed, request.parameters.sampling_parameters.top_k) == (2**64 - 1, 3)
    assert [message.content for message in request.input] == ["Hi"]
    assert job.history == []


async def test_reader_gets_tokens_as_they_come_and_then_one_final(site):
    worker = await site.worker()
    claiming = site.start(worker.claim())
    reply = await site.submit()
    reader, job = site.watch(reply), await soon(claiming)
    await job.send(AttemptStarted(request_id=reply.id, fingerprint="f"))
    await job.send(token(job, "a"))
    await reader.sees("a")
    await job.send(token(job, "🙂"))
    await reader.sees("a🙂")
    await finish(job, "a🙂")
    await job.send(token(job, "late"))

    assert (await reader.final()).text == (await reply.result()).text == "a🙂"
    assert [event.type for event in reader.events] == ["token", "token", "generated_text"]
    assert {event.worker for event in reader.events} == {worker.worker_id}
    assert await reply.snapshot() == reader.events


async def test_another_client_follows_from_any_cursor(site):
    reply, job = await site.running()
    await say(job, *"abc")
    await finish(job, "abc")
    events, other = await events_of(reply), await site.new_client()
    for seen, event in enumerate(events, 1):
        assert await events_of(other.follow(reply.id, after=event.cursor)) == events[seen:]


async def test_long_reply_and_large_token_arrive_whole(site):
    reply, job = await site.running()
    texts = [*map(str, range(600)), "x" * 1_000_000]
    await say(job, *texts)
    await finish(job)
    assert text_of(await events_of(reply)) == "".join(texts)


async def test_result_raises_the_error_that_ended_the_reply(site):
    reply, job = await site.running()
    await job.send(ReplyState(reply.id).failure(StreamBroken("It broke.")))
    with pytest.raises(ReplyFailed, match="It broke") as failure:
        await soon(reply.result())
    assert (failure.value.code, failure.value.retryable) == ("stream_broken", True)


async def test_cancel_stops_the_worker_and_keeps_the_text_so_far(site):
    reply, job = await site.running()
    await job.send(AttemptStarted(request_id=reply.id, fingerprint="f", prompt_tokens=7, seed=5))
    await say(job, "a", "b")
    await (await site.new_client()).cancel(reply.id)
    assert await soon(job.interrupted()) in (Interruption.CANCELLED, Interruption.LOST)
    with pytest.raises(JobLost):
        await say(job, "c")
    await site.client.cancel(reply.id)

    *tokens, final = await events_of(reply)
    assert text_of(tokens) == "ab"
    assert final == GeneratedTextResponse(
        request_id=reply.id, text="ab", finish_reason="cancelled", usage=Usage(7, 2), seed=5
    )


async def test_job_cancelled_while_waiting_never_runs(site):
    reply = await site.submit()
    await site.client.cancel(reply.id)
    assert (await soon(reply.result())).finish_reason == "cancelled"
    assert await claims_nothing(await site.worker())


async def test_late_cancel_changes_nothing(site):
    reply, job = await site.running()
    await finish(job, "done")
    await site.client.cancel(reply.id)
    assert [(event.text, event.finish_reason) for event in await events_of(reply)] == [("done", "eos_token")]


async def test_released_job_goes_first_with_its_history_and_fences_its_old_worker(site):
    reply, job = await site.running()
    await site.submit(priority=100)
    await job.send(token(job, "a"))
    assert await job.release()
    assert await job.interrupted() is Interruption.LOST
    await job.send(token(job, "stale"))
    await until(lambda: is_waiting(reply))

    heir = await claim(await site.worker())
    assert (heir.request.id, text_of(heir.history)) == (reply.id, "a")
    await say(heir, "b")
    await finish(heir, "ab")
    events = await events_of(reply)
    assert text_of(events) == "ab"
    assert events[0].worker != events[1].worker


async def is_waiting(reply):
    return (await reply.info()).state == "waiting"


async def test_killed_workers_job_is_taken_over_long_before_its_lease_ends(site):
    reply, first = await site.submit(), await site.worker(lease=10 * DEADLINE)
    await say(await claim(first), "a")
    await site.kill(first)
    heir = await claim(await site.worker())
    assert (heir.request.id, text_of(heir.history)) == (reply.id, "a")


async def test_priorities_go_first_and_tenants_take_turns(site):
    for name in ("a1", "a2", "a3", "b1", "b2"):
        await site.submit(name, tenant=name[0])
    last = await site.submit("low", priority=-1)
    first = await site.submit("high", tenant="a", priority=1)
    assert (await first.position(), await last.position()) == (0, 6)
    worker = await site.worker()
    order = [(await claim(worker)).request.input for _ in range(7)]
    assert order == ["high", "a1", "b1", "a2", "b2", "a3", "low"]
    assert await last.position() is None


async def test_full_queue_refuses_until_there_is_room(site):
    client = await site.new_client(max_waiting=1)
    await client.submit("1", model=site.model)
    with pytest.raises(QueueFull):
        await client.submit("2", model=site.model)
    await claim(await site.worker())
    assert await (await client.submit("2", model=site.model)).position() == 0


async def test_cap_on_open_replies_holds_against_racing_clients(site):
    clients = [site.client, await site.new_client()]
    submits = [client.submit("Hi", model=site.model, tenant="a", max_open=3) for client in clients * 5]
    outcomes = await asyncio.gather(*submits, return_exceptions=True)
    assert sum(isinstance(outcome, TooManyOpenReplies) for outcome in outcomes) == 7

    job = await claim(await site.worker())
    with pytest.raises(TooManyOpenReplies):
        await site.submit(tenant="a", max_open=3)
    await site.submit(tenant="b", max_open=1)
    await finish(job)
    await site.submit(tenant="a", max_open=3)


async def test_idempotency_key_names_one_reply_for_each_tenant(site):
    reply, job = await site.running(idempotency_key="k")
    assert (await site.submit(idempotency_key="k", max_open=1)).id == reply.id
    await finish(job, "once")
    assert (await soon((await site.submit(idempotency_key="k")).result())).text == "once"
    assert (await site.status()).waiting == 0
    assert (await site.submit(idempotency_key="k", tenant="other")).id != reply.id
    with pytest.raises(IdempotencyConflict):
        await site.submit("Something else", idempotency_key="k")


async def test_job_past_its_deadline_is_not_started(site):
    late, due = await site.submit(deadline=0.001), await site.submit()
    assert (await claim(await site.worker())).request.id == due.id
    with pytest.raises(ReplyFailed) as failure:
        await soon(late.result())
    assert failure.value.code == "deadline_exceeded"


async def test_job_runs_only_on_a_worker_with_its_tools_and_blocks_no_other(site):
    both = await site.submit(plugins=["clock", "search"])  # there is no worker to ask yet
    old = await site.worker(tools=["clock"])
    with pytest.raises(UnknownTool, match="'search'"):
        await site.submit(plugins=["clock", "search"])
    clock, plain = await site.submit(plugins=["clock"]), await site.submit(plugins=[{"url": "http://a/b"}])
    assert [(await claim(old)).request.id for _ in range(2)] == [clock.id, plain.id]
    assert await claims_nothing(old)
    assert (await claim(await site.worker(tools=["search", "maps", "clock"]))).request.id == both.id


async def test_info_and_snapshot_do_not_wait(site):
    reply = await site.submit(tenant="acme")
    info = await site.client.follow(reply.id).info()
    assert (info.id, info.model, info.tenant, info.position) == (reply.id, site.model, "acme", 0)
    assert info.submitted_at == pytest.approx(time.time(), abs=DEADLINE)
    assert (info.state, await reply.snapshot()) == ("waiting", [])
    await say(await claim(await site.worker()), "a")
    assert ((await reply.info()).state, text_of(await reply.snapshot())) == ("running", "a")
    await site.client.cancel(reply.id)
    assert ((await reply.info()).state, (await reply.snapshot())[-1].finish_reason) == ("ended", "cancelled")


async def test_status_and_models_show_the_fleet(site):
    assert site.model not in await site.client.models()
    worker = await site.worker(concurrency=4, tools=["clock"])
    assert site.model in await site.client.models()
    for _ in range(3):
        await site.submit()
    job = await claim(worker)
    await job.send(token(job, "a"))
    await say(job, "b")

    async def counted():
        [status] = [status for status in await site.client.status() if status.model == site.model]
        return status.workers[0].tokens and status

    status = await until(counted)
    assert (status.waiting, status.running, status.tokens, status.poisoned) == (2, 1, 2, [])
    [seen] = status.workers
    assert (seen.id, seen.activity, seen.running, seen.slots) == (worker.worker_id, "ready", 1, 4)
    assert seen.tools == ["clock"]
    await site.stop(worker)
    assert site.model not in await site.client.models()


async def test_each_group_gets_every_final_with_its_metadata(site):
    done, job = await site.running(tenant="acme", user="u", metadata={"row": 1})
    await finish(job, "text")
    for group, models in (("store", [site.model]), ("audit", None)):
        async with aclosing(site.client.finished(group, models=models)) as feed:
            ours = (reply async for reply in feed if reply.model == site.model)
            first = await soon(anext(ours))
            assert (first.id, first.tenant, first.user) == (done.id, "acme", "u")
            assert (first.metadata, first.final.text) == ({"row": 1}, "text")
            if models:
                cancelled = await site.submit()
                await site.client.cancel(cancelled.id)
            second = await soon(anext(ours))
            assert (second.id, second.final.finish_reason) == (cancelled.id, "cancelled")


async def test_final_is_delivered_again_only_if_it_was_not_acknowledged(site):
    replies = [await site.submit() for _ in range(3)]
    for reply in replies:
        await site.client.cancel(reply.id)
    ids = [reply.id for reply in replies]
    async with aclosing(site.client.finished("store", models=[site.model])) as feed:
        assert [(await soon(anext(feed))).id for _ in range(2)] == ids[:2]
    async with aclosing(site.client.finished("store", models=[site.model], redeliver_after=0.001)) as feed:
        assert {(await soon(anext(feed))).id for _ in range(2)} == set(ids[1:])


async def test_nothing_stays_after_retention_and_the_last_worker(site):
    worker = await site.worker(retention=0.1)
    done, cancelled = await site.submit(), await site.submit(tenant="other")
    await finish(await claim(worker))
    await site.client.cancel(cancelled.id)
    await site.stop(worker)
    await until(lambda: site.key_names() == [])
    for call in (site.client.follow(done.id).result, done.info, done.snapshot, done.position):
        with pytest.raises(ReplyNotFound):
            await soon(call())
    await site.client.cancel(done.id)
    assert site.key_names() == []


async def test_delete_removes_a_reply_in_any_state(site):
    worker = await site.worker()
    replies = [await site.submit() for _ in range(3)]
    await finish(await claim(worker))
    job = await claim(worker)
    await say(job, "a")
    for reply in replies:
        await site.client.delete(reply.id)
        with pytest.raises(ReplyNotFound):
            await soon(reply.result())
    await soon(job.interrupted())
    await site.stop(worker)
    assert site.key_names() == []


async def test_drained_worker_stops_claiming_and_hands_over_as_it_leaves(site):
    worker = await site.worker()
    reply = await site.submit()
    job = await claim(worker)
    claiming = site.start(worker.claim())
    worker.drain()
    assert await soon(claiming) is None
    await job.send(token(job, "last words"))
    await site.stop(worker)
    assert (await reply.position(), text_of(await reply.snapshot())) == (0, "last words")
    assert (await site.status()).workers == []
