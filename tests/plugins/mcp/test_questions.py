"""An MCP server's questions and progress."""

import json
from dataclasses import replace

import pytest
from mcp import types

from harness.fleet import Fleet
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer
from harness.waiting import soon, until
from tests.plugins.helpers import CONTEXT
from tests.plugins.test_mcp import COMMAND
from tests.plugins.test_processes import asking_for, call_then_report, chatml_on
from worker import ToolError
from worker.plugins.mcp.questions import Exchange


def asking(message):
    params = types.ElicitRequestFormParams(message=message, requested_schema={"type": "object"})
    return types.InputRequiredResult(
        input_requests={"a": types.ElicitRequest(params=params)}, request_state="s"
    )


def answered(message, answer):
    exchange = Exchange()
    exchange.take(asking(message))
    return Exchange.resume(replace(CONTEXT, answers=[answer], state=exchange.question().state))


def test_after_a_fresh_start_an_answer_stands_once_and_only_for_the_same_question():
    exchange = answered("Pay 10?", {})
    assert (exchange.question(), exchange.request_state, exchange.responses()["a"].content) == (None, "s", {})
    exchange.start_over()
    assert (exchange.request_state, exchange.responses()) == (None, None)
    asked = []
    for message in ("Pay 12?", "Pay 10?", "Pay 10?"):
        exchange.take(asking(message))
        asked.append(exchange.question() and exchange.question().text)
    assert asked == ["Pay 12?", None, "Pay 10?"]


def test_what_cannot_be_asked_or_sent_fails_the_call():
    with pytest.raises(ToolError, match="roots/list"):
        Exchange().take(types.InputRequiredResult(input_requests={"a": types.ListRootsRequest()}))
    with pytest.raises(ToolError, match="not a flat object"):
        answered("Who?", {"a": {"b": 1}}).responses()


async def test_a_real_server_asks_and_reports_progress_across_the_death_of_its_worker(tmp_path):
    entry = {"command": COMMAND[0], "args": COMMAND[1:]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"airline": entry}}))
    settings = {"tools": str(tmp_path / "mcp.json"), "tool_option": "airline.approval=book"}
    chat = [{"role": "user", "content": asking_for("book", flight="LH1", path=str(tmp_path / "effects"))}]
    with RedisServer() as redis:
        async with (
            TgiServer(generate=call_then_report) as tgi,
            Fleet(redis.url, **settings, **chatml_on(tgi)) as fleet,
        ):
            first = await fleet.start()
            reply = await fleet.submit(chat, plugins=["airline"])

            async def next_request():
                async def is_paused():
                    last = [event.type for event in await reply.snapshot()][-1:]
                    return last == ["paused"] and await reply.pending()

                [request] = await until(is_paused)
                return request

            await fleet.client.approve(reply.id, (await next_request()).call.id)
            seat = await next_request()
            assert (seat.question, seat.schema["required"]) == ("Which row on LH1?", ["row"])
            await fleet.client.answer(reply.id, seat.call_id, {"row": 7})
            assert (await next_request()).question == "Which meal?"

            # The next worker's server has a key of its own, so it refuses the state of the first one's.
            await first.kill()
            await fleet.start()
            assert not (tmp_path / "effects").exists()
            await fleet.client.answer(reply.id, seat.call_id, {"dish": "pasta"})
            assert (await soon(reply.result())).text == "Result: LH1, row 7, pasta"
            events = await reply.snapshot()

    progress = [(it.call_id, it.text, it.fraction) for it in events if it.type == "progress"]
    assert progress == [(seat.call_id, "Holding the seat", 0.25)]
    assert (tmp_path / "effects").read_text() == "effect\n"
    assert not any("Holding the seat" in request.inputs for request in tgi.requests)
