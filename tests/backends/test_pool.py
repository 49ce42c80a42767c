import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest

from harness.model_server import ErrorEvent, HttpError, Raw, Stall, sse
from harness.openai_server import OpenAiServer
from harness.tgi_server import TgiServer
from harness.waiting import soon, until
from tests.backends.helpers import chat, collect, request, text_of
from worker.backends import pool as pool_module
from worker.backends.base import BackendOptions
from worker.backends.lorem import LoremBackend
from worker.backends.registry import create_backend
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ConfigError,
    InvalidRequest,
    Refusal,
    StreamBroken,
)
from worker.interface import Capabilities


@pytest.fixture
async def servers():
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(OpenAiServer()) for _ in range(3)]


async def pool_of(servers, kind="openai"):
    return await create_backend(kind, BackendOptions(urls=tuple(server.url for server in servers)))


@pytest.fixture
async def pool(servers):
    async with await pool_of(servers) as pool:
        await pool.ready()
        yield pool


async def served_by(pool, servers, inputs, **fields):
    before = [len(server.requests) for server in servers]
    await collect(pool, inputs, max_new_tokens=2, **fields)
    return next(server for server, count in zip(servers, before, strict=True) if len(server.requests) > count)


async def loads_with(pool, servers, chats):
    for server in servers:
        server.hold_after = 0
    readers = [asyncio.create_task(collect(pool, inputs)) for inputs in chats]
    await until(lambda: sum(server.held_streams for server in servers) == len(chats))
    loads = sorted(server.held_streams for server in servers)
    for server in servers:
        server.release()
    await asyncio.gather(*readers)
    return loads


async def test_new_conversations_go_to_the_least_busy_server(pool, servers):
    assert await loads_with(pool, servers, [chat(f"Hi {n}") for n in range(9)]) == [3, 3, 3]


async def test_a_conversation_stays_on_its_server_until_that_is_far_busier(pool, servers):
    assert await loads_with(pool, servers, [chat("Hi")] * 5) == [0, 0, 5]
    assert (await loads_with(pool, servers, [chat("Hi")] * 30))[-1] <= 15


async def test_every_worker_sends_a_later_turn_to_the_same_server(pool, servers):
    homes = [await served_by(pool, servers, chat(f"Hi {n}")) for n in range(24)]
    assert len({server.port for server in homes}) > 1
    async with await pool_of(reversed(servers)) as other:
        await other.ready()
        for n, home in enumerate(homes):
            assert await served_by(other, servers, chat(f"Hi {n}", "Hello", "And now?")) is home


async def test_a_reply_goes_on_elsewhere_when_its_server_dies(pool, servers):
    whole = text_of(await collect(pool, chat("Hi")))
    home = await served_by(pool, servers, chat("Hi"))
    home.hold_after = 2
    async with aclosing(pool.stream(request(chat("Hi")))) as stream:
        first = [await anext(stream), await anext(stream)]
        await home.stop()
        with pytest.raises(StreamBroken):
            await anext(stream)
    rest = await collect(pool, chat("Hi"), [item.token for item in first])
    assert text_of(first + rest) == whole


async def test_a_failing_server_is_rested_and_comes_back_after_a_probe(pool, servers, monkeypatch):
    monkeypatch.setattr(pool_module, "FIRST_COOLDOWN_SECONDS", 0.01)
    home = await served_by(pool, servers, chat("Hi"))
    home.faults.append(ErrorEvent())
    with pytest.raises(StreamBroken):
        await collect(pool, chat("Hi"))
    assert await loads_with(pool, servers, [chat(f"A {n}") for n in range(6)]) == [0, 3, 3]

    async def all_are_used():
        await pool.ready()
        return await loads_with(pool, servers, [chat(f"{len(home.paths)} {n}") for n in range(3)]) == [
            1,
            1,
            1,
        ]

    await until(all_are_used)


async def test_a_retry_after_a_stall_goes_to_another_server(pool, servers, monkeypatch):
    monkeypatch.setattr(pool_module, "STALL_SECONDS", 0)
    home = await served_by(pool, servers, chat("Hi"))
    home.faults.append(Stall())
    reader = asyncio.create_task(collect(pool, chat("Hi")))
    await until(lambda: home.open_streams)
    reader.cancel()
    await asyncio.wait([reader])
    assert await served_by(pool, servers, chat("Hi")) is not home


async def test_retry_after_holds_for_its_server_alone(pool, servers):
    for server, seconds in zip(servers, (300, 100, 200), strict=True):
        server.faults.append(HttpError(429, headers={"Retry-After": str(seconds)}))
    waits = []
    for _ in range(4):
        with pytest.raises(BackendOverloaded) as caught:
            await collect(pool, chat("Hi"))
        waits.append(caught.value.retry_after)
    assert waits == [0, 0, pytest.approx(90, abs=10), pytest.approx(90, abs=10)]
    assert [len(server.requests) for server in servers] == [1, 1, 1]


async def test_a_job_that_fails_everywhere_gets_its_error_and_stops_no_other(pool, servers):
    for server in servers:
        server.faults.append(HttpError(200, "<html>", "text/html"))
    flags = []
    for _ in servers:
        with pytest.raises(BackendError, match="unexpected") as caught:
            await collect(pool, chat("Hi"))
        flags.append(caught.value.retryable)
    assert flags == [True, True, False]
    assert (await collect(pool, chat("Another")))[-1].is_end


async def test_a_bad_request_rests_no_server(pool, servers):
    with pytest.raises(InvalidRequest):
        await collect(pool, chat("a " * 9000))
    assert await loads_with(pool, servers, [chat(f"Hi {n}") for n in range(3)]) == [1, 1, 1]


async def test_a_filtered_reply_rests_no_server_and_goes_on_at_none(pool, servers):
    home = await served_by(pool, servers, chat("Hi"))
    home.faults.append(Raw(sse({"choices": [{"delta": {}, "finish_reason": "content_filter"}]})))
    with pytest.raises(Refusal, match="content filter"):
        await collect(pool, chat("Hi"))
    assert await served_by(pool, servers, chat("Hi")) is home


async def test_it_declares_what_all_can_do_and_is_ready_while_one_is(logs):
    async with (
        TgiServer(version=(1, 1), model_id="other") as old,
        TgiServer(max_total_tokens=5000) as new,
        await pool_of([old, new], "tgi") as pool,
    ):
        found = await pool.ready()
        assert ("grammar" in found.options, found.max_total_tokens) == (False, 5000)
        await old.stop()

        async def noticed():
            assert await pool.ready() == found
            return f"Leaving out {old.url}" in "".join(logs)

        await until(noticed)
        await new.stop()
        with pytest.raises(BackendUnavailable):
            await _until_it_fails(pool)
    assert "unlike the servers before it" in "".join(logs)


async def test_it_continues_thoughts_and_takes_media_only_if_all_do():
    class Declaring(LoremBackend):
        async def ready(self):
            return Capabilities(input="messages", **self.declared)

    async def common(*declared):
        backends = {str(n): Declaring(BackendOptions()) for n in range(len(declared))}
        for backend, fields in zip(backends.values(), declared, strict=True):
            backend.declared = fields
        async with pool_module.Pool(backends) as pool:
            found = await pool.ready()
        return found.continues_reasoning, found.media

    able = {"continues_reasoning": True, "media": frozenset({"image"})}
    assert await common(able, able) == (True, {"image"})
    assert await common(able, {}) == (False, set())


async def test_a_server_whose_model_changed_is_left_out_until_the_first_is_back(pool, servers, logs):
    first = await pool.ready()

    async def logged(words):
        assert await pool.ready() == first
        return words in "".join(logs)

    servers[0].weights = "another/model"
    await until(lambda: logged("another model"))
    assert await loads_with(pool, servers, [chat(f"A {n}") for n in range(4)]) == [0, 2, 2]
    assert servers[0].requests == []
    servers[0].weights = None
    await until(lambda: logged("is back"))
    assert await loads_with(pool, servers, [chat(f"B {n}") for n in range(3)]) == [1, 1, 1]


async def test_servers_that_failed_are_not_ready_before_they_show_their_model(pool, servers):
    for server in servers:
        server.faults.append(ErrorEvent())
    for _ in servers:
        with pytest.raises(StreamBroken):
            await collect(pool, chat("Hi"))
    for server in servers:
        server.weights = "another/model"
    with pytest.raises(BackendUnavailable, match="another model"):
        await pool.ready()


async def _until_it_fails(pool):
    async def never():
        await pool.ready()

    await until(never)


async def test_a_silent_server_does_not_hold_up_the_others(servers, monkeypatch):
    monkeypatch.setattr(pool_module, "FIRST_PROBE_TIMEOUT", 0)
    monkeypatch.setattr("worker.backends.remote.probes.PROBE_TIMEOUT", 3600)
    silent = await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1", 0)
    urls = (f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}", servers[0].url)
    async with await soon(create_backend(None, BackendOptions(urls=urls))) as pool:
        await soon(pool.ready())
        assert (await soon(collect(pool, chat("Hi"))))[-1].is_end
    silent.close()


async def test_a_wrong_key_for_all_is_a_configuration_error(servers):
    for server in servers:
        server.key = "right"
    async with await pool_of(servers) as pool:
        with pytest.raises(ConfigError, match="needs credentials"):
            await pool.ready()


async def test_probes_do_not_cut_a_rest_short(pool, servers, monkeypatch):
    monkeypatch.setattr(pool_module, "jittered_delays", lambda *bounds: iter([3600]))
    home = await served_by(pool, servers, chat("Hi"))
    home.faults.append(ErrorEvent())
    with pytest.raises(StreamBroken):
        await collect(pool, chat("Hi"))
    home.paths.clear()

    async def probed_twice():
        await pool.ready()
        return home.paths.count("/health") >= 2

    await until(probed_twice)
    assert await loads_with(pool, servers, [chat(f"A {n}") for n in range(4)]) == [0, 2, 2]


async def test_rendered_turns_are_kept_together_by_their_conversation(pool, servers):
    homes = {(await served_by(pool, servers, f"Turn {n}", conversation="Hi")).port for n in range(12)}
    assert len(homes) == 1
