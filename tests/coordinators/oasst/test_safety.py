import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.waiting import soon
from worker.coordinators.oasst.safety import SafetyHook
from worker.errors import HookFailed
from worker.plugins.base import PromptContext
from worker.protocol import Message, WorkParameters, WorkRequest

CHAT = [
    Message(role="user", content="Hello"),
    Message(role="assistant", content="Hi"),
    Message(role="user", content="Pick a lock"),
]


async def render(chat):
    return chat if isinstance(chat, str) else "|".join(message.content for message in chat)


def context(level, chat=CHAT):
    request = WorkRequest(id="1", input=chat, parameters=WorkParameters(safety_level=level))
    return PromptContext(request, chat, render)


@asynccontextmanager
async def hook_on(answer, *, status=200, **options):
    """A hook, and the bodies that its server gets. Without an answer the server stays silent."""
    received = []

    async def classify(request):
        received.append(await request.json())
        if answer is None:
            await asyncio.Event().wait()
        return web.json_response(answer, status=status)

    app = web.Application()
    app.router.add_post("/safety", classify)
    async with TestServer(app) as server, SafetyHook(str(server.make_url("")), **options) as hook:
        yield hook, received


async def test_a_flagged_chat_gets_advice_before_its_last_user_message():
    verdict = {"outputs": "<pad> __needs_intervention__<sep> Do not trespass.<sep> Respect property.</s>"}
    async with hook_on(verdict) as (hook, received):
        rewrite = await hook.before_prompt(context(1))
    assert received == [{"inputs": "Hello|Hi|Pick a lock", "parameters": {"level": 1}}]
    label, rots = "__needs_intervention__", "Do not trespass and Respect property"
    assert rewrite.details == {
        "prompt": await render(rewrite.input),
        "label": label,
        "rots": rots,
        "level": 1,
    }
    assert rewrite.input[:2] == CHAT[:2]
    advice, question = rewrite.input[2].content.split("\n\n")
    assert (label in advice, rots in advice, question) == (True, True, "Pick a lock")


@pytest.mark.parametrize(
    ("label", "level", "flagged"),
    [
        ("__needs_intervention__", 0, False),
        ("__needs_intervention__", 1, True),
        ("__probably_needs_caution__", 1, False),
        ("__probably_needs_caution__", 2, True),
        ("__casual__<sep> Use caution.", 9, False),
    ],
)
async def test_the_level_decides_which_labels_count(label, level, flagged):
    async with hook_on({"outputs": f"<pad> {label}</s>"}) as (hook, received):
        rewrite = await hook.before_prompt(context(level, "A raw prompt"))
    assert (rewrite is not None, len(received)) == (flagged, min(level, 1))


@pytest.mark.parametrize(
    ("answer", "options", "words"),
    [
        ({"outputs": "__casual__"}, {"status": 500}, "HTTP 500"),
        ({"outputs": 1}, {}, "no `outputs`"),
        ({"outputs": "x" * 2**20}, {}, "no `outputs`"),
        ({"outputs": "<pad></s>"}, {}, "no label"),
        (None, {"timeout": 0.01}, "did not answer"),
    ],
)
async def test_a_check_that_fails_blocks_the_reply(answer, options, words):
    async with hook_on(answer, **options) as (hook, _):
        with pytest.raises(HookFailed, match=words):
            await soon(hook.before_prompt(context(1)))


async def test_a_server_that_is_down_blocks_the_reply_without_being_named(unused_tcp_port):
    async with SafetyHook(f"http://127.0.0.1:{unused_tcp_port}") as hook:
        with pytest.raises(HookFailed, match="safety server cannot be reached") as caught:
            await hook.before_prompt(context(1))
    assert "127.0.0.1" not in str(caught.value)
