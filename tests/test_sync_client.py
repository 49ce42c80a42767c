"""The blocking client: from many threads, across a fork, and at a program's end."""

import asyncio
import gc
import inspect
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.redis_servers import RedisServer
from harness.waiting import DEADLINE, soon, until
from tests.support.queues import QueueRig, claim, finish, say
from worker import Client, Reply, SyncClient, SyncReply
from worker.errors import InvalidRequest, QueueUnavailable


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def site(redis):
    async with QueueRig(redis) as rig:
        yield rig


def client_threads():
    return [thread for thread in threading.enumerate() if thread.name == "chat-worker-client"]


@pytest.mark.parametrize(("blocking", "original"), [(SyncClient, Client), (SyncReply, Reply)])
def test_every_method_is_there_with_the_same_arguments(blocking, original):
    names = [name for name, value in vars(original).items() if name[0] != "_" and inspect.isfunction(value)]
    assert names
    for name in names:
        assert inspect.signature(getattr(blocking, name)) == inspect.signature(getattr(original, name))
    assert inspect.signature(SyncClient) == inspect.signature(Client)


async def test_threads_share_a_client_and_each_gets_its_own_reply(site):
    def chat(text):
        reply = client.submit(text, model=site.model)
        events = iter(reply)
        first = next(events)
        rest = list(client.follow(reply.id, after=first.cursor))
        return first.text, rest[-1].text, reply.result().text

    worker, texts = await site.worker(concurrency=8), [f"chat {number}" for number in range(8)]
    with ThreadPoolExecutor(8) as threads, SyncClient(site.redis.url) as client:
        chats = [asyncio.wrap_future(threads.submit(chat, text)) for text in texts]
        for job in [await claim(worker) for _ in texts]:
            await say(job, job.request.input)
            await finish(job, job.request.input)
        assert await soon(asyncio.gather(*chats)) == [(text,) * 3 for text in texts]
        assert len(client_threads()) == 1
    assert not client_threads()


def test_errors_are_raised_as_they_are(redis):
    with SyncClient(redis.url) as client, pytest.raises(InvalidRequest, match="temperature"):
        client.submit("Hi", model="m", temperature=-1)


def test_an_interrupt_cancels_the_call_that_it_stops(redis, monkeypatch):
    cancelled, main = threading.Event(), threading.get_ident()

    async def interrupt_and_wait(servers):
        try:
            while True:  # until a signal finds the caller waiting
                signal.pthread_kill(main, signal.SIGUSR1)
                await asyncio.sleep(0.05)
        finally:
            cancelled.set()

    def interrupt(number, frame):
        if frame.f_code.co_name == "wait" and frame.f_back.f_code.co_name == "result":
            raise KeyboardInterrupt

    monkeypatch.setattr("worker.queue.directory.Directory.models", interrupt_and_wait)
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with SyncClient(redis.url) as client:
            with pytest.raises(KeyboardInterrupt):
                client.models()
            assert cancelled.wait(DEADLINE)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_the_feed_acknowledges_only_what_the_caller_went_past(redis):
    with SyncClient(redis.url) as client:
        replies = client.submit_copies("Hi", model="fed", copies=3)
        for reply in replies:
            client.cancel(reply.id)
        feed = client.finished("store", models=["fed"])
        assert [next(feed).id, next(feed).id] == [replies[0].id, replies[1].id]
    with SyncClient(redis.url) as client:
        feed = client.finished("store", models=["fed"], redeliver_after=0.001)
        assert {next(feed).id, next(feed).id} == {replies[1].id, replies[2].id}


async def test_closing_wakes_a_thread_that_waits_and_refuses_later_calls(site):
    client = SyncClient(site.redis.url)
    waiting = site.start(asyncio.to_thread(client.submit("Hi", model=site.model).result))
    await until(lambda: site.redis.call("PUBSUB", "SHARDCHANNELS"))
    client.close()
    client.close()
    with pytest.raises(QueueUnavailable, match="closed"):
        await soon(waiting)
    with pytest.raises(QueueUnavailable, match="closed"):
        client.models()


async def test_a_client_that_is_dropped_closes_once_its_replies_are_too(redis):
    reply = SyncClient(redis.url).submit("Hi", model="m")
    gc.collect()
    assert reply.info().state == "waiting"
    del reply
    gc.collect()
    await until(lambda: not client_threads() and redis.info("clients")["connected_clients"] == 1)


async def test_dropping_a_client_under_a_lock_that_its_thread_needs_is_no_deadlock(redis, monkeypatch):
    """The garbage collector runs wherever memory is allocated, such as inside the logging module."""
    lock, close = threading.Lock(), Client.__aexit__

    async def close_with_lock(client):
        with lock:
            await close(client)

    def drop():
        client = SyncClient(redis.url)
        client.models()
        with lock:
            del client

    monkeypatch.setattr(Client, "__aexit__", close_with_lock)
    monkeypatch.setattr("worker.sync_client.CLOSE_TIMEOUT", 0)
    dropping = threading.Thread(target=drop, daemon=True)
    dropping.start()
    await until(lambda: not dropping.is_alive() and not client_threads())


FORKING = """
import os, sys, threading
from worker import SyncClient

client = SyncClient(sys.argv[1])
reply = client.submit("Hi", model="forked")
if os.fork() == 0:
    client.cancel(reply.id)
    sys.exit()
os.wait()
left_open = client.finished("store", models=["forked"])
print(reply.result().finish_reason, next(left_open).id == reply.id)

def outlast_the_main_thread():
    threading.main_thread().join()
    with SyncClient(sys.argv[1].replace("127.0.0.1", "localhost"), timeout=5) as late:
        print(late.follow(reply.id).info().state)

threading.Thread(target=outlast_the_main_thread).start()
"""


async def test_it_works_across_a_fork_and_after_the_main_thread_and_ends_quietly(redis):
    program = await asyncio.create_subprocess_exec(
        sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, redis.url, stdout=-1, stderr=-1
    )
    assert await asyncio.wait_for(program.communicate(), DEADLINE) == (b"cancelled True\nended\n", b"")
