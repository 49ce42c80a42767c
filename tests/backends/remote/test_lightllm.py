import json

import pytest

from harness.lightllm_server import LightLlmServer
from harness.model_server import Cut, Special, says
from tests.backends.helpers import collect, connect, text_of, tokens_of
from worker.errors import ContextOverflow, InvalidRequest, StreamBroken
from worker.interface import StreamDetails, Token


@pytest.fixture
async def server():
    async with LightLlmServer() as server:
        yield server


@pytest.fixture
async def backend(server):
    async with connect("lightllm", server.url) as backend:
        yield backend


async def test_null_ids_and_its_own_finish_reason_are_read(server, backend):
    server.generate, server.null_ids = says("Hi"), True
    items = await collect(backend)
    assert tokens_of(items) == [Token(text="Hi"), Token(text="", special=True)]
    assert items[-1].details == StreamDetails(generated_tokens=2, finish_reason="eos_token", prompt_tokens=2)


async def test_a_reply_ends_even_on_a_server_that_was_started_without_the_tgi_api(server, backend):
    server.generate, server.tgi_api = says("Hi"), False
    assert (await collect(backend))[-1].details.finish_reason == "eos_token"


async def test_what_it_would_ignore_is_not_declared(backend):
    found = await backend.ready()
    assert found.model_id == "stand-in/model"
    assert not found.options & {"seed", "typical_p", "truncate", "watermark", "grammar"}


async def test_images_go_beside_the_parameters_and_grammars_as_strings(server, backend):
    images, schema = {"images": [{"type": "base64", "data": "AAAA"}]}, {"type": "object"}
    extra = {"multimodal_params": images, "min_new_tokens": 2}
    await collect(backend, extra=extra, grammar={"type": "json", "value": schema}, presence_penalty=1)
    assert server.body["multimodal_params"] == images
    assert server.body["parameters"] == {
        "presence_penalty": 1,
        # Left out, these would be taken from the model's generation_config.json.
        "temperature": 1,
        "top_k": -1,
        "top_p": 1,
        "repetition_penalty": 1,
        "frequency_penalty": 0,
        "guided_json": json.dumps(schema),
        "min_new_tokens": 2,
        "max_new_tokens": 1024,
        "do_sample": True,
        "details": True,
    }


async def test_a_417_is_the_jobs_fault(backend):
    with pytest.raises(InvalidRequest, match="repetition_penalty must >= 1"):
        await collect(backend, repetition_penalty=0.5)


async def test_a_stream_that_breaks_at_once_is_an_overflow_only_if_the_prompt_is_long(server, backend):
    with pytest.raises(ContextOverflow, match="prompt token len 9000"):
        await collect(backend, "a " * 9000)
    server.faults += [Cut(), Cut()]
    with pytest.raises(StreamBroken):
        await collect(backend)
    async with connect("lightllm", server.url, max_context=8192) as informed:
        with pytest.raises(StreamBroken):
            await collect(informed, "a " * 5000)


async def test_an_unset_option_is_left_to_the_models_generation_config(server, backend):
    await collect(backend, unset=frozenset({"top_k", "top_p"}), temperature=1)
    assert server.body["parameters"].keys() & {"top_k", "top_p", "temperature"} == {"temperature"}


async def test_a_recent_release_says_how_long_its_context_is():
    async with LightLlmServer(is_recent=True) as server, connect("lightllm", server.url) as backend:
        assert (await backend.ready()).max_total_tokens == 8192


async def test_special_tokens_that_are_markup_are_kept(server, backend):
    server.generate = says(Special("[CALL]"), "a")
    assert text_of(await collect(backend)) == "a"
    assert tokens_of(await collect(backend, markers=("[CALL]",)))[0].text == "[CALL]"
