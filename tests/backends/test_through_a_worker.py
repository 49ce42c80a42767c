"""What takes the backends and the reply pipeline together, in a real worker on a real Redis."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from harness.gateway import gateway_process
from harness.hosted_apis import HostedApi
from harness.lightllm_server import LightLlmServer
from harness.model_server import Cut, Endless, ErrorEvent, Raw, ponders, says, sse
from harness.models import SMOLLM
from harness.openai_server import DONE, OpenAiServer
from harness.processes import worker
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer
from harness.waiting import SECOND, soon, until
from tests.gateway.peers import openai_client
from tests.support import peers, tokenizers
from worker import Client
from worker.errors import ReplyFailed

HI = [{"role": "user", "content": "Hi"}]


@asynccontextmanager
async def worker_for(*urls, **settings):
    """A function that runs a job to its end, with the worker as its `process`."""
    with RedisServer() as redis:
        async with (
            worker(coordinator=redis.url, served_name="m", backend_url=urls, **settings) as process,
            Client(redis.url) as client,
        ):

            async def ask(input=HI, **options):
                return await soon((await client.submit(input, model="m", **options)).result())

            ask.process = process
            yield ask


async def test_a_reply_moves_to_another_server_when_its_own_dies():
    async with OpenAiServer() as one, OpenAiServer() as two, worker_for(one.url, two.url) as ask:
        undisturbed = await ask()
        one.hold_after = two.hold_after = 10
        reply = asyncio.create_task(ask())
        await until(lambda: one.held_streams or two.held_streams)
        dying, other = (one, two) if one.held_streams else (two, one)
        other.release()
        await dying.stop()
        moved = await reply
    assert (moved.text, moved.usage.completion_tokens) == (
        undisturbed.text,
        undisturbed.usage.completion_tokens,
    )
    assert other.requests[-1].parameters["messages"][-1]["role"] == "assistant"


async def test_a_broken_thought_is_continued_or_thought_again_and_never_repeated():
    server = OpenAiServer(flavor="llamacpp", thinks=True, generate=ponders())
    async with server, worker_for(server.url) as ask:
        whole = await ask()
        for continues, cut, last_role in (
            (True, 2, "assistant"),
            (True, 19, "assistant"),
            (False, 2, "user"),
        ):
            server.continues_thoughts = continues
            server.faults.append(Cut(after=cut))
            final = await ask()
            assert (final.reasoning, final.text) == (whole.reasoning, whole.text)
            assert server.requests[-1].parameters["messages"][-1]["role"] == last_role


async def test_a_server_that_restarts_with_another_model_gets_no_job_until_the_first_is_back():
    async with OpenAiServer(flavor="sglang") as server, worker_for(server.url, model="given") as ask:
        whole = await ask()
        server.hold_after = 5
        reply = asyncio.create_task(ask())
        await until(lambda: server.held_streams)
        await server.stop()
        server.release()
        server.weights, asked = "another/model", len(server.requests)
        await server.start()
        await ask.process.says("now runs another model")
        assert (await ask.process.get("/ready"))[0] == 503
        assert len(server.requests) == asked
        server.weights = None
        assert (await reply).text == whole.text

        server.weights = "a/third"  # This time no stream and no check fails.
        await until(lambda: ask.process.log.count("now runs another model. Taking") == 2)


async def test_a_hosted_api_with_no_tokenizer():
    def chunk(finish_reason=None, **delta):
        return sse({"choices": [{"delta": delta, "finish_reason": finish_reason}]})

    timeouts = {"first_token_timeout": SECOND, "retry_timeout": 0.01}
    async with OpenAiServer(flavor="openai") as server, worker_for(server.url, **timeouts) as ask:
        whole = (await ask()).text
        call = {"index": 0, "function": {"name": "clock", "arguments": "{}"}}
        server.faults.append(Raw(chunk(reasoning="Hm.") + chunk("tool_calls", tool_calls=[call]) + DONE))
        final = await ask(tools=[{"name": "clock"}], top_k=3)
        assert (final.reasoning, final.tool_calls[0].name, final.dropped_options) == (
            "Hm.",
            "clock",
            ("top_k",),
        )

        server.faults.append(Endless(chunk(content="a")))
        final = await ask(max_new_tokens=9)
        assert (final.text, final.finish_reason) == ("a" * 9, "length")

        server.faults.append(Endless(chunk(content="") * 100))
        with pytest.raises(ReplyFailed, match="no first token") as caught:
            await ask()
        assert caught.value.retryable
        await until(lambda: server.open_streams == 0)
        assert (await ask()).text == whole


async def test_a_hosted_api_gets_its_own_data_back_whoever_runs_the_tool():
    async with HostedApi() as server, worker_for(server.url, tools=["clock"]) as ask:
        for server.api in ("deepseek", "gemini", "openrouter", "mistral", "groq"):
            final = await ask(plugins=["clock"])
            assert (final.finish_reason, final.usage.cached_tokens) == ("eos_token", 768), server.api
            assert server.requests[-1].parameters["messages"][-1]["tool_call_id"] == server.call_id

            tools = [{"name": "mine"}]
            final = await ask(tools=tools)
            result = {"role": "tool", "content": "Noon", "tool_call_id": final.tool_calls[0].id}
            assert (await ask([*HI, *final.messages, result], tools=tools)).finish_reason == "eos_token"
            assert server.requests[-1].parameters["messages"][-1]["tool_call_id"] == server.call_id


async def test_a_hosted_api_gets_its_own_data_back_from_a_caller_that_keeps_only_openais_fields():
    tools = [{"type": "function", "function": {"name": "mine"}}]
    with RedisServer() as redis:
        async with (
            HostedApi() as server,
            worker(coordinator=redis.url, served_name="m", backend_url=server.url),
            gateway_process(redis) as gateway,
            openai_client(gateway.url, "async") as client,
        ):
            for server.api in ("deepseek", "gemini", "openrouter", "mistral"):
                first = await client.chat.completions.create(model="m", messages=HI, tools=tools)
                (call,) = first.choices[0].message.tool_calls
                turn = {
                    "role": "assistant",
                    "tool_calls": [call.model_dump(include={"id", "type", "function"})],
                }
                result = {"role": "tool", "content": "Noon", "tool_call_id": call.id}
                last = await client.chat.completions.create(
                    model="m", messages=[*HI, turn, result], tools=tools
                )
                assert last.choices[0].finish_reason == "stop"
                assert server.requests[-1].parameters["messages"][-1]["tool_call_id"] == server.call_id
            assert all("seed" in body for body in server.refused)


async def test_what_a_server_turns_out_to_lack_is_done_by_the_worker_or_dropped_by_name():
    call = '<tool_call>\n{"name": "mine", "arguments": {}}\n</tool_call>'
    server = OpenAiServer(has_tools=False, refused_fields=("reasoning_effort",), generate=says(call))
    async with server, worker_for(server.url) as ask:
        final = await ask(tools=[{"name": "mine"}], reasoning_effort="low", max_new_tokens=2**31 - 1)
    assert ([call.name for call in final.tool_calls], final.dropped_options) == (
        ["mine"],
        ("reasoning_effort",),
    )
    assert not server.requests[-1].parameters.keys() & {"tools", "temperature", "top_k", "max_tokens"}


async def test_tgi_gets_no_second_bos_and_no_stops_and_is_asked_again_after_an_overload(tmp_path):
    tokenizer = tokenizers.adding_bos()
    tokenizer.save_pretrained(tmp_path)
    model = {"generate": says("ok", " ENDING", " more"), "model_id": str(tmp_path)}
    async with TgiServer(**model, hold_after=2) as server:
        server.faults.append(ErrorEvent("overloaded", "Model is overloaded"))
        async with worker_for(server.url) as ask:
            final = await ask(stop=[*"12345", "END"], top_p=1, typical_p=1, top_k=0, seed=-1)
            await until(lambda: server.disconnects == 1)
    assert (final.text, final.finish_reason) == ("ok ", "stop_sequence")
    assert tokenizer.apply_chat_template(HI, tokenize=False).startswith(tokenizer.bos_token)
    assert tokenizer.encode(server.requests[-1].inputs).count(tokenizer.bos_token_id) == 1


async def test_lightllm_names_what_it_ignores():
    async with LightLlmServer(null_ids=True) as server, worker_for(server.url, model=SMOLLM) as ask:
        final = await ask(seed=1, typical_p=0.5)
    assert final.text == server.text_for(server.requests[0].inputs)
    assert set(final.dropped_options) == {"seed", "typical_p"}


async def test_a_chat_through_real_gradio():
    with peers.webui() as url:
        async with worker_for(url, model=SMOLLM) as ask:
            final = await ask(extra={"script": ["Hello", "\n", "User", ":", " more"]}, stop=["User:"])
    assert (final.text, final.finish_reason) == ("Hello\n", "stop_sequence")
