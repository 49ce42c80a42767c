"""Real models' templates and outputs, through a gateway, Redis, a worker and a TGI stand-in."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from random import Random

import pytest

from harness.model_server import Cut, Special
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer
from harness.waiting import DEADLINE, until
from tests.gateway.rig import Rig
from tests.prompting.test_roles import chat_of, missing
from tests.support.families import cut
from tests.support.recordings import recording
from tests.support.replies import services
from worker.backends.base import BackendOptions
from worker.backends.remote.tgi import TgiBackend
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.prompting.template import ChatTemplate
from worker.protocol import ToolDefinition
from worker.reply.runner import Runner

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "The tide in a port.", "parameters": PORT}
QUESTION = {"role": "user", "content": "When is high tide?"}


@pytest.fixture(scope="module")
def models():
    """Each model's template, and what it writes."""
    outputs = json.loads(recording("outputs.json", "models").read_text())
    folder = recording("templates", "models")
    return {name: (ChatTemplate(None, str(folder / f"{name}.jinja")), outputs[name]) for name in outputs}


def writes(text, seed):
    """A model that goes on with this text from wherever its input ends, in tokens of any length."""
    tokens = cut(text, Random(seed), special=seed % 2 == 1)

    def generate(inputs, parameters):
        done = next(
            n for n in range(len(tokens), -1, -1) if inputs.endswith("".join(t.text for t in tokens[:n]))
        )
        return [Special(token.text) if token.special else token.text for token in tokens[done:]]

    return generate, len(tokens)


async def serve(stack, rig, name, template, server):
    backend = await stack.enter_async_context(TgiBackend(BackendOptions(urls=(server.url,))))
    coordinator = RedisCoordinator(rig.redis.url, model=name, concurrency=1, lease=DEADLINE)
    await stack.enter_async_context(coordinator)
    runner = Runner(
        coordinator, await services(backend, template=template), concurrency=1, drain_timeout=0, grace=0
    )
    task = asyncio.create_task(runner.run())

    async def stop():
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def is_listed():
        return name in await rig.client.models()

    stack.push_async_callback(stop)
    await until(is_listed)


async def ask(rig, name, messages, *, stream, **options):
    """The answer, the reasoning and the calls, as a client of the chat route puts them together."""
    body = {"model": name, "messages": messages, "stream": stream, "max_tokens": 500, **options}
    response = await rig.ask("POST", "/v1/chat/completions", body)
    assert response.status == 200, response.text
    if stream:
        parts = [choice["delta"] for chunk in response.events[:-1] for choice in chunk["choices"]]
    else:
        parts = [response.json["choices"][0]["message"]]
    calls = [call["function"] for part in parts for call in part.get("tool_calls") or ()]
    texts = ["".join(part.get(key) or "" for part in parts) for key in ("content", "reasoning_content")]
    return *texts, [(call["name"], json.loads(call["arguments"])) for call in calls]


async def test_every_thought_is_apart_and_every_call_is_read_however_the_stream_is_cut(models):
    expected = {"call": ("", "", [("tide", {"port": "Cork"})]), "reasoning": ("42", "Six sevens.", [])}
    wrong, cases = {}, 0
    with RedisServer() as redis:
        async with Rig(redis) as rig, TgiServer() as server:
            for name, (template, outputs) in models.items():
                async with AsyncExitStack() as stack:
                    await serve(stack, rig, name, template, server)
                    for kind in (kind for kind in expected if outputs[kind]):
                        cases += 1
                        tools = {"tools": [{"type": "function", "function": TIDE}]} if kind == "call" else {}
                        for seed in range(4):
                            server.generate, length = writes(outputs[kind], seed)
                            server.faults.extend(
                                [Cut(after=Random(seed).randrange(length))] if seed > 1 else []
                            )
                            got = await ask(rig, name, [QUESTION], stream=seed in (1, 2), **tools)
                            if got != expected[kind]:
                                wrong[name, kind, seed] = got
    assert (wrong, cases) == ({}, 31)


@pytest.mark.parametrize(
    "letters", ["ssu", "usu", "s", "uu", "au", "ua", "ueu", "suctt", "sucttu", "sucttauaau", "uo", "ucu"]
)
def test_no_template_refuses_or_loses_a_message(models, letters):
    chat = [it.model_copy(update={"reasoning": "Hm." if it.tool_calls else ""}) for it in chat_of(letters)]
    lost = {name: missing(chat, it.text(chat, [ToolDefinition(**TIDE)])) for name, (it, _) in models.items()}
    assert {name: texts for name, texts in lost.items() if texts} == {}


def test_an_ordinary_chat_renders_as_it_does_in_transformers(models):
    from transformers.utils.chat_template_utils import render_jinja_template

    chat, tools = chat_of("suau"), [{"type": "function", "function": TIDE}]
    for name, (template, _) in models.items():
        [theirs], _ = render_jinja_template(
            [[{"role": message.role, "content": message.content} for message in chat]],
            tools=tools,
            chat_template=recording(f"templates/{name}.jinja", "models").read_text(),
            add_generation_prompt=True,
            bos_token="",
            eos_token="<|endoftext|>",
        )
        assert template.text(chat, [ToolDefinition(**TIDE)]) == theirs, name
