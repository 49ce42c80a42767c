"""What a submit stores, for how long, and at whose cost."""

import asyncio
import time
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from harness.pictures import image_part, noise
from harness.redis_servers import HOST, RedisServer
from harness.waiting import SECOND, soon, until
from tests.support.proxy import Proxy
from tests.support.queues import QueueRig, claim, claims_nothing, finish, say
from worker.coordinators.base import Interruption, Slots
from worker.errors import (
    ContextOverflow,
    FatalError,
    IdempotencyConflict,
    InvalidRequest,
    QueueFull,
    QueueUnavailable,
    StreamBroken,
    TooManyOpenReplies,
)
from worker.protocol.state import ReplyState
from worker.queue.store import QueueStore
from worker.queue.submission import Submission

MEGABYTE = 2**20
LONG = "x" * MEGABYTE


def copies(site, count, text="Hi", **options):
    return site.client.submit_copies(text, model=site.model, copies=count, **options)


async def fail(job, error):
    await soon(job.commit(ReplyState(job.request.id).failure(error)))


async def test_copies_get_one_request_with_ids_and_seeds_of_their_own(anywhere):
    replies = await copies(anywhere, 3, seed=2**64 - 2, user="ada", metadata={"row": 1})
    worker = await anywhere.worker()
    jobs = {job.request.id: job for job in [await claim(worker) for _ in replies]}
    requests = [jobs[reply.id].request for reply in replies]
    assert [request.parameters.seed for request in requests] == [2**64 - 2, 2**64 - 1, 0]
    assert {(request.input, request.user) for request in requests} == {("Hi", "ada")}
    await asyncio.gather(*map(finish, jobs.values()))
    async with aclosing(anywhere.client.finished("store", models=[anywhere.model])) as feed:
        assert [(await soon(anext(feed))).metadata for _ in replies] == [{"row": 1}] * 3


async def test_copies_are_stored_once_and_only_until_the_last_has_ended(here):
    first, *others = await copies(here, 32, LONG)
    assert MEGABYTE < here.stored_bytes() < 2 * MEGABYTE
    for reply in others:
        await here.client.cancel(reply.id)
    job = await claim(await here.worker())
    assert (job.request.id, job.request.input, job.request.parameters.seed) == (first.id, LONG, None)
    await finish(job)
    assert here.stored_bytes() < MEGABYTE / 4


async def test_copies_are_queued_all_or_none(here):
    with pytest.raises(TooManyOpenReplies):
        await copies(here, 3, max_open=2)
    with pytest.raises(InvalidRequest, match="copies"):
        await copies(here, 129)
    assert here.key_names() == []
    await copies(here, 2, max_open=2, tenant="a")
    assert [await here.client.open_replies(here.model, tenant) for tenant in "ab"] == [2, 0]


async def test_copies_under_a_key_are_one_request(here):
    first, again = [await copies(here, 2, idempotency_key="k") for _ in range(2)]
    assert [reply.id for reply in first] == [reply.id for reply in again]
    for count in (1, 3):
        with pytest.raises(IdempotencyConflict):
            await copies(here, count, idempotency_key="k")


async def test_no_copy_is_answered_from_a_later_request_under_its_key(here):
    old = await copies(here, 3, "old", idempotency_key="k")
    await here.client.delete(old[0].id)
    new = await copies(here, 2, "new", idempotency_key="k")
    worker = await here.worker()
    jobs = [await claim(worker) for _ in new]
    assert {(job.request.id, job.request.input) for job in jobs} == {(reply.id, "new") for reply in new}
    assert await claims_nothing(worker)


@pytest.mark.parametrize("slots", [1, 3, 16])
async def test_copies_that_kill_workers_kill_no_more_than_one_job_would(here, slots):
    replies = await copies(here, 8)
    ending = asyncio.gather(*(reply.result() for reply in replies), return_exceptions=True)
    deaths = 0
    while not ending.done():
        worker = await here.worker(concurrency=slots)
        claiming = here.start(worker.claim_within(Slots(slots)))
        await soon(asyncio.wait([claiming, ending], return_when=asyncio.FIRST_COMPLETED))
        if claiming.done():
            await here.stop(worker, FatalError())
            deaths += 1
    assert deaths == 3
    assert [error.code for error in ending.result()] == ["poison_job"] * 8


async def test_copies_on_workers_that_die_together_count_one_death(here):
    replies, workers = await copies(here, 4), [await here.worker() for _ in range(4)]
    for worker in workers:
        await claim(worker)
    for worker in workers:
        await here.stop(worker, FatalError())
    heir = await here.worker()
    for _ in replies:
        await finish(await claim(heir), "fine")
    assert [(await soon(reply.result())).text for reply in replies] == ["fine"] * 4


async def test_copies_of_a_suspect_run_on_one_worker_at_a_time(here):
    await copies(here, 3)
    for _ in range(2):
        await claim(worker := await here.worker())
        await here.stop(worker, FatalError())
    first, second = await here.worker(), await here.worker()
    jobs = [await claim(first), await claim(first)]
    assert await claims_nothing(second)
    await asyncio.gather(*map(finish, jobs))
    assert await claim(second)


@pytest.mark.parametrize(
    ("bound", "ending", "is_kept"),
    [
        (False, "success", True),
        (False, StreamBroken(), True),
        (False, ContextOverflow(), False),
        (True, "success", False),
        (True, "cancel", False),
    ],
)
async def test_input_of_a_bound_or_refused_reply_goes_when_it_ends(here, bound, ending, is_kept):
    options = {"bound": bound, "tenant": "acme", "metadata": {"a": 1, "b": 2}, "idempotency_key": "k"}
    reply = await here.submit(LONG, **options)
    job = await claim(await here.worker())
    if ending == "cancel":
        await here.client.cancel(reply.id)
    else:
        await (finish(job) if ending == "success" else fail(job, ending))
    assert (here.stored_bytes() > MEGABYTE) == is_kept
    async with aclosing(here.client.finished("store")) as feed:
        done = await soon(anext(feed))
    assert (done.tenant, done.metadata) == ("acme", {"a": 1, "b": 2})
    assert (await here.submit(LONG, **options | {"metadata": {"b": 2, "a": 1}})).id == reply.id


@pytest.fixture
async def small():
    with RedisServer("maxmemory 32mb") as redis:
        async with QueueRig(redis) as site:
            yield site


async def fill(site, **options):
    """Submit until that is refused. Returns the replies, and the error."""
    replies = []
    while len(replies) < 100:
        try:
            replies.append(await site.submit(LONG, **options))
        except QueueFull as error:
            return replies, error
    raise AssertionError("Nothing was refused.")


async def test_tenant_that_fills_its_share_of_memory_leaves_room_for_others(small):
    replies, error = await fill(small, tenant="hog")
    assert len(replies) > 12
    assert "share of Redis's memory" in str(error)
    await small.submit("x" * 100_000, tenant="other")
    for reply in replies:
        await small.client.delete(reply.id)
    await small.submit(LONG, tenant="hog")


async def test_images_count_towards_the_share(small):
    chat = [{"role": "user", "parts": [image_part(noise(2 * MEGABYTE))]}]
    with pytest.raises(QueueFull, match="share of Redis's memory"):  # noqa: PT012
        for _ in range(20):
            await small.submit(chat, tenant="hog")
    await small.submit(tenant="other")


async def test_refused_requests_use_up_no_share(small):
    worker = await small.worker()
    for _ in range(62):
        await small.submit(LONG, max_open=1)
        await fail(await claim(worker), ContextOverflow())
    assert small.stored_bytes() < MEGABYTE


async def test_logs_count_towards_the_share_until_they_expire(small):
    worker, reply = await small.worker(retention=0.2), await small.submit(tenant="hog")
    job = await claim(worker)
    for _ in range(26):
        await say(job, *["x" * 10_000] * 100)
    with pytest.raises(QueueFull, match="share"):
        await small.submit(tenant="hog")
    await small.client.cancel(reply.id)
    await until(lambda: "charges" not in small.key_names())
    await small.submit(tenant="hog")


async def test_charge_for_an_expired_reply_is_dropped_while_others_stay(here):
    worker = await here.worker(retention=0.1)
    await here.submit(LONG, tenant="gone")
    await finish(await claim(worker))
    await here.stop(worker)
    await here.worker()
    await here.submit(tenant="open")

    def total():
        return int(here.redis.call("HGET", here.queue.prefix + "charges", "total"))

    await until(lambda: 0 < total() < 10_000)


async def test_tenant_that_fills_the_waiting_limit_locks_nobody_out(here):
    client = await here.new_client(max_waiting=6)

    async def admitted(tenant):
        for count in range(100):
            try:
                await client.submit("Hi", model=here.model, tenant=tenant)
            except QueueFull:
                return count
        raise AssertionError("Nothing was refused.")

    assert [await admitted(tenant) for tenant in "abcdea"] == [6, 3, 2, 1, 0, 0]


@pytest.mark.parametrize("gives_up", ["timeout", "cancel", "exit"])
async def test_submit_that_failed_while_redis_stood_still_never_runs(here, gives_up):
    client = await here.new_client(timeout=0.3 * SECOND if gives_up != "cancel" else 30)
    await client.cancel((await client.submit("Loads the scripts", model=here.model)).id)
    here.redis.freeze()
    submitting = here.start(client.submit("Hi", model=here.model))
    if gives_up == "cancel":
        await asyncio.wait([submitting], timeout=0.1)
        submitting.cancel()
    await asyncio.wait([submitting])
    assert submitting.cancelled() or isinstance(submitting.exception(), QueueUnavailable)
    if gives_up == "exit":
        await client.__aexit__()
    here.redis.thaw()
    await soon(client._resources.withdrawals.wait())
    assert await claims_nothing(await here.worker())


@pytest.fixture
async def unanswered(here):
    """Submits through a network that fails once Redis has the job. Call `mend` on its `proxy`."""
    async with (
        Proxy(here.redis.port) as proxy,
        QueueRig(SimpleNamespace(url=f"redis://{HOST}:{proxy.port}")) as far,
    ):
        client = await far.new_client(timeout=0.3 * SECOND)

        async def submit(**options):
            proxy.lose_answer_to(b"my prompt", and_cut=True)
            with pytest.raises(QueueUnavailable):
                await client.submit("my prompt", model=here.model, **options)

        async def mend():
            proxy.mend()
            await soon(client._resources.withdrawals.wait())

        yield SimpleNamespace(submit=submit, mend=mend)


@pytest.mark.parametrize("key", [None, "k"])
async def test_submit_whose_answer_never_came_is_withdrawn(here, unanswered, key):
    await unanswered.submit(idempotency_key=key)
    assert (await here.status()).waiting == 1
    await unanswered.mend()
    assert here.key_names() == []


async def test_withdrawal_spares_the_reply_that_a_repeat_was_given(here, unanswered):
    await unanswered.submit(idempotency_key="k")
    reply = await here.submit("my prompt", idempotency_key="k")
    await unanswered.mend()
    assert await reply.position() == 0


@pytest.mark.parametrize("key", [None, "k"])
async def test_withdrawn_job_that_has_begun_is_cancelled_unless_a_repeat_can_find_it(here, unanswered, key):
    await unanswered.submit(idempotency_key=key)
    job = await claim(await here.worker())
    await say(job, "a")
    await unanswered.mend()
    assert (await here.client.follow(job.request.id).info()).state == ("running" if key else "ended")
    if not key:
        assert await soon(job.interrupted()) is Interruption.CANCELLED


async def test_a_withdrawal_counts_only_once_a_replica_has_it():
    """Otherwise a failover brings back a job that nobody knows of, and that may pause for a day."""
    with RedisServer() as master, RedisServer(f"replicaof {HOST} {master.port}") as replica:
        await until(lambda: master.info("replication").get("slave0", {}).get("state") == "online")
        async with QueueRig(master) as rig:
            client = await rig.new_client(timeout=0.3 * SECOND)
            submission = Submission("Hi", {"model": rig.model, "trace": {}})
            replica.freeze()
            with pytest.raises(QueueUnavailable):
                await QueueStore(client._servers, rig.queue).withdraw(submission.ids, submission.nonce, 0)
            replica.thaw()


async def test_submit_that_arrives_after_its_withdrawal_is_refused(here):
    submission = Submission("Hi", {"model": here.model, "trace": {}})
    store = QueueStore(here.client._servers, here.queue)
    await store.withdraw(submission.ids, submission.nonce, round(time.time() * 1000) + 60_000)
    assert await store.submit(submission, 10) == ["late"]


@pytest.mark.parametrize("begun", [0, 1])
async def test_withdrawal_keeps_all_keyed_copies_if_one_has_begun(here, begun):
    submission = Submission("Hi", {"model": here.model, "copies": 2, "idempotency_key": "k", "trace": {}})
    store = QueueStore(here.client._servers, here.queue)
    await store.submit(submission, 10)
    worker = await here.worker()
    jobs = {job.request.id: job for job in [await claim(worker), await claim(worker)]}
    await say(jobs[submission.ids[begun]], "a")
    await store.withdraw(submission.ids, submission.nonce, submission.not_after)
    repeats = await copies(here, 2, idempotency_key="k")
    assert [(await reply.info()).state for reply in repeats] == ["running"] * 2
    assert len(await repeats[begun].snapshot()) == 1


async def test_waiting_jobs_are_not_charged_for_logs_that_they_do_not_have(here):
    def charged():
        return int(here.redis.call("HGET", here.queue.prefix + "charges", "total"))

    replies = [await here.submit() for _ in range(100)]
    assert charged() < 2 * here.stored_bytes()
    await say(await claim(await here.worker()), "a")
    before = charged()
    await here.client.cancel(replies[-1].id)
    assert charged() - before > 3000


@pytest.mark.parametrize(("count", "bound"), [(1, False), (1, True), (8, False), (8, True)])
async def test_large_metadata_is_kept_once_for_a_request(here, count, bound):
    replies = await copies(here, count, bound=bound, tenant="acme", user="ada", metadata={"a": LONG})
    assert here.stored_bytes() < 3 * MEGABYTE
    for reply in replies:
        await here.client.cancel(reply.id)
    assert here.stored_bytes() < 1.5 * MEGABYTE
    assert all(here.redis.call("PTTL", key) > 0 for key in here.redis.keys("*"))
    assert MEGABYTE < int(here.redis.call("HGET", here.queue.prefix + "charges", "total")) < 1.5 * MEGABYTE
    async with aclosing(here.client.finished("store", models=[here.model])) as feed:
        for _ in replies:
            done = await soon(anext(feed))
            assert (done.tenant, done.user, done.metadata) == ("acme", "ada", {"a": LONG})
    for reply in replies:
        await here.client.delete(reply.id)
    assert here.key_names() == []


async def test_shared_metadata_outlives_the_copy_that_is_deleted_first(anywhere):
    first, second, _ = await copies(anywhere, 3, metadata={"a": LONG})
    await anywhere.client.delete(first.id)
    await anywhere.client.cancel(second.id)
    async with aclosing(anywhere.client.finished("store", models=[anywhere.model])) as feed:
        assert (await soon(anext(feed))).metadata == {"a": LONG}
