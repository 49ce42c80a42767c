import asyncio

import pytest

from harness.redis_servers import RedisServer
from harness.waiting import soon, until
from tests.support.queues import QueueRig, say
from worker.errors import QueueUnavailable
from worker.gateway.service import MAX_CALLS_AT_ONCE, ReplyService
from worker.queue.store import QueueStore


class SlowClient:
    """Answers `status` with its argument, or with `error`, once `answer` is set."""

    def __init__(self, error=None):
        self.error, self.begun, self.answer = error, [], asyncio.Event()

    async def status(self, models):
        self.begun.append(models)
        await self.answer.wait()
        if self.error:
            raise self.error
        return models


async def test_a_burst_goes_a_few_at_a_time_and_in_order():
    service = ReplyService(client := SlowClient(), outage_timeout=0)
    burst = asyncio.gather(*map(service.status, range(100)))
    assert len(await until(lambda: client.begun)) == MAX_CALLS_AT_ONCE
    client.answer.set()
    assert await soon(burst) == client.begun == list(range(100))


async def test_those_in_line_do_not_each_wait_for_a_redis_that_is_away():
    service = ReplyService(client := SlowClient(QueueUnavailable), outage_timeout=0)
    burst = asyncio.gather(*map(service.status, range(100)), return_exceptions=True)
    await until(lambda: client.begun)
    client.answer.set()
    assert ({type(result) for result in await burst}, len(client.begun)) == (
        {QueueUnavailable},
        MAX_CALLS_AT_ONCE,
    )
    client.error = None
    assert await service.status("back") == "back"


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_few_long_logs_are_read_at_once_and_other_calls_pass_them(monkeypatch, is_cancelled):
    reading, go_on, read_ranges = [], asyncio.Event(), QueueStore.read_ranges

    async def held(store, ranges):
        if len(ranges) > 1:
            reading.append(ranges)
            await go_on.wait()
        return await read_ranges(store, ranges)

    monkeypatch.setattr(QueueStore, "read_ranges", held)
    with RedisServer() as redis:
        async with QueueRig(redis) as rig:
            (long, job), short = await rig.running(), await rig.submit()
            await say(job, *["x"] * 300)
            if is_cancelled:
                await rig.client.cancel(long.id)
            service = ReplyService(rig.client, outage_timeout=0)
            reads = rig.start(asyncio.gather(*(service.progress(long.id) for _ in range(24))))
            await until(lambda: len(reading) >= 2)
            assert (await soon(service.progress(short.id)))[0] is None
            assert await soon(service.success(long.id, "default")) is None
            assert len(reading) == 2
            go_on.set()
            for last, state in await soon(reads):
                assert (last if is_cancelled else state.success("length")).text == "x" * 300
