"""What holds for every server that is reached over HTTP: bad answers, secrets, `extra` and settings."""

import itertools
import json
import traceback
import tracemalloc
from contextlib import AsyncExitStack, aclosing

import pytest

from harness.lightllm_server import LightLlmServer
from harness.model_server import Cut, Endless, HttpError, Raw, sse
from harness.openai_server import FLAVORS, OpenAiServer
from harness.tgi_server import TgiServer
from harness.waiting import soon, until
from tests.backends.helpers import collect, connect
from tests.backends.helpers import request as stream_request
from worker.backends.registry import load_kind
from worker.errors import BackendOverloaded, ChatWorkerError, ConfigError, ContextOverflow, InvalidRequest
from worker.launch.model import backend_options
from worker.net.batching import CAN_BATCH, MIN_BATCHED_STREAMS
from worker.settings import Settings

SERVERS = {"tgi": TgiServer, "lightllm": LightLlmServer, "openai": OpenAiServer}
NOWHERE = "http://127.0.0.1:1"  # Never connected to.


@pytest.fixture(params=SERVERS)
def kind(request):
    return request.param


@pytest.fixture
async def server(kind):
    async with SERVERS[kind]() as server:
        yield server


@pytest.fixture
async def backend(kind, server):
    async with connect(kind, server.url) as backend:
        await backend.ready()
        yield backend


@pytest.mark.parametrize(
    ("fault", "code", "retryable", "words"),
    [
        (Raw(b"data: {\n\n"), "backend_error", False, "format"),
        (Raw(b'data: {"a": 1}\n\n'), "backend_error", False, "format"),
        (Endless(b"x" * 2**16, after=1), "backend_error", False, "an event of more than"),
        (Endless(b"data: " + b"x" * 2**16 + b"\n"), "backend_error", False, "an event of more than"),
        (Raw(b"data: [DONE]\n\n", after=2), "stream_broken", True, "before the reply was finished"),
        (Cut(after=2), "stream_broken", True, "broke"),
        (
            Raw(b'error: {"code":400,"message":"too long"}\n\ndata: [DONE]\n\n'),
            "invalid_request",
            False,
            "too long",
        ),
        (HttpError(200, "<html>Sign in</html>", "text/html"), "backend_error", False, "unexpected"),
        (HttpError(502, "<html>gpu-7</html>", "text/html"), "backend_unavailable", True, r"502\)\.$"),
        (HttpError(401, '{"error":{"message":"Bad key sk-ab**cd"}}'), "backend_error", False, r"401\)\.$"),
        (HttpError(404, '{"detail":"Not Found"}'), "backend_error", False, "no such route"),
        (
            HttpError(400, '[{"error":{"code":400,"message":"no top_k"}}]'),
            "invalid_request",
            False,
            "no top_k",
        ),
        (
            HttpError(429, '{"error":{"code":"insufficient_quota","message":"Pay"}}'),
            *("backend_error", False, "quota"),
        ),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_bad_answer_fails_that_job_clearly_in_bounded_memory(
    server, backend, fault, code, retryable, words
):
    server.faults.append(fault)
    tracemalloc.start()
    try:
        with pytest.raises(ChatWorkerError, match=words) as caught:
            await soon(collect(backend))
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
    assert (caught.value.code, caught.value.retryable, len(server.requests)) == (code, retryable, 1)
    await until(lambda: server.open_streams == 0)
    assert (await collect(backend))[-1].is_end


@pytest.mark.parametrize("status", [429, 503])
async def test_retry_after_is_passed_on(server, backend, status):
    server.faults.append(HttpError(status, headers={"Retry-After": "7"}))
    with pytest.raises(BackendOverloaded) as caught:
        await collect(backend)
    assert caught.value.retry_after == 7


async def test_a_wrong_key_or_route_is_found_at_start(kind, server):
    server.key = "right"
    for url, key, words in (
        (server.url, "wrong", "credentials"),
        (f"{server.url}/x", "right", "does not serve"),
    ):
        async with connect(kind, url, key=key) as backend:
            with pytest.raises(ConfigError, match=words):
                await backend.ready()


async def test_headers_and_cookies_are_sent_and_never_shown(kind, server, logs):
    headers = {"X-Api-Key": "header-s3cret", "Cookie": "theme=dark; session=cookie-s3cret"}
    report = {"error": "saw key-s3cret, header-s3cret and cookie-s3cret"}
    server.faults += [
        Raw(sse(report)),
        HttpError(400, json.dumps(report)),
        HttpError(500, json.dumps(report)),
    ]
    async with connect(kind, server.url, key="key-s3cret", headers=headers) as backend:
        for _ in range(3):
            with pytest.raises(ChatWorkerError, match=r"saw \[hidden\]") as caught:
                await collect(backend)
            logs += traceback.format_exception(caught.value)
    assert server.requests[0].headers.items() >= headers.items()
    assert "s3cret" not in "".join(logs)


@pytest.mark.parametrize("kind", ["tgi", "openai"])
async def test_a_key_that_spells_part_of_an_error_does_not_change_its_meaning(kind, server):
    async with connect(kind, server.url, key="t") as backend:
        with pytest.raises(ContextOverflow):
            await collect(backend, "a " * 9000)


async def test_the_current_span_goes_to_the_server(kind, server, monkeypatch):
    monkeypatch.setattr("worker.net.http.trace_headers", lambda: {"traceparent": "00-a-b-01"})
    async with connect(kind, server.url) as backend:
        await collect(backend)
    assert server.requests[0].headers["traceparent"] == "00-a-b-01"


async def test_a_jobs_extra_goes_over_the_operators(kind, server):
    async with connect(kind, server.url, extra={"a": 1, "b": 1}) as backend:
        await collect(backend, extra={"b": [2]})
    assert server.requests[0].parameters.items() >= {"a": 1, "b": [2]}.items()


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("tgi", "inputs max_new_tokens stream best_of adapter_id details"),
        ("lightllm", "inputs max_new_tokens stream n return_details"),
        ("openai", "model Model meſſages prompt stream max_tokens n_predict n lora_path chat_template"),  # noqa: RUF001
        ("openai", "mode chat_instruct_command ec_transfer_params vllm_xargs session_id routed_dp_rank"),
    ],
)
async def test_a_jobs_extra_cannot_set_the_model_the_prompt_or_the_budget(server, backend, names):
    for name in names.split():
        with pytest.raises(InvalidRequest, match=f"cannot set '{name}'"):
            await collect(backend, extra={name: 1})
    assert server.requests == []


async def test_the_operator_can_list_what_jobs_may_set(kind, server):
    async with connect(kind, server.url, settings={"allowed_extra": "ab, c"}) as backend:
        assert (await collect(backend, extra={"ab": 1, "c": 1}))[-1].is_end
        with pytest.raises(InvalidRequest, match="cannot set 'a'"):
            await collect(backend, extra={"a": 1})


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("tgi", {"settings": {"fn_index": "1"}}, "no option 'fn_index'. It has allowed_extra"),
        ("gradio", {"settings": {"fn_index": "-1"}}, "fn_index: .* greater than or equal to 0"),
        ("openai", {"settings": {"dialect": "x"}}, "dialect: .* 'vllm', 'sglang'"),
        ("lightllm", {"settings": {"grammar": "maybe"}}, "grammar: .* boolean"),
        ("openai", {"settings": {"continues": "no"}}, "It has allowed_extra, batch_interval, api, dialect"),
        ("lorem", {"settings": {"delay": "nan"}}, "delay: "),
        ("lorem", {"settings": {"words": "0"}}, "words: "),
        ("openai", {"extra": {"stream": False}}, "cannot set stream"),
    ],
)
def test_a_bad_setting_is_refused(kind, options, words):
    with pytest.raises(ConfigError, match=words):
        connect(kind, NOWHERE, **options)


@pytest.mark.parametrize("word", ["yes", "YES", "True", "1", "no", "No", "FALSE", "0"])
async def test_a_switch_takes_any_of_its_spellings(word):
    async with (
        LightLlmServer() as server,
        connect("lightllm", server.url, settings={"grammar": word}) as backend,
    ):
        assert ("grammar" in (await backend.ready()).options) == (word.lower() in ("yes", "true", "1"))


@pytest.mark.parametrize("model", [None, "stand-in/model"], ids=["found", "given"])
@pytest.mark.parametrize(
    ("kind", "fields", "changed"),
    [
        ("tgi", {}, "model_id"),
        ("lightllm", {}, "model_id"),
        *(("openai", {"flavor": flavor}, "model_id") for flavor in FLAVORS),
        *(("openai", {"flavor": name}, "weights") for name in ("vllm", "sglang", "llamacpp", "tgi", "webui")),
    ],
    ids=str,
)
async def test_another_model_is_noticed_though_no_check_failed(kind, fields, changed, model, monkeypatch):
    monkeypatch.setattr("worker.backends.remote.openai.backend.HOSTED_CHECK_INTERVAL", 0)
    async with SERVERS[kind](**fields) as server, connect(kind, server.url, model=model) as backend:
        first, before = await backend.ready(), getattr(server, changed)
        setattr(server, changed, "another/model")
        for _ in range(2):
            assert (await backend.ready()).fingerprint != first.fingerprint
        setattr(server, changed, before)
        assert await backend.ready() == first
        assert (await collect(backend))[-1].is_end


@pytest.mark.skipif(not CAN_BATCH, reason="streams are not batched on Windows")
async def test_many_streams_are_read_in_batches_from_their_first_tokens_on(kind, monkeypatch):
    monkeypatch.setattr("worker.net.batching.STOP_AT_LOAD", 2)  # The server runs in this process.
    async with (
        SERVERS[kind](generate=lambda *_: itertools.repeat(" word"), token_delay=0.005) as server,
        connect(kind, server.url, write_interval=0.01) as backend,
        AsyncExitStack() as stack,
    ):
        await backend.ready()
        streams = [
            await stack.enter_async_context(aclosing(backend.stream(stream_request(max_new_tokens=2000))))
            for _ in range(MIN_BATCHED_STREAMS)
        ]
        for stream in streams:
            await soon(anext(stream))
        assert not backend._http._batcher._streams
        while not backend._http._batcher._streams:
            assert (await soon(anext(streams[0]))).token.text == " word"
        assert [(await soon(anext(streams[0]))).token.text for _ in range(20)] == [" word"] * 20


@pytest.mark.parametrize(
    ("coordinator", "option", "interval"),
    [("redis://a", [], 0.02), ("ws://a", [], 0), ("ws://a", ["batch_interval=0.05"], 0.05)],
)
def test_streams_wait_only_as_long_as_their_tokens_would_anyway(coordinator, option, interval):
    settings = Settings(coordinator=coordinator, backend_url=[NOWHERE], backend_option=option)
    assert load_kind("openai")(backend_options(settings))._http._batcher._interval == interval
