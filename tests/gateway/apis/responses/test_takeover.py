"""Real gateways and workers in front of a model server's stand-in, read by OpenAI's SDK."""

import asyncio
import json
from contextlib import AsyncExitStack

from harness.fleet import MODEL, Fleet, on_tgi
from harness.gateway import gateway_process
from harness.model_server import babble
from harness.tgi_server import TgiServer
from harness.tool_scripts import call
from harness.waiting import soon
from tests.gateway.peers import openai_client
from tests.support.responses import check_stream, output_text
from worker.gateway.options import GatewayOptions
from worker.gateway.server import listen

TOKENS_BEFORE_THE_KILL = 6
REQUEST = {"model": MODEL, "input": "Hi", "background": True, "stream": True}


def comparable(events):
    """The events without what tells two responses apart: their ids and their times."""
    text = json.dumps(events).replace(events[0]["response"]["id"].removeprefix("resp_"), "")
    return json.loads(text, object_hook=lambda fields: fields | {"created_at": 0, "completed_at": 0})


async def read(stream):
    return [event.to_dict() async for event in await soon(stream)]


def calculates(inputs, parameters):
    return ["It is 42."] if "42" in inputs else [call("calculator", expression="6*7")]


async def test_a_background_stream_resumes_elsewhere_after_its_gateway_and_worker_are_killed(redis):
    redis.call("FLUSHALL")
    async with (
        TgiServer(generate=babble(16)) as server,
        Fleet(redis.url, **on_tgi(server), tools="calculator") as fleet,
        AsyncExitStack() as stack,
    ):
        worker, gateway = await asyncio.gather(
            fleet.start(), stack.enter_async_context(gateway_process(redis))
        )
        client = await stack.enter_async_context(openai_client(gateway.url, "async"))
        undisturbed = await read(client.responses.create(**REQUEST))

        server.hold_after, events = TOKENS_BEFORE_THE_KILL, []
        async with await client.responses.create(**REQUEST) as stream:
            while sum("delta" in event for event in events) < 3:
                events.append((await soon(anext(stream))).to_dict())
            await gateway.kill()
            await worker.kill()
        server.release()
        await fleet.start()
        elsewhere = await stack.enter_async_context(listen(fleet.client, GatewayOptions(port=0)))
        client = await stack.enter_async_context(openai_client(elsewhere.url, "async"))
        response_id, last = events[0]["response"]["id"], events[-1]["sequence_number"]
        events += await read(client.responses.retrieve(response_id, stream=True, starting_after=last))

        assert comparable(events) == comparable(undisturbed)
        assert len(server.requests) == 3, "the second worker must have continued the reply"
        assert output_text(check_stream(events)) == server.text_for(server.requests[0].inputs)
        assert await read(client.responses.retrieve(response_id, stream=True)) == events
        async with client.responses.stream(response_id=response_id, starting_after=last) as helper:
            assert (await helper.get_final_response()).output_text == output_text(events[-1]["response"])

        # A real worker also says which plugin each of its tools comes from.
        server.generate = calculates
        tool = {"type": "mcp", "server_label": "calculator"}
        response = await client.responses.create(model=MODEL, input="Six sevens?", tools=[tool])
        ran, _ = response.output
        assert (ran.type, ran.server_label, ran.output) == ("mcp_call", "calculator", "42")
        assert response.output_text == "It is 42."
