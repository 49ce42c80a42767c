"""What the client refuses, and how it closes. tests/coordinators/redis has the rest."""

import asyncio
import gc
import weakref
from contextlib import suppress

import pytest

from harness.schemas import chain_of_definitions, shared_constant
from harness.waiting import soon, until
from worker import Client
from worker.errors import IdempotencyConflict, InvalidRequest, QueueUnavailable, ReplyNotFound


@pytest.fixture
async def client(redis):
    async with Client(redis.url) as client:
        yield client


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"input": ""}, "input"),
        ({"input": []}, "input"),
        ({"input": None}, "input"),
        ({"input": "\ud83d"}, "input"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "role"),
        ({"model": ""}, "model"),
        ({"model": None}, "model"),
        ({"tenant": ""}, "tenant"),
        ({"tenant": 7}, "tenant"),
        ({"priority": 101}, "priority"),
        ({"deadline": 0}, "deadline"),
        ({"deadline": float("nan")}, "deadline"),
        ({"idempotency_key": ""}, "idempotency_key"),
        ({"max_open": -1}, "max_open"),
        ({"metadata": {"a": object()}}, "metadata"),
        ({"metadata": {"a": "\ud83d"}}, "metadata"),
        ({"temperature": -1}, "temperature"),
        ({"tools": [{"name": "a", "parameters": shared_constant()}]}, "tools"),
        ({"grammar": {"type": "json", "value": chain_of_definitions()}}, "grammar"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"top_k": 1, "sampling_parameters": {"top_p": 0.5}}, "top_k"),
    ],
)
async def test_bad_argument_is_named_and_queues_nothing(client, redis, arguments, field):
    with pytest.raises(InvalidRequest, match=field):
        await client.submit(**{"input": "Hi", "model": "m"} | arguments)
    assert redis.keys() == []


@pytest.mark.parametrize("reply_id", ["nonsense", "0" * 12 + "-" + "0" * 32])
async def test_unknown_reply_is_not_found_and_leaves_no_key(client, redis, reply_id):
    reply = client.follow(reply_id)
    for call in (reply.result, reply.info, reply.snapshot, reply.position):
        with pytest.raises(ReplyNotFound):
            await soon(call())
    assert redis.keys() == []


async def test_ids_of_many_unknown_queues_do_not_pile_up_connections(client, redis):
    replies = [client.follow(f"{number:012x}-{0:032x}") for number in range(100)]
    results = await asyncio.gather(*(reply.result() for reply in replies), return_exceptions=True)
    assert {type(result) for result in results} == {ReplyNotFound}
    assert redis.info("clients")["connected_clients"] < 10


async def test_retry_under_another_trace_is_the_same_request(client, redis):
    ids = set()
    for parent in ("first", "second"):
        ids.add((await client.submit("Hi", model="m", idempotency_key="k", trace={"traceparent": parent})).id)
    [key] = redis.keys("*:reply:*")
    assert len(ids) == 1
    assert '"traceparent":"first"' in redis.call("HGET", key, "request")


async def test_repeat_with_its_json_keys_in_another_order_is_the_same_request(client):
    def submit(a, b):
        schema = {"type": "object", "properties": {a: {}, b: {}}}
        options = {"metadata": {a: a, b: b}, "logit_bias": {ord(a): 1, ord(b): 1}}
        return client.submit(
            "Hi", model="m", idempotency_key="k", grammar={"type": "json", "value": schema}, **options
        )

    assert (await submit("a", "b")).id == (await submit("b", "a")).id
    with pytest.raises(IdempotencyConflict):
        await submit("a", "c")


async def test_closing_wakes_its_readers_and_leaves_no_task_or_connection(redis):
    before = asyncio.all_tasks()
    async with Client(redis.url) as client:
        reading = asyncio.create_task((await client.submit("Hi", model="m")).result())
        await until(lambda: redis.call("PUBSUB", "SHARDCHANNELS"))
    with pytest.raises(QueueUnavailable, match="closed"):
        await soon(reading)
    with pytest.raises(QueueUnavailable, match="closed"):
        await client.submit("Hi", model="m")
    await until(lambda: asyncio.all_tasks() == before)
    await until(lambda: redis.info("clients")["connected_clients"] == 1)


def test_one_client_serves_one_event_loop_after_another_and_leaves_no_connection(redis):
    client = Client(redis.url)

    async def view(earlier):
        reply = await client.submit("Hi", model="m")
        await client.cancel(reply.id)
        await soon((earlier or reply).result())
        return client.follow(reply.id)

    reply = None
    for _ in range(3):
        reply = asyncio.run(view(reply))
        asyncio.run(until(lambda: redis.info("clients")["connected_clients"] == 1))


def test_a_client_does_not_keep_the_loops_that_have_ended(redis):
    client = Client(redis.url)

    async def view():
        await client.models()
        return weakref.ref(asyncio.get_running_loop())

    first, _ = asyncio.run(view()), asyncio.run(view())
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("name", ["function_call", "audio"])
async def test_a_saved_message_is_refused_if_the_model_would_miss_part_of_it(client, name):
    with pytest.raises(InvalidRequest, match=f"input.0.{name}"):
        await client.submit([{"role": "assistant", "content": None, name: {"name": "f"}}], model="m")
    await client.submit([{"role": "assistant", "content": "Yes", name: None}], model="m")


async def test_a_loop_in_another_thread_closes_only_its_own_connections(client):
    async def elsewhere():
        async with client:
            await client.cancel(reply.id)

    reply = await client.submit("Hi", model="m")
    final, _ = await soon(asyncio.gather(reply.result(), asyncio.to_thread(asyncio.run, elsewhere())))
    assert final.finish_reason == "cancelled"
    assert await client.models() == []


def test_a_task_that_the_end_of_its_loop_cancels_can_still_use_the_client(redis):
    client, replies, tasks = Client(redis.url), [], []

    async def chat():
        replies.append(await client.submit("Hi", model="m"))
        try:
            await replies[0].result()
        finally:
            await client.cancel(replies[0].id)

    async def main():
        tasks.append(asyncio.create_task(chat()))
        await until(lambda: replies)

    asyncio.run(main())
    assert asyncio.run(soon(replies[0].result())).finish_reason == "cancelled"


async def test_a_large_submit_is_not_taken_for_an_outage_while_it_is_on_its_way(redis, monkeypatch):
    monkeypatch.setattr("worker.queue.connection.node.MIN_BYTES_PER_SECOND", 1000)

    async def is_connected():
        with suppress(QueueUnavailable):
            return await client.submit("Hi", model="m")

    async with Client(redis.url, timeout=0.2) as client:
        await until(is_connected)
        redis.freeze()
        try:
            large = asyncio.create_task(client.submit("x" * 10**6, model="m"))
            with pytest.raises(QueueUnavailable):
                await client.submit("Hi", model="m")
        finally:
            redis.thaw()
        assert await soon(large)
