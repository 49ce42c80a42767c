"""Replies that outlive their connection, their gateway and their worker."""

import signal
import tracemalloc

import aiohttp
import pytest

from harness.gateway import HI, events_of, gateway_process
from harness.processes import worker
from harness.redis_servers import RedisServer
from harness.waiting import soon, until
from tests.gateway.rig import CHAT, MODEL, Rig
from worker import Client, Reply
from worker.coordinators.base import Interruption
from worker.errors import BackendError, QueueUnavailable
from worker.protocol import (
    ResetResponse,
    ScoredToken,
    TokenResponse,
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
)

REPLIES = "/v1/replies"


async def created(rig, body=CHAT):
    asking, script = await rig.begin(REPLIES, body)
    return (await asking).json, script


async def test_a_reader_goes_on_at_another_gateway_after_its_last_event(rig):
    reply, script = await created(rig)
    await script.say("One", " two")
    async with rig.http.get(rig.url + reply["events_url"]) as response:
        last_id, first = await soon(anext(events_of(response)))
    await script.say(" three")
    await script.end()

    await rig.new_gateway()
    rest = await rig.ask("GET", reply["events_url"], headers={"Last-Event-ID": last_id})
    assert first == {
        "type": "token",
        "text": "One",
        "token_id": 7,
        "log_prob": -0.5,
        "worker": rig.worker.worker_id,
    }
    assert [event["text"] for event in rest.events] == [" two", " three", "One two three"]
    assert rest.events[-1]["finish_reason"] == "eos_token"

    final_id = (await rig.ask("GET", f"{REPLIES}/{reply['id']}")).json["last_event_id"]
    assert (await rig.ask("GET", reply["events_url"], headers={"Last-Event-ID": final_id})).status == 204
    bad = await rig.ask("GET", reply["events_url"], headers={"Last-Event-ID": "yesterday"})
    assert (bad.status, bad.json["error"]["param"]) == (400, "Last-Event-ID")


async def test_a_fetch_shows_each_stage_of_a_reply(rig):
    async def fetched(*names):
        reply = (await rig.ask("GET", route)).json
        return tuple(reply[name] for name in names)

    route = (await rig.ask("POST", REPLIES, CHAT)).headers["Location"]
    assert await fetched("status", "position", "text") == ("waiting", 0, "")
    script = await rig.claim()
    await script.say("Wrong")
    await script.send(ResetResponse)
    await script.say("One")
    assert await fetched("status", "text") == ("running", "One")
    await script.fail(BackendError("It broke."))
    events = (await rig.ask("GET", f"{route}/events")).events
    assert [event["type"] for event in events] == ["token", "reset", "token", "error"]
    error = {"message": "It broke.", "code": "backend_error", "retryable": False}
    assert await fetched("status", "text", "error") == ("failed", "One", error)


async def test_cancel_keeps_the_text_and_delete_forgets_it(rig):
    reply, script = await created(rig)
    route = f"{REPLIES}/{reply['id']}"
    await script.say("One")
    for _ in range(2):
        answer = (await rig.ask("POST", f"{route}/cancel")).json
        assert (answer["status"], answer["text"], answer["usage"]["completion_tokens"]) == (
            "cancelled",
            "One",
            1,
        )
    assert await soon(script.job.interrupted()) is Interruption.CANCELLED

    assert (await rig.ask("DELETE", route)).json["deleted"] is True
    for gone in (route, f"{route}/events", f"{REPLIES}/nonsense"):
        assert (await rig.ask("GET", gone)).json["error"]["code"] == "reply_not_found"


async def test_an_idempotency_key_gives_one_reply_at_any_gateway(rig):
    def once(trace_id):
        return {"Idempotency-Key": "once", "traceparent": f"00-{trace_id * 32}-{'1' * 16}-01"}

    first = await rig.ask("POST", REPLIES, CHAT, headers=once("a"))
    await rig.new_gateway()
    again = await rig.ask("POST", REPLIES, CHAT, headers=once("b"))
    other = await rig.ask("POST", REPLIES, CHAT | {"seed": 1}, headers=once("c"))
    assert (first.json, await rig.open_jobs()) == (again.json, 1)
    assert (other.status, other.json["error"]["param"]) == (409, "Idempotency-Key")


async def test_tool_steps_are_shown_and_can_be_sent_back_as_history(rig):
    reply, script = await created(rig, CHAT | {"plugins": ["calculator"]})
    call = ToolCall(id="c1", name="calculator", arguments={"expression": "6*7"})
    await script.send(ToolCallResponse, call=call)
    await script.send(ToolResultResponse, call_id="c1", content="42")
    await script.say("It is 42.")
    await script.end()

    asked, result, _, final = (await rig.ask("GET", reply["events_url"])).events
    assert (asked["call"], result["content"]) == (call.model_dump(), "42")
    _, following = await created(rig, CHAT | {"messages": [*HI, *final["messages"], *HI]})
    steps = following.request.input[1:4]
    assert (steps[0].tool_calls, steps[1].content, steps[2].content) == ([call], "42", "It is 42.")


async def test_without_redis_requests_get_503_and_open_streams_wait_for_it():
    with RedisServer(aof=True) as redis:
        async with Rig(redis) as rig:
            await rig.new_gateway(client={"timeout": 0.3})
            asking, script = await rig.begin("/v1/chat/completions", CHAT | {"stream": True})
            await script.say("One")
            redis.kill()
            # Together these take longer than the stream's own call to Redis keeps trying.
            for method, route in [
                ("POST", REPLIES),
                ("GET", "/v1/models"),
                ("GET", "/ready"),
                ("GET", "/info"),
            ] * 2:
                answer = await rig.ask(method, route, CHAT)
                assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
                assert str(redis.port) not in answer.text
            assert [(await rig.ask("GET", route)).status for route in ("/health", "/metrics")] == [200, 200]

            redis.start()
            await rig.client.cancel(script.id)
            events = (await asking).events
            assert (events[0]["choices"][0]["delta"]["content"], events[-1]) == ("One", "[DONE]")


@pytest.mark.parametrize("route", ["/v1/chat/completions", REPLIES])
async def test_a_request_that_got_503_does_not_run_once_redis_goes_on(route):
    with RedisServer() as redis:
        async with Rig(redis) as rig:
            await rig.new_gateway(model=MODEL, client={"timeout": 0.3})
            await rig.answered(route, CHAT)  # The gateway now has a connection, in which a submit can wait.
            await rig.until_idle()
            redis.freeze()
            try:
                refused = await rig.ask("POST", route, CHAT | {"user": "refused"})
            finally:
                redis.thaw()
            assert refused.status == 503

            _, request = await rig.answered(route, CHAT | {"user": "next"})
            assert request.user == "next"
            await rig.until_idle()


async def test_a_reply_whose_creation_fails_after_its_submit_is_cancelled(rig, monkeypatch):
    async def info(reply):
        raise QueueUnavailable

    monkeypatch.setattr(Reply, "info", info)
    assert (await rig.ask("POST", REPLIES, CHAT)).status == 503
    await until(lambda: rig.redis.keys("*:log:*"))
    assert await rig.open_jobs() == 0


async def test_fetching_a_long_reply_holds_one_page_of_it_at_a_time(rig, monkeypatch):
    """The event loop gets a turn with each page, and a reply that has ended is not read at all."""
    monkeypatch.setattr("worker.queue.history.MAX_ENTRIES_PER_READ", 256)
    reply, script = await created(rig)
    top = tuple(ScoredToken(text="other", log_prob=-1.0, token_id=rank) for rank in range(20))
    for _ in range(3000):
        await script.job.send(TokenResponse(request_id=script.id, text="x", top_tokens=top))
    await script.say("!")
    tracemalloc.start()
    try:
        fetched = (await rig.ask("GET", f"{REPLIES}/{reply['id']}")).json
        _, peak = tracemalloc.get_traced_memory()
        events = await rig.client.follow(script.id).snapshot()
        whole, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert fetched["text"] == "x" * 3000 + "!"
    assert len(events) == 3001
    assert peak < whole / 2

    await script.end()
    await until(lambda: rig.client.follow(script.id).final())
    before = rig.redis.info("stats")["total_net_output_bytes"]
    assert (await rig.ask("GET", f"{REPLIES}/{reply['id']}")).json["status"] == "completed"
    assert rig.redis.info("stats")["total_net_output_bytes"] - before < 100_000


async def test_a_reply_survives_the_killing_of_both_its_gateway_and_its_worker(redis):
    redis.call("FLUSHALL")
    lorem = {"coordinator": redis.url, "backend": "lorem", "backend_option": ["delay=0.02", "words=60"]}
    body = {"model": "lorem", "messages": HI, "seed": 1}
    async with (
        worker(**lorem) as doomed_worker,
        gateway_process(redis) as doomed_gateway,
        gateway_process(redis) as second_gateway,
        aiohttp.ClientSession() as http,
        Client(redis.url) as client,
    ):
        undisturbed = await (await client.submit(HI, model="lorem", seed=1)).result()
        async with http.post(doomed_gateway.url + REPLIES, json=body) as response:
            events_url = (await response.json())["events_url"]
        seen = []

        async def read(gateway, headers):
            async with http.get(gateway.url + events_url, headers=headers) as response:
                async for item in events_of(response):
                    seen.append(item)
                    if len(seen) == 5:
                        await doomed_worker.kill()
                        await doomed_gateway.kill()

        with pytest.raises(aiohttp.ClientPayloadError):
            await soon(read(doomed_gateway, {}))
        async with worker(**lorem):
            await soon(read(second_gateway, {"Last-Event-ID": seen[-1][0]}))

    *tokens, final = (event for _, event in seen)
    assert "".join(token["text"] for token in tokens) == final["text"] == undisturbed.text
    assert len({token["worker"] for token in tokens}) == 2


async def test_a_stopping_gateway_finishes_bound_requests_and_sends_other_readers_away(rig):
    trace = {"traceparent": f"00-{'a' * 32}-{'1' * 16}-01"}
    async with gateway_process(rig.redis) as gateway:
        rig.url = gateway.url
        reply, resumable = await created(rig)
        asking, bound = await rig.begin("/v1/chat/completions", CHAT, headers=trace)
        async with rig.http.get(rig.url + reply["events_url"]) as response:
            gateway.signal(signal.SIGTERM)
            with pytest.raises(aiohttp.ClientPayloadError):
                await soon(response.read())
        await bound.say("Finished")
        await bound.end()

        assert (await asking).json["choices"][0]["message"]["content"] == "Finished"
        assert await gateway.wait() == 0
        assert "Traceback" not in gateway.log
    assert (await rig.client.follow(resumable.id).info()).state == "running"
    assert bound.request.trace == trace  # This process has not loaded OpenTelemetry.


async def test_a_gateway_that_cannot_wait_any_longer_cancels_its_bound_replies(rig):
    async with gateway_process(rig.redis, shutdown_timeout=0.1) as gateway:
        rig.url = gateway.url
        asking, script = await rig.begin("/v1/chat/completions", CHAT)
        gateway.signal(signal.SIGTERM)
        assert await gateway.wait() == 0
        with pytest.raises(aiohttp.ClientError):
            await asking
    assert await soon(script.job.interrupted()) is Interruption.CANCELLED
