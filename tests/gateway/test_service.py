import asyncio

from harness.waiting import soon, until
from worker.errors import QueueUnavailable
from worker.gateway.service import MAX_CALLS_AT_ONCE, ReplyService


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
