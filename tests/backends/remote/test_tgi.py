import asyncio
import json
import traceback
from contextlib import aclosing, asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.model_server import sse
from harness.tgi_server import SPLIT_CHARACTER, Cut, ErrorEvent, HttpError, Raw, TgiServer, says
from harness.waiting import soon, until
from tests.backends import helpers
from tests.backends.helpers import collect, request
from tests.support.recordings import recording
from worker.backends.base import BackendOptions
from worker.backends.remote import probes
from worker.backends.remote.tgi import TgiBackend
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ChatWorkerError,
    ConfigError,
    ContextOverflow,
    InvalidRequest,
    StreamBroken,
)
from worker.interface import StreamDetails, Token


@pytest.fixture
async def server():
    async with TgiServer() as server:
        yield server


@pytest.fixture
async def backend(server):
    async with connect(server.url) as backend:
        yield backend


def connect(url, **options):
    return helpers.connect("tgi", url, **options)


def last(token, text="", reason="eos_token"):
    details = {"finish_reason": reason, "generated_tokens": 1}
    return {"token": token, "generated_text": text, "details": details}


@asynccontextmanager
async def other_server(handler, **options):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with TestServer(app) as server, connect(str(server.make_url("")), **options) as backend:
        yield backend


@pytest.mark.parametrize(("version", "prompt_tokens"), [((1, 1), None), ((3, 3), 2)])
async def test_the_last_response_has_the_end_token_and_the_details(server, backend, version, prompt_tokens):
    server.version, server.generate = version, says("x\u2028\u2029\x85y", "!")
    items = await collect(backend, seed=2**64 - 1)
    assert [(item.token.text, item.token.special, item.is_end) for item in items] == [
        ("x\u2028\u2029\x85y", False, False),
        ("!", False, False),
        ("</s>", True, True),
    ]
    assert items[-1].details == StreamDetails(
        generated_tokens=3, seed=2**64 - 1, finish_reason="eos_token", prompt_tokens=prompt_tokens
    )


async def test_a_continuation_gives_the_rest_of_the_same_reply(backend):
    whole = [item.token for item in await collect(backend, max_new_tokens=20)]
    assert [token.text for token in whole[3:6]] == ["", "", SPLIT_CHARACTER]
    for cut in (cut for cut in range(1, 20) if whole[cut - 1].text):
        rest = await collect(backend, generated=whole[:cut], max_new_tokens=20)
        assert [item.token for item in rest] == whole[cut:]
        assert (rest[-1].details.finish_reason, rest[-1].details.prompt_tokens) == ("length", 2)


SAMPLING = {"top_k": 5, "top_p": 0.5, "typical_p": 0.25, "temperature": 2, "seed": 0}
NEWER = {
    "frequency_penalty": -1,
    "top_n_tokens": 5,
    "truncate": 9,
    "grammar": {"type": "regex", "value": "a"},
}


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"top_p": 1, "typical_p": 1, "top_k": 0, "seed": -1}, {}),
        (SAMPLING | {"watermark": True}, SAMPLING | {"watermark": True}),
        (SAMPLING | {"temperature": 0}, {"do_sample": False}),
        ({"do_sample": False, "repetition_penalty": 2}, {"do_sample": False, "repetition_penalty": 2}),
        ({"top_p": 1 - 1e-12, "typical_p": 1e-300}, {"top_p": 0.9999999, "typical_p": 1e-30}),
        ({"stop": list("12345")}, {}),
        (NEWER, NEWER),
        ({"truncate": 9999}, {"truncate": 4095}),
        ({"truncate": 10, "generated": ["a", "b"]}, {"truncate": 12, "max_new_tokens": 1022}),
    ],
)
async def test_parameters_are_sent_as_tgi_accepts_them(server, backend, given, sent):
    await backend.ready()
    assert (await collect(backend, **given))[-1].is_end
    assert (
        server.requests[0].parameters == {"max_new_tokens": 1024, "do_sample": True, "details": True} | sent
    )


async def test_a_request_fits_the_published_schema(server, backend):
    import jsonschema

    published = json.loads(recording("backends/tgi/openapi.json").read_text())
    schemas = published["components"]["schemas"]
    schemas["GenerateParameters"]["additionalProperties"] = False
    validator = jsonschema.Draft7Validator(published | schemas["GenerateRequest"])
    await collect(backend, **SAMPLING | NEWER | {"seed": 1}, watermark=True, repetition_penalty=1.1)
    await collect(backend, prompt_logprobs=True, grammar={"type": "json", "value": {"properties": {}}})
    assert len(server.requests) == 3
    for sent in server.requests:
        validator.validate({"inputs": sent.inputs, "parameters": sent.parameters})


async def test_the_prompt_is_scored_once_before_the_first_token(server, backend):
    first, second, *_ = await collect(backend, prompt_logprobs=True)
    assert [(token.text, token.log_prob) for token in first.prompt_tokens] == [
        ("Say", None),
        ("something", -1),
    ]
    assert server.requests[0].parameters["max_new_tokens"] == 1
    assert not any(
        item.prompt_tokens for item in await collect(backend, generated=[second.token], prompt_logprobs=True)
    )


@pytest.mark.parametrize(
    ("version", "declared"),
    [
        (None, set()),
        ((1, 4, 0), {"prompt_logprobs", "top_n_tokens"}),
        ((1, 4, 1), {"prompt_logprobs", "top_n_tokens", "grammar"}),
    ],
)
async def test_an_option_is_declared_only_if_that_version_has_it(server, backend, version, declared):
    server.version = version
    assert (await backend.ready()).options & {"prompt_logprobs", "top_n_tokens", "grammar"} == declared


@pytest.mark.parametrize(("version", "budget"), [((2, 4), 3000), ((3, 3), 1024)])
async def test_json_mode_works_and_ends_before_its_grammar_would_start_over(server, backend, version, budget):
    server.version = version
    await backend.ready()
    await collect(backend, grammar={"type": "json", "value": {"type": "object"}}, max_new_tokens=3000)
    assert server.requests[-1].parameters["max_new_tokens"] == budget


async def test_a_server_that_scores_no_prompt_is_told_which_flag_it_lacks():
    async def unscored(request):
        return web.json_response({"generated_text": "a", "details": {"prefill": []}})

    async with other_server(unscored) as backend:
        with pytest.raises(InvalidRequest, match="--enable-prefill-logprobs"):
            await collect(backend, prompt_logprobs=True)


async def test_the_root_route_is_asked_to_stream():
    async def root(request):
        assert (await request.json())["stream"] is True
        return web.Response(body=sse(last({"text": "a"}, "a")), content_type="text/event-stream")

    async with other_server(root, route="/") as backend:
        assert (await collect(backend))[-1].generated_text == "a"


@pytest.mark.parametrize(
    ("fields", "token"),
    [
        ({"id": 7, "text": "a", "logprob": None, "special": False}, Token(text="a", id=7)),
        ({"id": None, "text": "a", "logprob": float("nan")}, Token(text="a")),
        (
            {"id": 0, "text": "\ud83da", "logprob": 0, "special": False},
            Token(text="\ufffda", id=0, logprob=0),
        ),
        ({"id": 2, "text": "</s>"}, Token(text="</s>", id=2, special=True)),
    ],
)
async def test_odd_tokens_and_keep_alives_are_taken(server, backend, fields, token):
    server.faults.append(
        Raw(
            b":\n\nevent: ping\r\ndata: 12:00\r\n\r\n"
            + b"data:%s\n\n" % json.dumps(last(fields, "a")).encode()
        )
    )
    assert [item.token for item in await collect(backend)] == [token]


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (ErrorEvent("validation", "`top_k` is wrong"), InvalidRequest, "`top_k` is wrong"),
        (ErrorEvent("overloaded", "busy"), BackendOverloaded, "busy"),
        (ErrorEvent(after=2), StreamBroken, "out of memory"),
        (ErrorEvent("incomplete_generation_stream", "cut"), StreamBroken, "cut"),
        (Cut(after=2), StreamBroken, "broke"),
        (Raw(after=2), StreamBroken, "before the reply was finished"),
        (Raw(sse(last({"text": "a"}))[:-9]), StreamBroken, "before the reply was finished"),
        (Raw(sse(last({"text": "a"}, reason="abort"))), StreamBroken, "reason"),
        (Raw(b'error: {"code":400,"message":"too long"}\n\ndata: [DONE]\n\n'), InvalidRequest, "too long"),
        (Raw(b"event: error\ndata: no memory\n\n"), StreamBroken, "no memory"),
        (Raw(b"data: {\n\n"), BackendError, "format"),
        (Raw(b"data: " + b"[" * 100_000 + b"\n\n"), BackendError, "format"),
        (Raw(sse({"token": {"text": 1}})), BackendError, "format"),
        (Raw(sse({"token": {"text": ""}, "generated_text": ""})), BackendError, "format"),
        (HttpError(429, '{"error":"busy","error_type":"overloaded"}'), BackendOverloaded, "busy"),
        (HttpError(422, '{"error":"bad","error_type":"validation"}'), InvalidRequest, "bad"),
        (HttpError(424, '{"error":"oom","error_type":"generation"}'), StreamBroken, "oom"),
        (HttpError(502, "<html>upstream gpu-7</html>", "text/html"), BackendUnavailable, r"\(HTTP 502\)\.$"),
        (HttpError(200, "<html>Sign in</html>", "text/html"), BackendError, "unexpected"),
        (HttpError(401), BackendError, "credentials"),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_a_failure_becomes_the_right_error_after_one_attempt(server, backend, fault, kind, words):
    server.faults.append(fault)
    with pytest.raises(ChatWorkerError, match=words) as caught:
        await collect(backend)
    assert type(caught.value) is kind
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("inputs", "new"),
    [("a " * 5000, 1), ("a " * 9000, 9000), ("a" * 2**21, 1)],
    ids=["input", "total", "body"],
)
async def test_too_much_text_is_a_context_overflow(backend, inputs, new):
    with pytest.raises(ContextOverflow):
        await collect(backend, inputs, max_new_tokens=new)


async def test_tokens_before_a_failure_are_delivered(server, backend):
    server.faults.append(Raw(sse({"token": {"text": "a"}}, {"error": "oom"})))
    stream = backend.stream(request())
    assert (await anext(stream)).token.text == "a"
    with pytest.raises(StreamBroken):
        await anext(stream)


async def test_closing_the_stream_closes_the_socket(server, backend):
    server.hold_after = 3
    async with aclosing(backend.stream(request())) as stream:
        for _ in range(3):
            await soon(anext(stream))
    await until(lambda: server.disconnects == 1)


async def test_more_streams_than_a_default_pool_run_at_once_and_cancelling_closes_them(server, backend):
    server.hold_after = 0
    readers = [asyncio.create_task(collect(backend)) for _ in range(120)]
    await until(lambda: server.held_streams == 120)
    for reader in readers:
        reader.cancel()
    await until(lambda: server.disconnects == 120)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ((1, 1), ("stand-in/model", 4095, 8192)),
        ((3, 3), ("stand-in/model", 4095, 8192)),
        (None, ("given", None, None)),
    ],
)
async def test_limits_come_from_info_when_it_exists(server, version, expected):
    server.version = version
    async with connect(server.url, model="given") as backend:
        found = await backend.ready()
    assert (found.model_id, found.max_input_tokens, found.max_total_tokens) == expected
    assert (found.input, found.continues_from, found.adds_special_tokens) == ("text", "text", True)
    assert server.requests == []


async def test_a_check_is_two_cheap_requests_and_outlasts_an_outage(server, backend):
    await backend.ready()
    server.paths.clear()
    await backend.ready()
    assert server.paths == ["/health", "/info"]

    await server.stop()
    with pytest.raises(BackendUnavailable, match="cannot be reached"):
        await backend.ready()
    server.loading, server.model_id = True, "another/model"
    await server.start()
    with pytest.raises(BackendUnavailable, match="loading"):
        await backend.ready()
    server.loading = False
    assert (await backend.ready()).model_id == "another/model"


async def test_a_silent_server_is_unavailable(monkeypatch):
    monkeypatch.setattr(probes, "PROBE_TIMEOUT", 0.01)

    async def silence(request):
        await asyncio.Event().wait()

    async with other_server(silence) as backend:
        with pytest.raises(BackendUnavailable, match="did not answer"):
            await soon(backend.ready())


@pytest.mark.parametrize(
    ("status", "words"), [(200, "does not serve TGI"), (404, "does not serve TGI"), (302, "redirects")]
)
async def test_another_kind_of_server_is_a_configuration_error(status, words):
    async def page(request):
        return web.Response(status=status, text="Hi", content_type="text/html", headers={"Location": "/"})

    async with other_server(page) as backend:
        with pytest.raises(ConfigError, match=words):
            await backend.ready()


@pytest.mark.parametrize("guard", [{"key": "s3cret"}, {"basic_auth": ("me", "s3cret")}])
async def test_credentials_are_checked_at_start_and_sent_to_the_given_route(guard):
    async with TgiServer(route="/v2/stream", **guard) as server:
        async with connect(server.url, route="v2/stream", key="wrong-key") as backend:
            with pytest.raises(ConfigError, match="refused the credentials") as caught:
                await backend.ready()
        assert "wrong-key" not in str(caught.value)
        async with connect(server.url + "/", route="v2/stream", **guard) as backend:
            await backend.ready()
            assert (await collect(backend))[-1].is_end


async def test_a_key_that_stops_working_makes_the_backend_unavailable(server, backend):
    await backend.ready()
    server.key = "rotated"
    with pytest.raises(BackendError):
        await collect(backend)
    with pytest.raises(BackendUnavailable, match="needs credentials"):
        await backend.ready()


async def test_an_echoed_password_or_address_reaches_no_message_or_log(server, logs):
    server.basic_auth = ("me", "s3cret")
    echo = f"me:s3cret, Basic bWU6czNjcmV0 at {server.url}"
    server.faults += [ErrorEvent(message=echo), HttpError(500, json.dumps({"error": echo})), Cut()]
    shown = ""
    async with connect(server.url.replace("//", "//me:s3cret@")) as backend:
        for _ in range(3):
            with pytest.raises(BackendError) as caught:
                await collect(backend)
            shown += "".join(traceback.format_exception(caught.value))
    assert len(server.requests) == 3
    assert "127.0.0.1" not in shown
    assert not any(secret in shown + "".join(logs) for secret in ("s3cret", "bWU6czNjcmV0"))


@pytest.mark.parametrize("urls", [(), ("http://127.0.0.1:1", "http://127.0.0.1:2"), ("127.0.0.1:1",)])
def test_it_needs_one_valid_url(urls):
    with pytest.raises(ConfigError):
        TgiBackend(BackendOptions(urls=urls))
