"""What the queue does for jobs that nobody is watching, and for workers that go wrong."""

import asyncio

import pytest

from harness.tool_scripts import call, turns
from harness.waiting import soon, until
from tests.support.queues import claim, claims_nothing
from tests.support.replies import HANG, Script, Weather
from worker.errors import BackendUnavailable, QueueFull, ReplyFailed
from worker.protocol import ToolResultResponse


async def test_an_overdue_job_makes_room_for_a_new_one_with_no_worker_or_reader(here):
    await here.submit(deadline=0.05, max_open=1)

    async def is_accepted():
        try:
            return await here.submit(max_open=1)
        except QueueFull:
            return None

    await until(is_accepted)


async def test_a_busy_worker_ends_overdue_jobs_that_it_never_claims(here):
    await here.worker()
    reply = await here.submit(deadline=0.05)
    done = await soon(anext(here.client.finished("archive")))
    assert (done.id, done.final.code) == (reply.id, "deadline_exceeded")
    assert not here.redis.keys("*deadlines")


async def test_a_paused_worker_keeps_a_reply_until_its_running_tool_has_answered(here, monkeypatch):
    monkeypatch.setattr("worker.reply.runner.PROBE_INTERVAL", 0.01)
    weather, answered = Weather(), asyncio.get_running_loop().create_future()
    weather.behaviour = lambda _: answered
    backend = Script(turns(call(city="Oslo"), "Done"), faults=[(1, HANG)])
    runner = await here.runner(backend, concurrency=2, toolbox=weather, tools=["weather"])
    streaming = await here.submit()
    await until(lambda: backend.sent)
    calling = await here.submit([{"role": "user", "content": "Hi"}], plugins=["weather"])
    await until(lambda: weather.runs)

    peer = await here.worker(tools=["weather"])
    backend.down = BackendUnavailable("down")
    assert (await claim(peer)).request.id == streaming.id
    assert (await claims_nothing(peer), runner.is_ready) == (True, False)
    backend.faults.append((0, HANG))
    answered.set_result("Rain")
    heir = await claim(peer)
    results = [event.content for event in heir.history if isinstance(event, ToolResultResponse)]
    assert (heir.request.id, results) == (calling.id, ["Rain"])


async def test_any_crash_counts_against_the_job(here):
    reply = await here.submit()
    for _ in range(3):
        await claim(worker := await here.worker())
        await here.stop(worker, RuntimeError("a bug"))
    await here.submit()
    await claim(await here.worker())
    with pytest.raises(ReplyFailed, match="kept dying"):
        await soon(reply.result())


async def test_a_draining_worker_whose_backend_is_down_keeps_a_reply_until_a_peer_is_ready(here, monkeypatch):
    monkeypatch.setattr("worker.reply.runner.PROBE_INTERVAL", 0.02)
    backend = Script(["a", "b"], faults=[(1, HANG)])
    runner, reply = await here.runner(backend, concurrency=1), await here.submit()
    await until(lambda: backend.sent)
    backend.down = BackendUnavailable("down")
    await until(lambda: not runner.is_ready)
    runner.drain()
    await until(lambda: runner._failed_probes > 20 or runner.task.done())
    assert (await reply.info()).state == "running"

    await here.worker(concurrency=0)  # Ready, but with no room: only a forced release reaches it.
    await soon(runner.task)
    assert (await reply.info()).state == "waiting"
