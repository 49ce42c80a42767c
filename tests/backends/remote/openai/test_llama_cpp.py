"""The OpenAI backend against a real llama-server with SmolLM2."""

import asyncio
import json
from contextlib import asynccontextmanager, closing, suppress

import pytest
from yarl import URL

from harness.pictures import image_part, picture
from harness.processes import worker
from harness.redis_servers import RedisServer
from harness.waiting import DEADLINE, soon, until
from tests.backends.helpers import chat, collect, connect, text_of, thought, thought_of, tokens_of
from tests.support import peers
from worker import Client
from worker.backends.base import BackendOptions
from worker.backends.registry import create_backend
from worker.errors import ConfigError, ContextOverflow, InvalidRequest, MediaRefused, ToolsUnsupported
from worker.protocol import Message, ResetResponse, TokenResponse, ToolDefinition
from worker.testing.backend_contract import BackendContract

QUESTION = "What is the capital of France?"
THINKING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


@pytest.fixture(scope="module")
def url():
    with peers.llama_server() as url:
        yield url


@pytest.fixture
async def backend(url):
    async with await create_backend(None, BackendOptions(urls=(url,), key=peers.LLAMA_KEY)) as backend:
        yield backend


class TestRealLlamaServer(BackendContract):
    prompt = QUESTION
    budget = 4

    @pytest.fixture(autouse=True)
    def _remember(self, url):
        self.url = url

    def running(self):
        return sum(
            slot["is_processing"] for slot in peers.fetch_json(f"{self.url}/slots", key=peers.LLAMA_KEY)
        )


async def test_it_is_recognized_with_its_limit_and_without_tools_that_the_template_lacks(backend):
    found = await backend.ready()
    assert (found.max_total_tokens, found.continues_from) == (peers.LLAMA_CONTEXT, "text")
    assert ("typical_p" in found.options, "tools" in found.options) == (True, False)


async def test_a_wrong_key_is_found_at_start(url):
    async with connect("openai", f"{url}/v1", key="wrong") as backend:
        with pytest.raises(ConfigError, match="refused the credentials"):
            await backend.ready()


async def test_a_chat_ends_with_its_usage(backend):
    items = await collect(backend, chat(QUESTION), do_sample=False)
    details = items[-1].details
    assert text_of(items) == "The capital of France is Paris."
    assert (details.finish_reason, details.generated_tokens, details.prompt_tokens) == ("eos_token", 8, 37)


async def test_options_take_effect(backend):
    the = 504
    items = await collect(backend, "a", logit_bias={the: 100}, max_new_tokens=2, top_n_tokens=3)
    assert [(token.id, token.text, len(token.top)) for token in tokens_of(items)] == [(the, "The", 3)] * 2
    for inputs in ("a", chat(QUESTION)):
        grammar = {"type": "json", "value": {"enum": ["yes"]}}
        items = await collect(backend, inputs, grammar=grammar, do_sample=False, max_new_tokens=30)
        assert json.loads(text_of(items)) == "yes"


@pytest.mark.parametrize(
    ("inputs", "given", "kind"),
    [
        (chat("a " * peers.LLAMA_CONTEXT), {}, ContextOverflow),
        ("a " * peers.LLAMA_CONTEXT, {}, ContextOverflow),
        ("a", {"grammar": {"type": "json", "value": {"type": "none"}}}, InvalidRequest),
    ],
    ids=["long chat", "long prompt", "bad schema"],
)
async def test_a_bad_request_is_the_jobs_fault(backend, inputs, given, kind):
    with pytest.raises(InvalidRequest) as caught:
        await collect(backend, inputs, **given)
    assert type(caught.value) is kind


async def test_a_thought_is_continued_and_stays_in_the_prompt_once_the_answer_has_begun():
    with peers.llama_server("--chat-template", THINKING_TEMPLATE) as url:
        async with connect("openai", url, key=peers.LLAMA_KEY) as backend:
            whole = await collect(backend, chat(QUESTION), do_sample=False, max_new_tokens=6)
            tokens, prompt_tokens = tokens_of(whole), whole[-1].details.prompt_tokens
            assert [token.reasoning for token in tokens] == [True] * 6
            for cut in (1, 4):
                rest = await collect(
                    backend, chat(QUESTION), tokens[:cut], do_sample=False, max_new_tokens=6 - cut
                )
                assert thought_of(whole[:cut] + rest) == thought_of(whole)
                assert rest[-1].details.prompt_tokens == prompt_tokens

            so_far = [*thought("The password is Walrus."), "The password is"]
            rest = await collect(backend, chat(QUESTION), so_far, do_sample=False, max_new_tokens=5)
            assert "Walrus" in text_of(rest)


async def test_a_strict_template_gets_every_message_and_the_effort():
    template = (
        "{% for message in messages %}"
        "{% if message.role != ('user' if loop.index0 % 2 == 0 else 'assistant') %}"
        "{{ raise_exception('Conversation roles must alternate') }}{% endif %}"
        "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}{{ ' a' * 100 }}{% endif %}{% endif %}"
    )
    roles = ("system", "system", "assistant", "user", "user", "assistant")
    messages = [Message(role=role, content=" a" * 30) for role in roles]
    with peers.llama_server("--chat-template", template) as url:
        async with connect("openai", url, key=peers.LLAMA_KEY) as backend:
            counts = [
                (await collect(backend, messages, max_new_tokens=1, reasoning_effort=effort))[-1].details
                for effort in ("low", "none")
            ]
    assert counts[0].prompt_tokens > 30 * len(roles)
    assert counts[1].prompt_tokens == counts[0].prompt_tokens + 100
    assert counts[1].cached_tokens > 0


async def test_an_open_budget_ends_at_the_end_token(backend):
    items = await collect(backend, chat(QUESTION), do_sample=False, max_new_tokens=2**31 - 1)
    assert text_of(items) == "The capital of France is Paris."


async def test_log_probabilities_with_tools_need_the_tools_in_the_prompt(backend):
    with pytest.raises(ToolsUnsupported):
        await collect(backend, chat(QUESTION), logprobs=True, tools=(ToolDefinition(name="clock"),))


async def test_a_template_without_thoughts_is_not_asked_to_continue_one(backend):
    with pytest.raises(InvalidRequest, match="cannot continue a thought"):
        await collect(backend, chat(QUESTION), thought("The", " capital"))


@asynccontextmanager
async def holding_proxy(url, *, events):
    """Passes on so many events of a stream and no more, so that no reply can end before its worker does."""

    async def pipe(reader, writer, allowance):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(2**16):
                if allowance > 0:
                    *passed, rest = data.split(b"data: ", allowance + 1)
                    writer.write(data if len(passed) <= allowance else data[: -len(rest)])
                    allowance -= len(passed)

    async def join(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", URL(url).port)
        await asyncio.gather(pipe(reader, requests, 2**30), pipe(answers, writer, events))

    with closing(await asyncio.start_server(join, "127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_another_worker_finishes_the_same_reply_after_kill_9(url):
    with RedisServer() as redis:
        fleet = {"coordinator": redis.url, "served_name": "smol", "lease": 1, "backend_key": peers.LLAMA_KEY}
        job = {"input": [{"role": "user", "content": QUESTION}], "model": "smol", "do_sample": False}
        events = []

        async def read(reply):
            async for event in reply:
                events.append(event)

        async with Client(redis.url) as client, holding_proxy(url, events=4) as held_url:
            async with worker(backend_url=held_url, **fleet) as first:
                reply = await client.submit(**job)
                reader = asyncio.create_task(read(reply))
                await until(lambda: len(events) == 3)
                await first.kill()
            async with worker(backend_url=url, **fleet) as second:
                await soon(reader, deadline=2 * DEADLINE)
                undisturbed = await soon((await client.submit(**job)).result())
                log = second.log

    tokens = [event for event in events if isinstance(event, TokenResponse)]
    assert "".join(token.text for token in tokens) == events[-1].text == undisturbed.text
    assert (events[-1].finish_reason, events[-1].usage.completion_tokens) == ("eos_token", 8)
    assert tokens[2].worker != tokens[3].worker
    assert not any(isinstance(event, ResetResponse) for event in events)
    assert "made again" not in log
    assert peers.LLAMA_KEY not in log


async def test_a_model_without_vision_takes_no_images_and_refuses_one_that_it_is_sent(url, backend):
    assert (await backend.ready()).media == set()
    async with connect("openai", url, key=peers.LLAMA_KEY, settings={"media": "image"}) as misinformed:
        with pytest.raises(MediaRefused, match="mmproj"):
            await collect(misinformed, [Message(role="user", parts=[image_part(picture())])])
