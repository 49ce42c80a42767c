"""What OpenAI's and TGI's clients see of takeovers, resets, failures and hidden text."""

import asyncio
import json
import re
import secrets
import socket

import huggingface_hub.errors
import openai
import pytest

from harness.gateway import HI, events_of
from harness.waiting import soon, until
from tests.gateway.peers import call, hub_client, openai_client, text_generation, tgi_client
from tests.gateway.rig import CHAT, MODEL
from worker.coordinators.base import Interruption
from worker.errors import BackendError, BackendOverloaded, ContextOverflow, InvalidRequest, StreamBroken
from worker.gateway import metrics
from worker.protocol import (
    Message,
    PromptTokensResponse,
    ReasoningResponse,
    ResetResponse,
    RewrittenPromptResponse,
    ScoredToken,
    TokenResponse,
    ToolCall,
    UncheckedCall,
)

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")

CHATS = "/v1/chat/completions"
WHOLE = {
    CHATS: CHAT | {"logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"prompt": "Once", "logprobs": 1},
    "/": {"inputs": "Once", "parameters": {"details": True, "top_n_tokens": 1}},
}
every_route = pytest.mark.parametrize("route", WHOLE)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


def text_of(events):
    def piece(event):
        if "token" in event:
            return "" if event["token"]["special"] else event["token"]["text"]
        return "".join(
            c.get("text") or c.get("delta", {}).get("content", "") for c in event.get("choices", ())
        )

    return "".join(piece(event) for event in events if event != "[DONE]")


@every_route
async def test_a_takeover_is_invisible(rig, route):
    asking, first = await rig.begin(route, WHOLE[route] | {"stream": True})
    await first.say("One", " two")
    await first.job.release()
    rig.worker.drain()
    second = await rig.claim(await rig.new_worker())
    await second.say(" three\u2028")
    await second.end()

    answer = await asking
    assert text_of(answer.events) == "One two three\u2028"
    assert answer.text.isascii()
    assert (answer.events[-1] == "[DONE]") == (route != "/")


@every_route
async def test_a_reset_after_text_ends_the_stream_with_an_error(rig, route):
    asking, script = await rig.begin(route, WHOLE[route] | {"stream": True})
    await script.say("One")
    await script.send(ResetResponse)
    await script.say("Two")

    *events, last = (await asking).events
    assert text_of(events) == "One"
    assert "reply_diverged" in json.dumps(last)
    assert await soon(script.job.interrupted()) is Interruption.CANCELLED


@every_route
@streamed_or_not
async def test_a_reset_is_invisible_while_nothing_has_been_sent(rig, route, stream):
    asking, script = await rig.begin(route, WHOLE[route] | {"stream": stream})
    await script.say("" if stream else "Wrong")
    await script.send(ResetResponse)
    await script.say("Right")
    await script.end()

    answer = await asking
    assert (answer.status, "Right" in answer.text) == (200, True)
    assert "Wrong" not in answer.text
    assert "error" not in answer.text


@every_route
@streamed_or_not
async def test_a_disconnect_cancels_the_reply(rig, route, stream):
    asking, script = await rig.begin(route, WHOLE[route] | {"stream": stream})
    await script.say("One")
    asking.cancel()
    assert await soon(script.job.interrupted()) is Interruption.CANCELLED


def is_submitting(rig):
    """Whether a paused Redis holds a command as large as the request below."""
    return any(
        int(size) > 100_000 for size in re.findall(r"argv-mem=(\d+)", str(rig.redis.call("CLIENT", "LIST")))
    )


async def test_a_disconnect_cancels_a_job_whose_submit_is_still_on_its_way(rig):
    await rig.answered(CHATS, CHAT)  # Redis now has the scripts, and the gateway its connections.
    await rig.new_gateway(model=MODEL)
    await rig.answered(CHATS, CHAT)
    await rig.until_idle()

    def callers_that_left():
        labels = {"route": CHATS, "method": "POST", "status": "499"}
        return metrics.REGISTRY.get_sample_value("chat_worker_gateway_requests_total", labels) or 0

    before = callers_that_left()
    rig.redis.call("CLIENT", "PAUSE", 60_000, "WRITE")
    try:
        asking = rig.start(rig.ask("POST", CHATS, CHAT | {"metadata": {"noise": secrets.token_hex(150_000)}}))
        await until(lambda: is_submitting(rig))
        asking.cancel()
        await until(lambda: callers_that_left() > before)
    finally:
        rig.redis.call("CLIENT", "UNPAUSE")

    later = await rig.ask("POST", "/v1/replies", CHAT)

    async def only_one_is_open():
        return await rig.open_jobs() == 1

    await until(only_one_is_open)
    assert (await rig.claim()).id == later.json["id"]


async def test_one_failing_copy_fails_the_request_and_cancels_the_others(rig):
    asking, first = await rig.begin(CHATS, CHAT | {"n": 2, "seed": 2**64 - 1})
    second = await rig.claim()
    await second.fail(BackendError("It broke."))

    assert (first.request.parameters.seed, second.request.parameters.seed) == (2**64 - 1, 0)
    assert ((await asking).status, (await asking).headers["X-Should-Retry"]) == (502, "false")
    assert await soon(first.job.interrupted()) is Interruption.CANCELLED


async def test_a_cancel_by_id_ends_the_stream_with_the_text_so_far(rig):
    asking, script = await rig.begin(CHATS, CHAT | {"stream": True})
    await script.say("One")
    await rig.ask("POST", f"/v1/replies/{script.id}/cancel")
    events = (await asking).events
    assert (text_of(events), events[-2]["choices"][0]["finish_reason"]) == ("One", "stop")


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (ContextOverflow("Too long."), "ValidationError"),
        (BackendOverloaded("Busy."), "OverloadedError"),
        (BackendError("It broke."), "GenerationError"),
        (StreamBroken("It broke off."), "IncompleteGenerationError"),
    ],
)
@pytest.mark.parametrize("said", [(), ("One",)], ids=["at once", "after text"])
async def test_each_client_raises_its_own_kind_of_error(rig, error, name, said):
    async def fails(kind, method, *arguments, **options):
        asking = rig.start(call(method, *arguments, **options))
        script = await rig.claim()
        await script.say(*said)
        await script.fail(error)
        with pytest.raises(kind, match=str(error)):
            await asking

    tgi, tgi_error = tgi_client(rig.url, "async"), getattr(text_generation().errors, name)
    await fails(tgi_error, tgi.generate, "Once")
    await fails(tgi_error, tgi.generate_stream, "Once")
    await fails(tgi_error, tgi.chat, HI)
    await fails(tgi_error, tgi.chat, HI, stream=True)
    async with hub_client(rig.url, "async") as hub, openai_client(rig.url, "async") as client:
        await fails(getattr(huggingface_hub.errors, name), hub.text_generation, "Once", stream=True)
        await fails(openai.APIError, client.chat.completions.create, **CHAT, stream=True)


@pytest.mark.parametrize(
    ("said", "message", "param"),
    [
        ("input: too long.", "messages: too long.", "messages"),
        ("grammar: not here.", "response_format: not here.", "response_format"),
        ("Note: too long.", "Note: too long.", None),
    ],
)
async def test_an_error_that_names_its_field_only_in_its_message_still_has_it(rig, said, message, param):
    asking, script = await rig.begin(CHATS, CHAT)
    await script.fail(InvalidRequest(said))
    error = (await asking).json["error"]
    assert (error["message"], error["param"]) == (message, param)


async def test_tool_calls_take_the_shape_that_each_client_reads(rig):
    async def with_two_calls(asking):
        asking = rig.start(asking)
        calls = [ToolCall(id=name, name=name, arguments={"a": 1}) for name in "fg"]
        await (await rig.claim()).end("tool_calls", calls)
        return await asking

    async def gathered(client):
        async with client.chat.completions.stream(model="tgi", messages=HI) as stream:
            return await stream.get_final_completion()

    async with openai_client(rig.url, "async") as client:
        [choice] = (await with_two_calls(gathered(client))).choices
    old = await with_two_calls(call(tgi_client(rig.url, "sync").chat, HI, stream=True))
    later_body = {"model": "tgi", "messages": HI, "stream": True, "tool_prompt": None, "stop": None}
    later = await with_two_calls(rig.ask("POST", CHATS, later_body))

    assert choice.finish_reason == "tool_calls"
    assert [(c.id, c.function.arguments) for c in choice.message.tool_calls] == [(n, '{"a":1}') for n in "fg"]
    assert [chunk.choices[0].delta.tool_calls.id for chunk in old[:2]] == ["f", "g"]
    assert [event["choices"][0]["delta"]["tool_calls"][0]["id"] for event in later.events[:2]] == ["f", "g"]


async def test_a_streamed_completion_is_a_bare_choice_too_for_text_generation(rig):
    answer, _ = await rig.answered("/v1/completions", {"model": "tgi", "prompt": "Once", "stream": True}, "a")
    bare = [(e["index"], e["text"], e["logprobs"], e["finish_reason"]) for e in answer.events]
    assert bare == [(0, "a", None, ""), (0, "", None, "stop")]


@streamed_or_not
async def test_reasoning_goes_out_apart_from_the_answer(rig, stream):
    asking, script = await rig.begin(CHATS, CHAT | {"stream": stream})
    await script.say("", raw_text="Hmm", reasoning=True)
    await script.send(ReasoningResponse, text="Hmm")
    await script.say("Yes")
    await script.end()

    answer = await asking
    parts = (
        [e["choices"][0]["delta"] for e in answer.events[:-1]]
        if stream
        else [answer.json["choices"][0]["message"]]
    )
    assert "".join(part.get("reasoning_content", "") for part in parts) == "Hmm"
    assert "".join(part.get("content", "") for part in parts) == "Yes"


@pytest.mark.parametrize("route", [*WHOLE, "/v1/replies"])
@streamed_or_not
async def test_what_a_hook_withheld_never_goes_out(rig, route, stream):
    secret = {"token_id": 31337, "top_tokens": (ScoredToken(text="SECRET", log_prob=-1.0, token_id=31337),)}
    asking, script = await rig.begin(route, WHOLE.get(route, CHAT) | {"stream": stream})
    rewritten = [Message(role="user", content="SECRET")]
    await script.send(RewrittenPromptResponse, hook="rag", input=rewritten, details={"prompt": "SECRET"})
    await script.say("", raw_text="SECRET", **secret)
    await script.say("", **secret)  # part of a character
    await script.say("[removed] ", raw_text="SECRET", **secret)
    await script.say("", raw_text="SECRET", calls=(UncheckedCall(name="SECRET", arguments="{}"),), **secret)
    await script.say("Bye.", raw_text="</s>", special=True, finish_reason="eos_token")
    await script.end()

    answer = await asking
    if route == "/v1/replies":
        answer = await rig.ask("GET", answer.json["events_url"])
        answer.text += (await rig.ask("GET", f"/v1/replies/{script.id}")).text
    assert "[removed] " in answer.text
    assert "Bye." in answer.text
    assert "SECRET" not in answer.text
    assert ":31337" not in answer.text
    assert ("</s>" in answer.text) == (route == "/")


async def test_the_tokens_of_a_rewritten_prompt_are_refused(rig):
    asking, script = await rig.begin(
        "/generate", {"inputs": "Once", "parameters": {"decoder_input_details": True}}
    )
    await script.send(RewrittenPromptResponse, hook="rag", input="SECRET")
    await script.send(PromptTokensResponse, tokens=(ScoredToken(text="SECRET"),))
    answer = await asking
    assert (answer.status, answer.json["error"].split(":")[0]) == (422, "decoder_input_details")


@streamed_or_not
async def test_released_text_is_not_counted_as_a_token(rig, stream):
    asking, script = await rig.begin("/", WHOLE["/"] | {"stream": stream})
    await script.say("One", log_prob=None)
    await script.say(" ", raw_text=" EN")
    await script.send(TokenResponse, text="EN", generated=False, finish_reason="length")
    await script.end("length")

    answer = await asking
    if stream:
        assert (text_of(answer.events), answer.events[-1]["details"]["generated_tokens"]) == ("One EN", 2)
    else:
        tokens = answer.json[0]["details"]["tokens"]
        assert [(t["text"], t["id"], t["logprob"]) for t in tokens] == [("One", 7, 0.0), (" EN", -1, -0.5)]


async def test_an_event_that_only_counts_tokens_is_not_shown_as_one(rig):
    asking, script = await rig.begin("/", WHOLE["/"] | {"stream": True})
    await script.say("One two")
    await script.send(TokenResponse, text="", generated=False, unseen_tokens=1, finish_reason="eos_token")
    await script.end()

    first, last = (await asking).events
    assert (first["token"]["text"], last["token"]["special"]) == ("One two", True)
    assert last["details"]["generated_tokens"] == 2


async def test_info_has_what_generated_clients_require(rig):
    await rig.new_gateway(max_context=2048)
    info = (await rig.ask("GET", "/info")).json
    numbers = (
        "max_concurrent_requests max_best_of max_batch_total_tokens max_waiting_tokens validation_workers"
    )
    assert all(isinstance(info[name], str) for name in ("model_dtype", "model_device_type", "version"))
    assert all(isinstance(info[name], int) for name in numbers.split())
    assert isinstance(info["waiting_served_ratio"], float)
    limits = (
        info["model_id"],
        info["max_input_length"],
        info["max_total_tokens"],
        info["max_stop_sequences"],
    )
    assert limits == (MODEL, 2047, 2048, 64)


async def stalled_reader(rig):
    """A stream that nobody reads, and its job, which has written far more than sockets hold."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", int(rig.url.rpartition(":")[2])))
    body = json.dumps(CHAT | {"stream": True})
    connection.sendall(f"POST {CHATS} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    script = await rig.claim()
    for _ in range(4000):
        await script.job.send(TokenResponse(request_id=script.id, text="x" * 4000))
    await script.say("LAST")
    return connection, script


async def test_a_slow_reader_leaves_its_reply_in_redis_and_holds_nobody_up(rig):
    def sent_by_redis():
        return rig.redis.info("stats")["total_net_output_bytes"]

    before = sent_by_redis()
    connection, script = await stalled_reader(rig)
    with connection:
        for _ in range(20):
            assert (await rig.answered(CHATS, CHAT, "Quick"))[0].status == 200
        assert sent_by_redis() - before < 8_000_000  # half of the reply

        await script.end()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        received = await soon(asyncio.to_thread(connection.makefile("rb").read))
    assert received.count(b"x" * 4000) == 4000
    assert received.endswith(b"data: [DONE]\n\n")


async def test_a_reader_that_takes_nothing_is_dropped(rig):
    await rig.new_gateway(header_delay=0.01, heartbeat=0.05, reader_timeout=1)
    connection, script = await stalled_reader(rig)
    with connection:
        assert await soon(script.job.interrupted()) is Interruption.CANCELLED


async def test_metrics_count_requests_and_leave_out_a_workers_series(rig):
    async with rig.http.get(
        rig.url + (await rig.ask("POST", "/v1/replies", CHAT)).json["events_url"]
    ) as open:
        await (await rig.claim()).say("One")
        await anext(events_of(open))
        text = (await rig.ask("GET", "/metrics")).text
    assert f'chat_worker_queue_running_jobs{{model="{MODEL}"}} 1.0' in text
    assert 'chat_worker_gateway_requests_total{method="POST",route="/v1/replies",status="201"}' in text
    assert "chat_worker_gateway_open_streams 1.0" in text
    assert "chat_worker_slots" not in text
