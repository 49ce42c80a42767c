import asyncio
import json

import jsonschema
import pytest

from harness.waiting import SECOND, soon, until
from tests.support.recordings import recording
from worker.coordinators.base import Interruption
from worker.coordinators.oasst import MODEL_CONFIGS, OasstCoordinator, connection
from worker.errors import ConfigError, FatalError, JobLost
from worker.protocol import ErrorResponse, GeneratedTextResponse, RewrittenPromptResponse, TokenResponse


def token(job, text="Hi"):
    return TokenResponse(request_id=job.request.id, text=text)


def final(job, text="Hi"):
    return GeneratedTextResponse(request_id=job.request.id, text=text, finish_reason="eos_token")


async def answer(job):
    await job.send(token(job))
    await job.send(final(job))


async def answer_all(coordinator):
    count = 0
    while (job := await coordinator.claim()) is not None:
        await answer(job)
        count += 1
    return count


async def pings(peer, count):
    goal = peer.pings + count
    await until(lambda: peer.pings >= goal)


@pytest.mark.parametrize("suffix", ["", "/", "/workers/work", "/workers/work/"])
async def test_a_job_is_streamed_and_stored(server, join, suffix):
    reply = server.ask("Hello", compat_hash="distilgpt2-1024-512-f")
    coordinator = await join(server.url + suffix, stop=["END"])
    assert not coordinator.connected
    job = await soon(coordinator.claim())
    assert coordinator.connected
    assert (job.request.parameters.stop, job.history, job.can_reset) == (["END"], (), False)
    assert await job.release() is False
    await job.send(token(job))
    await job.commit(final(job))
    await reply.ended()
    assert (reply.state, reply.tokens, reply.text) == ("complete", ["Hi"], "Hi")
    assert server.peers[0].slots == 4


async def test_frames_that_are_ready_together_take_one_write(server, join, monkeypatch):
    reply = server.ask("Hello")
    job = await soon((await join()).claim())
    transport, writes = asyncio.selector_events._SelectorSocketTransport, []
    write = transport.write
    monkeypatch.setattr(transport, "write", lambda self, data: (writes.append(data), write(self, data)))
    texts = [str(number) for number in range(100)]
    for text in texts:
        await job.send(token(job, text))
    await job.commit(final(job))
    await reply.ended()
    assert reply.tokens == texts
    assert 1 <= len(writes) < 10  # The server's pings are counted too.


async def test_nothing_follows_a_final(server, join):
    first, second = server.ask("1"), server.ask("2")
    coordinator = await join()
    job = await soon(coordinator.claim())
    await answer(job)
    await answer(job)
    with pytest.raises(JobLost):
        await job.commit(token(job))
    await answer(await soon(coordinator.claim()))
    assert [(await reply.ended()).tokens for reply in (first, second)] == [["Hi"], ["Hi"]]


async def test_the_largest_reply_does_not_drop_the_socket(server, join):
    reply = server.ask("Hello")
    job = await soon((await join()).claim())
    await job.send(final(job, "🙂" * 2**21))
    assert (await reply.ended()).finish_reason == "length"


async def test_a_bad_job_fails_alone_and_junk_is_ignored(server, join, logs):
    coordinator = await join()
    claim = asyncio.create_task(coordinator.claim())
    (peer,) = await until(lambda: server.connected)
    for junk in ("{", "[]", b"\xff", '{"request_type": "work", "id": null}', '{"request_type": "new"}'):
        await peer.socket.send(junk)
    bad, good = server.ask("Hello", sampling={"top_p": 7}), server.ask("Hello")
    job = await soon(claim)
    await peer.socket.send(json.dumps(good.work | {"id": job.request.id}))
    await pings(peer, 2)
    await answer(job)
    assert "parameters.sampling_parameters.top_p" in (await bad.ended()).error
    assert [list(line.record["extra"]) for line in logs if "Refused" in line] == [["reply_id"]]
    assert (await good.ended()).state == "complete"
    coordinator.drain()
    assert await soon(coordinator.claim()) is None
    assert server.peers == [peer]


async def test_excess_work_waits_in_order_up_to_a_bound(server, join, monkeypatch):
    monkeypatch.setattr(connection, "MAX_EXCESS_WORK", 2)
    server.over_dispatch = 9
    coordinator = await join(concurrency=1)
    server.ask("first")
    job = await soon(coordinator.claim())
    replies = [server.ask(text) for text in "abcd"]
    assert "overloaded" in (await replies[3].ended()).error
    for text in "abc":
        await answer(job)
        job = await soon(coordinator.claim())
        assert job.request.input[0].content == text


async def test_a_cancelled_claim_loses_nothing_and_pings_are_answered_meanwhile(server, join):
    coordinator = await join()
    claim = asyncio.create_task(coordinator.claim())
    (peer,) = await until(lambda: server.connected)
    claim.cancel()
    server.ask("Hello")
    await until(lambda: peer.open)
    peer.frames.clear()
    await until(lambda: peer.frames)
    assert peer.frames[0]["metrics"]["mem_usage"] > 0
    assert (await soon(coordinator.claim())).request.id in peer.open


async def test_a_lost_socket_loses_its_jobs_and_the_next_hears_nothing_of_them(server, join):
    coordinator = await join(concurrency=2)
    reply, _ = server.ask("claimed"), server.ask("held")
    old = await soon(coordinator.claim())
    await until(lambda: len(server.peers[0].open) == 2)
    server.peers[0].drop()
    assert await soon(old.interrupted()) is Interruption.LOST
    new = await soon(coordinator.claim())
    assert new.request.id in server.peers[1].open
    await answer(old)
    with pytest.raises(JobLost):
        await old.commit(final(old))
    await answer(new)
    assert (await reply.ended()).tokens == ["Hi"]


async def test_send_waits_while_the_server_does_not_read_and_returns_when_the_job_is_lost(server, join):
    server.ask("Hello")
    job = await soon((await join()).claim())
    peer = server.peers[0]
    peer.socket.transport.pause_reading()
    with pytest.raises(TimeoutError):  # noqa: PT012
        for _ in range(200):
            await asyncio.wait_for(job.send(token(job, "x" * 2**19)), 0.2 * SECOND)
    waiting = asyncio.create_task(job.send(token(job)))
    peer.drop()
    await soon(waiting)


async def test_a_job_survives_a_server_that_is_slow_to_answer_keep_alives(server, join):
    # The library's default gives up after one interval. Ours is scaled down with it.
    scale = 0.005 * SECOND
    usual = connection.Timing()
    timing = {name: getattr(usual, name) * scale for name in ("keepalive_interval", "keepalive_timeout")}
    reply = server.ask("Hello")
    job = await soon((await join(timing=timing)).claim())
    transport = server.peers[0].socket.transport
    transport.pause_reading()
    await asyncio.sleep(45 * scale)
    transport.resume_reading()
    await answer(job)
    assert (await reply.ended()).state == "complete"
    assert len(server.peers) == 1


async def test_a_server_that_never_answers_keep_alives_is_given_up(server, join):
    server.ask("Hello")
    timing = {"keepalive_interval": 0.05, "keepalive_timeout": 0.2 * SECOND, "close_timeout": 0.01}
    job = await soon((await join(timing=timing)).claim())
    server.peers[0].socket.transport.pause_reading()
    assert await soon(job.interrupted()) is Interruption.LOST


async def test_a_wrong_key_or_version_ends_the_worker(server, join, logs):
    with pytest.raises(ConfigError, match="API_KEY") as caught:
        await soon((await join(server.url.replace("//", "//me:s3cret@"), key="s3cret")).claim())
    assert "s3cret" not in str(caught.value) + "".join(logs)
    server.protocol_version = "2"
    with pytest.raises(ConfigError, match="upgrade"):
        await soon((await join()).claim())


@pytest.mark.parametrize(("setting", "value"), [("key", "rotated"), ("http_status", 404)])
async def test_a_refusal_after_a_working_connection_is_retried(server, join, setting, value):
    coordinator = await join()
    server.ask("Hello")
    await answer(await soon(coordinator.claim()))
    before = getattr(server, setting)
    setattr(server, setting, value)
    server.peers[0].drop()
    await until(lambda: server.attempts > 3)
    setattr(server, setting, before)
    server.ask("Again")
    assert await soon(coordinator.claim()) is not None


async def test_a_lost_connection_is_fatal_when_reconnecting_is_off(server, join):
    coordinator = await join(reconnect=False)
    claim = asyncio.create_task(coordinator.claim())
    (await until(lambda: server.connected))[0].drop()
    with pytest.raises(FatalError, match="closed the connection"):
        await soon(claim)


@pytest.mark.parametrize("status", [200, 301, 403, 404])
async def test_a_url_that_is_no_websocket_ends_the_worker(server, join, status):
    server.http_status = status
    with pytest.raises(ConfigError, match=f"HTTP {status}"):
        await soon((await join()).claim())


@pytest.mark.parametrize(
    ("url", "key"), [("http://127.0.0.1:1", "k"), ("ws://", "k"), ("ws://[::1]", "a\nb")]
)
def test_a_malformed_url_or_key_is_refused_at_once(url, key):
    with pytest.raises(ConfigError):
        OasstCoordinator(url, key=key, model_config=MODEL_CONFIGS["_lorem"], concurrency=1)


async def test_a_server_that_starts_late_is_awaited_and_the_startup_timeout_then_lapses(server, join):
    server.http_status = 503
    claim = asyncio.create_task((await join(startup_timeout=0.7 * SECOND, reconnect=False)).claim())
    await until(lambda: server.attempts > 2)
    server.http_status = None
    await asyncio.sleep(0.8 * SECOND)
    server.ask("Hello")
    assert await soon(claim) is not None


async def test_a_server_that_never_starts_ends_the_worker(server, join):
    await server.stop()
    with pytest.raises(ConfigError, match="cannot be reached"):
        await soon((await join(startup_timeout=0.2 * SECOND)).claim())


async def test_a_drain_under_backlog_finishes_what_began_and_hands_back_the_rest(server, join):
    server.lag = 0.01
    replies = [server.ask(str(number)) for number in range(12)]
    coordinator = await join()
    started = [await soon(coordinator.claim()) for _ in range(3)]
    await started[0].send(token(started[0]))
    coordinator.drain()
    rest = asyncio.create_task(answer_all(coordinator))
    await pings(server.peers[0], 3)
    for job in started:
        await answer(job)
    assert await soon(rest) == 0
    await until(lambda: not server.connected)
    assert [reply.state for reply in replies] == ["complete"] * 3 + ["pending"] * 9


@pytest.mark.parametrize(("held", "served"), [(0, 0), (1, 1), (3, 3), (4, 0), (5, 0)])
async def test_a_drain_serves_held_work_only_if_closing_would_lose_some(server, join, held, served):
    server.over_dispatch = 1
    coordinator = await join()
    server.ask("first")
    job = await soon(coordinator.claim())
    coordinator.drain()
    replies = [server.ask("held") for _ in range(held)]
    await answer(job)
    assert await soon(answer_all(coordinator)) == served
    await until(lambda: not server.connected)
    assert [reply.state for reply in replies] == ["complete" if served else "pending"] * held


async def test_a_ping_that_crossed_our_last_frame_does_not_end_a_drain(server, join):
    server.lag = 0.1 * SECOND
    reply = server.ask("Hello")
    coordinator = await join(timing={"ping_crossing": 0.5 * SECOND})
    job = await soon(coordinator.claim())
    coordinator.drain()
    await job.commit(final(job))
    await server.peers[0].send("ping")
    assert await soon(coordinator.claim()) is None
    assert (await reply.ended()).state == "complete"


async def test_a_drain_ends_even_if_the_server_never_pings_or_is_away(server, join):
    server.ping_interval = float("inf")
    coordinator = await join(timing={"ping_timeout": 0.1})
    claim = asyncio.create_task(coordinator.claim())
    await until(lambda: server.connected)
    coordinator.drain()
    assert await soon(claim) is None

    server.http_status = 503
    coordinator = await join(timing={"first_retry": 600})
    claim = asyncio.create_task(coordinator.claim())
    await until(lambda: server.attempts == 2)
    coordinator.drain()
    assert await soon(claim) is None


@pytest.mark.parametrize("order", ["terminate", "error"])
async def test_an_order_to_stop_or_reconnect_lets_replies_finish(server, join, order):
    reply = server.ask("Hello")
    coordinator = await join()
    job = await soon(coordinator.claim())
    await server.peers[0].send(order, error="trouble")
    await pings(server.peers[0], 3)
    await answer(job)
    await until(lambda: not server.peers[0].connected)
    assert reply.state == "complete"
    server.ask("Again")
    assert (await soon(coordinator.claim()) is None) == (order == "terminate")


async def test_a_pause_settles_work_in_hand_and_stays_away_until_resumed(server, join):
    coordinator = await join()
    server.ask("first")
    job = await soon(coordinator.claim())
    coordinator.pause()
    held = server.ask("held")
    await answer(job)
    job = await soon(coordinator.claim())
    await job.send(ErrorResponse(request_id=job.request.id, error="down", code="backend_unavailable"))
    await until(lambda: not coordinator.connected and not server.connected)
    assert held.error == "down"

    server.ask("later")
    claim = asyncio.create_task(coordinator.claim())
    await asyncio.sleep(0.2 * SECOND)
    assert (server.attempts, claim.done()) == (1, False)
    coordinator.resume()
    assert (await soon(claim)).request.input[0].content == "later"


async def test_a_short_pause_keeps_the_connection(server, join):
    coordinator = await join()
    server.ask("first")
    await soon(coordinator.claim())
    coordinator.pause()
    server.ask("held")
    claim = asyncio.create_task(coordinator.claim())
    await pings(server.peers[0], 3)
    assert not claim.done()
    coordinator.resume()
    assert (await soon(claim)).request.id in server.peers[0].open


@pytest.mark.parametrize(("queued", "fate"), [(2, "aborted_by_worker"), (8, "pending")])
@pytest.mark.parametrize("server_pings", [True, False])
async def test_leaving_early_answers_what_cannot_be_handed_back(server, join, queued, fate, server_pings):
    if not server_pings:
        server.ping_interval = float("inf")
    first, *others = [server.ask("Hello") for _ in range(queued)]
    async with await join(timing={} if server_pings else {"exit_timeout": 0.3 * SECOND}) as coordinator:
        job = await soon(coordinator.claim())
    assert await soon(job.interrupted()) is Interruption.LOST
    assert await soon(coordinator.claim()) is None
    await until(lambda: not server.connected)
    assert "stopped before it finished" in first.error
    assert {reply.state for reply in others} == {fate}


def recorded_event(frame, request_id):
    match frame["response_type"]:
        case "token":
            fields = {name: frame[name] for name in ("text", "log_prob", "token_id")}
            return TokenResponse(request_id=request_id, **fields)
        case "generated_text":
            fields = {name: frame[name] for name in ("text", "finish_reason")}
            return GeneratedTextResponse(request_id=request_id, **fields)
        case "error":
            return ErrorResponse(request_id=request_id, error=frame["error"], code="backend_error")
    details = {"prompt": frame["safe_prompt"], "label": frame["safety_label"], "rots": frame["safety_rots"]}
    return RewrittenPromptResponse(
        request_id=request_id, hook="safety", input="", details=details | frame["safety_parameters"]
    )


@pytest.mark.parametrize("name", ["simple_chat", "multi_turn", "backend_error", "safety", "plugin"])
async def test_recorded_chats_give_the_recorded_frames_within_the_schemas(server, join, name):
    def essence(frame):
        return {k: v for k, v in frame.items() if k not in ("request_id", "metrics", "used_plugin")}

    coordinator, expected = await join(), []
    for line in recording(f"oasst/{name}.jsonl").read_text().splitlines():
        frame = json.loads(line)["frame"]
        if frame.get("request_type") == "work":
            reply = server.enqueue(frame)
            job = await soon(coordinator.claim())
            assert job.request.input[-1].content == frame["thread"]["messages"][-1]["content"]
            assert job.request.parameters.seed == frame["parameters"]["seed"]
        elif frame["response_type"] != "plugin_intermediate":
            await job.send(recorded_event(frame, job.request.id))
            expected.append(essence(frame))
    await reply.ended()
    (peer,) = server.peers
    await until(lambda: peer.frames[-1]["response_type"] == "pong")
    assert [essence(frame) for frame in peer.frames if frame["response_type"] != "pong"] == expected

    jsonschema.validate(peer.handshake, json.loads(recording("oasst/worker_info.schema.json").read_text()))
    schema = jsonschema.Draft7Validator(
        json.loads(recording("oasst/worker_response.schema.json").read_text())
    )
    for frame in peer.frames:
        schema.validate(frame)
