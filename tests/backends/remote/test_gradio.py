"""The Gradio backend against real Gradio 3.25, and against scripts of what Gradio seldom does."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.model_server import document
from harness.openai_server import OpenAiServer
from harness.waiting import soon, until
from tests.backends.helpers import collect, connect, request, text_of, tokens_of
from tests.support import peers
from tests.support.recordings import recording
from worker.backends.base import BackendOptions
from worker.backends.registry import create_backend
from worker.backends.remote.gradio.snapshots import Snapshots
from worker.errors import BackendError, ChatWorkerError, ConfigError, StreamBroken
from worker.testing.backend_contract import BackendContract

CONFIG = {"dependencies": [{"api_name": None}, {"api_name": "textgen"}]}
HANDSHAKE = ({"msg": "send_hash"}, {"msg": "estimation"}, {"msg": "send_data"})


@pytest.fixture(scope="module")
def url():
    with peers.webui(other_handlers=34) as url:
        yield url


@pytest.fixture
async def backend(url):
    async with await create_backend(None, BackendOptions(urls=(url,))) as backend:
        yield backend


def script(*tokens):
    return {"script": [token if isinstance(token, str) else token.decode("latin-1") for token in tokens]}


class TestRealGradio(BackendContract):
    pass


def test_gradio_is_kept_from_calling_out(url):
    assert "api.gradio.app" in peers.webui_state(url)["kept_from"]


async def test_snapshots_become_clean_deltas(backend):
    items = await collect(backend, extra=script("a", b"\xf0", b"\x9f\x99", b"\x82", "!"))
    assert [token.text for token in tokens_of(items)] == ["a", "", "", "🙂", "!"]
    assert (items[-1].details.finish_reason, items[-1].details.generated_tokens) == ("eos_token", 5)


async def test_the_webuis_own_options_pass_through(url, backend):
    own = {
        "encoder_repetition_penalty": 1.1,
        "min_length": 2,
        "no_repeat_ngram_size": 3,
        "num_beams": 2,
        "penalty_alpha": 0.5,
        "length_penalty": 2,
        "early_stopping": True,
        "add_bos_token": False,
        "truncation_length": 99,
        "ban_eos_token": True,
        "skip_special_tokens": False,
    }
    items = await collect(backend, extra=own, stop=["User:"], top_k=7)
    assert len(tokens_of(items)) == 1  # A beam search is shown when it is over.
    assert peers.webui_state(url)["parameters"] == own | {
        "stopping_strings": ["User:"],
        "seed": -1,
        "top_k": 7,
        "max_new_tokens": 1024,
        "do_sample": True,
        "temperature": 1,
        "top_p": 1,
        "typical_p": 1,
        "repetition_penalty": 1,
    }


@pytest.mark.parametrize(
    ("tokens", "text", "reason"),
    [(["Hi", " User", ":", "x"], "Hi User:", "stop_sequence"), (["The", " EU"], "The EU", "eos_token")],
)
async def test_a_stop_that_lost_its_last_token_is_made_whole_for_the_caller(backend, tokens, text, reason):
    items = await collect(backend, extra=script(*tokens), stop=["User:"])
    assert (text_of(items), items[-1].details.finish_reason) == (text, reason)


@pytest.mark.parametrize(("tokens", "words"), [(["a", "<raise>"], "failed"), ([], "no model loaded")])
async def test_a_failure_is_an_error_even_where_it_looks_like_success(backend, tokens, words):
    with pytest.raises(StreamBroken, match=words):
        await collect(backend, extra=script(*tokens))


async def test_closing_frees_the_webuis_only_slot(url, backend):
    async with aclosing(backend.stream(request(extra={"words": 999, "delay": 0.1}))) as stream:
        await soon(anext(stream))
    assert (await soon(collect(backend, max_new_tokens=3)))[-1].is_end
    assert peers.webui_state(url)["steps"] == 2


async def test_a_given_index_is_used_and_a_wrong_one_is_noticed(url):
    async with connect("gradio", url, settings={"fn_index": "35"}) as backend:
        assert text_of(await collect(backend, extra=script("a"))) == "a"
    async with connect("gradio", url, settings={"fn_index": "34"}) as backend:
        with pytest.raises(BackendError, match="fn_index"):
            await collect(backend)
    async with connect("gradio", url, settings={"fn_index": "36"}) as backend:
        with pytest.raises(ConfigError, match="only 36 handlers"):
            await backend.ready()


@asynccontextmanager
async def scripted(*messages, config=CONFIG, handshake=None, **options):
    """A server that sends these messages, and then reads without answering pings until the client leaves."""
    seen = {"frames": [], "closed": False, "config": config, "app_id": 1}

    async def join(request):
        if handshake:
            raise handshake
        socket = web.WebSocketResponse(autoping=False)
        await socket.prepare(request)
        seen["headers"] = request.headers
        try:
            for message in messages:
                await (socket.send_str if isinstance(message, str) else socket.send_json)(message)
            async for frame in socket:
                seen["frames"].append(frame.json())
        finally:
            seen["closed"] = True
        return socket

    app = web.Application()
    app.add_routes([document("/config", lambda: seen["config"]), web.get("/queue/join", join)])
    app.add_routes([document("/app_id", lambda: {"app_id": seen["app_id"]})])
    async with TestServer(app) as server, connect("gradio", str(server.make_url("")), **options) as backend:
        yield backend, seen


def output(text, msg="process_generating"):
    return {"msg": msg, "success": True, "output": {"data": [text]}}


@pytest.mark.parametrize(
    ("messages", "handshake", "code", "words"),
    [
        ([{"msg": "queue_full"}], None, "backend_overloaded", "queue is full"),
        (["<html>"], None, "backend_error", "format"),
        ([{"msg": "process_completed", "success": True, "output": {}}], None, "backend_error", "format"),
        ([" " * (2**24 + 1)], None, "backend_error", "more than"),
        ([], web.HTTPForbidden(), "backend_error", "credentials"),
        ([], web.HTTPFound("/config"), "backend_error", "HTTP 302"),
        ([], web.HTTPBadGateway(), "backend_unavailable", "HTTP 502"),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_bad_answer_gives_a_clear_error(messages, handshake, code, words):
    async with scripted(*messages, handshake=handshake) as (backend, _):
        with pytest.raises(ChatWorkerError, match=words) as caught:
            await soon(collect(backend))
    assert caught.value.code == code


async def test_endless_snapshots_end_at_the_budget():
    async with scripted(*(output("P" + "a" * n) for n in range(50))) as (backend, _):
        items = await soon(collect(backend, "P", max_new_tokens=4))
    assert (text_of(items), items[-1].details.finish_reason) == ("aaaa", "length")


async def test_an_open_budget_leaves_room_for_the_prompt():
    prompt = "a " * 500
    async with scripted(*HANDSHAKE, output(f"{prompt}b", "process_completed")) as (backend, seen):
        await collect(backend, prompt, max_new_tokens=2**31 - 1)
        await until(lambda: len(seen["frames"]) == 2)
    assert 1024 < json.loads(seen["frames"][1]["data"][0])[1]["max_new_tokens"] <= 2048 - 500


async def test_a_peer_that_answers_no_ping_is_waited_for_until_the_job_is_cancelled(monkeypatch):
    async with scripted(*HANDSHAKE, headers={"Cookie": "access-token=abc"}) as (backend, seen):
        reader = asyncio.create_task(collect(backend))
        await until(lambda: len(seen["frames"]) == 2)
        loop = asyncio.get_running_loop()
        clock = loop.time
        for minutes in range(1, 11):
            monkeypatch.setattr(loop, "time", lambda minutes=minutes: clock() + 60 * minutes)
            await asyncio.sleep(0.001)
        assert not reader.done()
        reader.cancel()
        await until(lambda: seen["closed"])
    assert seen["headers"]["Cookie"] == "access-token=abc"


async def test_the_index_is_looked_up_again_after_a_restart():
    async with scripted(*HANDSHAKE, output("Pa", "process_completed")) as (backend, seen):
        await collect(backend, "P")
        seen.update(app_id=2, config={"dependencies": [{}, *CONFIG["dependencies"]]})
        await backend.ready()
        await collect(backend, "P")
        await until(lambda: len(seen["frames"]) == 4)
    assert [frame["fn_index"] for frame in seen["frames"]] == [1, 1, 2, 2]


async def test_a_restart_with_another_model_changes_the_fingerprint():
    def config(model):
        return CONFIG | {"components": [{"type": "dropdown", "props": {"label": "Model", "value": model}}]}

    async with scripted(config=config("first"), model="given") as (backend, seen):
        first = await backend.ready()
        seen.update(app_id=2, config=config("second"))
        assert (await backend.ready()).fingerprint != first.fingerprint
        seen.update(app_id=3, config=config("first"))
        assert await backend.ready() == first


@pytest.mark.parametrize("config", [CONFIG | {"protocol": "sse_v3"}, {"dependencies": [{"api_name": None}]}])
async def test_a_newer_webui_is_recognized(config):
    async with scripted(config=config) as (backend, _):
        with pytest.raises(ConfigError, match=r"OpenAI API.*--api.*--backend openai"):
            await backend.ready()


async def test_a_newer_webuis_api_port_is_recognized():
    async with OpenAiServer(flavor="webui") as server, connect("gradio", server.url) as backend:
        with pytest.raises(ConfigError, match="use --backend openai"):
            await backend.ready()


async def test_a_recorded_exchange_is_read():
    lines = recording("backends/gradio/gradio-3.25.0-websocket.jsonl").read_bytes().splitlines()
    sent = [
        line["text"] for line in map(json.loads, lines) if (line["scenario"], line["dir"]) == ("ok", "recv")
    ]
    async with scripted(*sent) as (backend, _):
        assert text_of(await collect(backend, "User: hello\nBot:", stop=["User:"])) == " Hi 😀!\nUser:"


@pytest.mark.parametrize(
    ("snapshots", "deltas"),
    [
        (["a", "a\ufffd", "a\ufffd\ufffd", "a🙂"], ["a", "", "", "🙂"]),
        (["a\ufffd", "a\ufffdb"], ["a", "\ufffdb"]),
        (["do n", "don't", "don't go"], ["do n", "'t", " go"]),
        (["a ", "a.", "a. b"], ["a ", ".", " b"]),
    ],
)
def test_text_that_is_decoded_afresh_is_sent_once(snapshots, deltas):
    reader = Snapshots("P")
    assert [reader.feed("P" + snapshot) for snapshot in snapshots] == deltas


def test_text_that_is_taken_back_breaks_the_stream():
    reader = Snapshots("")
    reader.feed("a cat")
    with pytest.raises(StreamBroken):
        reader.feed("a dog")
