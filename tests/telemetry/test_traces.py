"""One trace from the caller to the tool, across a takeover, as a real OTLP exporter sends it."""

import signal

from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from harness.processes import worker
from harness.tgi_server import TgiServer
from harness.tool_scripts import call, pieces
from harness.waiting import soon, until
from worker import Client

CALL = call("calculator", expression="6*7")


def model(inputs, parameters):
    before, _, written = inputs.rpartition("<|assistant|>")
    return pieces(("It is 42." if "<tool_response>\n42" in before else CALL).removeprefix(written))


async def test_every_span_of_a_reply_is_in_its_callers_trace(redis):
    spans = []

    async def collect(request):
        export = ExportTraceServiceRequest.FromString(await request.read())
        spans.extend(
            span
            for resource in export.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        )
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    async with (
        TestServer(app) as collector,
        TgiServer(generate=model, hold_after=2) as tgi,
        Client(redis.url) as client,
    ):
        options = {"coordinator": redis.url, "backend_url": tgi.url, "tokenizer": "none", "served_name": "m"}
        options |= {"tools": "calculator", "otlp_endpoint": collector.make_url("/"), "drain_timeout": 0}
        async with worker(**options) as first:
            with TracerProvider().get_tracer("app").start_as_current_span("ask") as caller:
                reply = await client.submit(
                    [{"role": "user", "content": "private"}], model="m", plugins=["calculator"]
                )
            await soon(anext(aiter(reply)))
            await until(lambda: tgi.held_streams)
            first.signal(signal.SIGTERM)
            assert await first.wait() == 0
        tgi.release()
        async with worker(**options) as second:
            assert (await soon(reply.result())).text == "It is 42."
            second.signal(signal.SIGTERM)
            assert await second.wait() == 0

    trace_id = f"{caller.get_span_context().trace_id:032x}"
    assert {span.trace_id.hex() for span in spans} == {trace_id}
    assert sorted(span.name for span in spans) == [
        *["chat m"] * 2,
        "execute_tool calculator",
        *["generate"] * 3,
        "wait in queue",
    ]
    assert [trace_id in request.headers["traceparent"] for request in tgi.requests] == [True] * 3
    last = {item.key: item.value for item in [span for span in spans if span.name == "chat m"][-1].attributes}
    assert (last["gen_ai.request.model"].string_value, last["gen_ai.response.id"].string_value) == (
        "m",
        reply.id,
    )
    assert last["gen_ai.usage.output_tokens"].int_value > last["chat_worker.inherited_tokens"].int_value > 0
    assert "private" not in str(spans)
