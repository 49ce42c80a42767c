import asyncio
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness.redis_servers import RedisServer
from harness.waiting import soon, until
from tests.gateway.rig import CHAT
from tests.support.queues import QueueRig, say
from worker.errors import QueueUnavailable
from worker.gateway.call_lines import CallLines
from worker.gateway.service import MAX_CALLS_AT_ONCE, ReplyService
from worker.queue.store import QueueStore
from worker.telemetry import traces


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


async def test_the_span_of_a_submit_joins_its_caller_to_the_job_and_covers_the_wait(rig, monkeypatch):
    is_waiting, go_on, run = asyncio.Event(), asyncio.Event(), CallLines.run

    async def held(lines, call, *places, **where):
        if call.__name__ == "_submit":
            is_waiting.set()
            await go_on.wait()
        return await run(lines, call, *places, **where)

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(traces, "_TRACER", provider.get_tracer("test"))
    monkeypatch.setattr(CallLines, "run", held)
    await rig.new_gateway()
    headers = {"traceparent": f"00-{1:032x}-{2:016x}-01"}
    answering = rig.start(rig.answered("/v1/chat/completions", CHAT, "Hi", headers=headers))
    await soon(is_waiting.wait())
    await rig.ask("GET", "/health")
    turn = time.time_ns()
    go_on.set()
    _, request = await soon(answering)
    [span] = [span for span in exporter.get_finished_spans() if span.name.startswith("submit ")]
    assert (span.context.trace_id, span.parent.span_id) == (1, 2)
    assert f"-{span.context.span_id:016x}-" in request.trace["traceparent"]
    assert span.start_time < turn
