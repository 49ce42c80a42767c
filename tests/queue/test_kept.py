"""Attachments, summaries and turns, on every kind of Redis, with each call sent twice as after a timeout."""

from tests.support.queues import claim, finish
from worker.client import kept_store, router_of
from worker.queue.kept import Turn


async def test_turns_are_added_and_released_once(anywhere):
    new_turn_id = router_of(anywhere.client).new_turn_id
    first = Turn(await new_turn_id(anywhere.model, None), None, b"one", "acme", None, None)
    second, third = [
        first._replace(id=await new_turn_id("other", first.id), parent=first.id) for _ in range(2)
    ]
    store = kept_store(anywhere.client, first.id)
    for turn in (first, first, second, second, third._replace(content=b"three")):
        await store.add_turn(turn)
    for turn in (first, first, second, second):
        await store.release_turn(turn.id)
    assert await store.read_turns(third.id) == ["one", "three"]
    await store.release_turn(third.id)
    assert await store.read_turns(first.id) == []


async def test_only_the_first_summary_of_the_log_that_redis_has_is_kept(anywhere):
    worker, reply = await anywhere.worker(), await anywhere.submit(tenant="acme", attachment="head")
    store = kept_store(anywhere.client, reply.id)
    assert await store.summarize(reply.id, "0-", b"while it is open") is None
    await finish(await claim(worker))
    assert await store.summarize(reply.id, "1-abc", b"of a log that a failover lost") is None
    cursor = (await reply.result()).cursor
    ended_at = await store.summarize(reply.id, cursor, b"first")
    assert await store.summarize(reply.id, cursor, b"second") == ended_at
    assert await store.read_kept([reply.id], "acme") == {reply.id: ("head", "first", ended_at)}
    assert await store.read_kept([reply.id], "other") == {}
