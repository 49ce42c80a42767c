import asyncio

from harness.waiting import soon, until
from worker.errors import QueueUnavailable
from worker.gateway.limiter import CALLS_AT_ONCE, CallLimiter


async def test_a_crowd_goes_a_few_at_a_time_and_in_order():
    limiter, begun, answer = CallLimiter(), [], asyncio.Event()

    async def call(number):
        begun.append(number)
        await answer.wait()
        return number

    crowd = asyncio.gather(*(limiter.through(call(number)) for number in range(100)))
    assert len(await until(lambda: begun)) == CALLS_AT_ONCE
    answer.set()
    assert await soon(crowd) == begun == list(range(100))


async def test_those_in_line_do_not_each_wait_for_a_redis_that_is_away():
    limiter, attempts = CallLimiter(), []

    async def call():
        attempts.append(None)
        await asyncio.sleep(0)
        raise QueueUnavailable

    results = await asyncio.gather(*(limiter.through(call()) for _ in range(100)), return_exceptions=True)
    assert ({type(result) for result in results}, len(attempts)) == ({QueueUnavailable}, CALLS_AT_ONCE)
    assert await limiter.through(asyncio.sleep(0, "back")) == "back"
