"""What the queue does for jobs that nobody is watching, and for workers that go wrong."""

import pytest

from harness.waiting import soon, until
from tests.support.queues import claim
from worker.coordinators.base import Interruption
from worker.errors import QueueFull, ReplyFailed
from worker.protocol import ToolCall, ToolCallResponse, ToolResultResponse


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


async def test_a_paused_worker_keeps_a_reply_until_its_running_tool_has_answered(here):
    worker, _ = await here.worker(), [await here.submit() for _ in range(2)]
    calling, other = await claim(worker), await claim(worker)
    await calling.commit(ToolCallResponse(request_id=calling.request.id, call=ToolCall(id="c", name="t")))
    await here.worker()
    worker.pause()
    assert await soon(other.interrupted()) is Interruption.LOST
    await calling.commit(ToolResultResponse(request_id=calling.request.id, call_id="c", content="Done"))
    assert await soon(calling.interrupted()) is Interruption.LOST


async def test_any_crash_counts_against_the_job(here):
    reply = await here.submit()
    for _ in range(3):
        await claim(worker := await here.worker())
        await here.stop(worker, RuntimeError("a bug"))
    await here.submit()
    await claim(await here.worker())
    with pytest.raises(ReplyFailed, match="kept dying"):
        await soon(reply.result())
