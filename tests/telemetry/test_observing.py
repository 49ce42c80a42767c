"""What an operator sees of a real worker: its log, its metrics and where its traces go."""

import asyncio
import json
import signal

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from harness.models import DISTILGPT2
from harness.processes import run_to_end, worker
from harness.waiting import soon, until
from worker import Client

HI = [{"role": "user", "content": "Hi"}]
LOREM = {"backend": "lorem", "backend_option": ["delay=0"]}


async def trace_one_reply(redis, path, *, status=200, **options):
    """The routes that a collector was asked for, the spans that it got, and the worker's log."""
    routes, spans = [], []

    async def collect(request):
        routes.append(request.path)
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response(status=status)

    app = web.Application()
    app.router.add_post("/{route:.*}", collect)
    async with TestServer(app) as collector, Client(redis.url) as client:
        options |= {"coordinator": redis.url, "otlp_endpoint": collector.make_url(path), **LOREM}
        async with worker(**options) as process:
            await soon((await client.submit(HI, model="lorem")).result())
            process.signal(signal.SIGTERM)
            assert await process.wait() == 0
            return set(routes), spans, process.log


@pytest.mark.parametrize("path", ["/otlp/v1", "/otlp/v1/traces/"])
async def test_a_collectors_url_may_end_in_any_part_of_its_route(redis, path):
    routes, _, _ = await trace_one_reply(redis, path)
    assert routes == {"/otlp/v1/traces"}


async def test_a_reply_is_one_trace_even_if_its_caller_has_none(redis):
    _, spans, _ = await trace_one_reply(redis, "/")
    assert (len(spans), len({span.trace_id for span in spans})) == (3, 1)


async def test_a_collectors_address_without_a_scheme_is_refused():
    outcome = await run_to_end("run", coordinator="ws://", otlp_endpoint="localhost:4318", **LOREM)
    assert (outcome.returncode, "trace collector" in outcome.stderr) == (2, True)


async def test_what_a_library_logs_is_json_too(redis):
    _, _, log = await trace_one_reply(redis, "/", status=400, log_format="json")
    lines = [json.loads(line) for line in log.splitlines()]
    assert any(line["level"] == "error" and "opentelemetry" in line["message"] for line in lines)


async def test_a_malformed_probe_is_not_quoted_in_the_log(redis):
    async with worker(coordinator=redis.url, **LOREM) as process:
        url = URL(process.url)
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(b"GET /metrics HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer s3cret\x01\r\n\r\n")
        assert b" 400 " in await soon(reader.read())
        writer.close()
        assert "s3cret" not in process.log
        assert "Traceback" not in process.log


async def test_the_engines_cache_shows_in_the_metrics(redis):
    engine = {"model": DISTILGPT2, "device": "cpu", "threads": 1, "kv_memory": "64MB"}
    async with worker(coordinator=redis.url, **engine) as process, Client(redis.url) as client:

        async def read(name):
            families = text_string_to_metric_families((await process.get("/metrics"))[1])
            return next(s.value for f in families for s in f.samples if s.name == f"chat_worker_{name}")

        async def is_free():
            return await read("kv_cache_used_ratio") == 0

        options = {"model": DISTILGPT2, "ignore_eos": True}
        prompt = " one" * 40
        await soon((await client.submit(prompt, max_new_tokens=1, **options)).result())
        second = await client.submit(prompt, max_new_tokens=900, **options)
        await soon(anext(aiter(second)))
        assert await read("kv_cache_used_ratio") > 0
        await client.cancel(second.id)
        await until(is_free)
        assert await read("prefix_cache_query_tokens_total") == 80
        assert await read("prefix_cache_hit_tokens_total") == 32
