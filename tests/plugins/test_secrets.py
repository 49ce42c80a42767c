"""A secret's whole way, through a real gateway, Redis and workers, with a plugin that is careless with it."""

import asyncio
import signal
from base64 import b64encode
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.fleet import MODEL, Fleet
from harness.gateway import gateway_process
from harness.tgi_server import TgiServer
from harness.waiting import soon, until
from tests.plugins.careless_plugin import proof_of
from tests.plugins.test_processes import asking_for, call_then_report, chatml_on
from tests.support.queues import events_of
from tests.support.stored import keys_with
from worker import tool
from worker.testing.scripted import call, run_reply

TOKEN = "tok-4f9a1c77e2b0"
PROOF = proof_of(TOKEN)
PLUGIN = f"careless={Path(__file__).with_name('careless_plugin.py')}"
OPTIONS = {"model": MODEL, "plugins": ["careless"], "secrets": {"bank": TOKEN}}


def chat(tool):
    return [{"role": "user", "content": asking_for(tool)}]


async def through_every_api(http):
    """The text of each response. Each shows that the plugin had the secret."""
    streams = {
        "/v1/chat/completions": {"messages": chat("echo"), **OPTIONS},
        "/v1/responses": {"input": chat("echo"), **OPTIONS},
        "/v1/messages": {"messages": chat("echo"), "max_tokens": 999, **OPTIONS},
        "/v1/completions": {"prompt": "Hi", "model": MODEL, "secrets": OPTIONS["secrets"]},
        "/": {"inputs": "Hi", "parameters": {"secrets": OPTIONS["secrets"]}},
    }
    texts = []
    for route, body in streams.items():
        for stream in (False, True):
            async with http.post(route, json={**body, "stream": stream}) as response:
                texts.append(await response.text())
            if route == "/v1/responses" and not stream:
                stored = f"/v1/responses/{(await response.json())['id']}"
    async with http.post("/v1/replies", json={"messages": chat("echo"), **OPTIONS}) as response:
        reply = await response.json()
    for route in (reply["events_url"], f"/v1/replies/{reply['id']}", stored, "/v1/finished"):
        async with http.get(route) as response:
            texts.append(await response.text())
    assert [text for text in texts if PROOF not in text] == []

    for bad in (TOKEN, {"bank": [TOKEN]}, {"bank": TOKEN * 9999}):
        body = {"messages": chat("echo"), **OPTIONS, "secrets": bad}
        async with http.post("/v1/chat/completions", json=body) as response:
            texts.append(await response.text())
        assert (response.status, "secrets" in texts[-1]) == (400, True)
    async with http.get(f"{stored}/input_items") as response:
        return [*texts, await response.text()]


async def has_event(reply, kind, count=1):
    return sum(event.type == kind for event in await reply.snapshot()) >= count


async def test_a_secret_reaches_the_tools_and_is_nowhere_else(redis):
    spans = []

    async def collect(request):
        spans.append(await request.read())
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    async with TestServer(app) as collector, TgiServer(generate=call_then_report) as tgi:
        observed = {"log_level": "trace", "otlp_endpoint": collector.make_url("/")}
        async with (
            Fleet(redis.url, tools=PLUGIN, drain_timeout=0, **chatml_on(tgi), **observed) as fleet,
            gateway_process(redis, **observed) as gateway,
            aiohttp.ClientSession(gateway.url) as http,
        ):
            client = fleet.client
            first = await fleet.start(tool_option="careless.hangs=true")
            responses = await soon(through_every_api(http))
            names = ("echo", "crash", "complain", "signed", "pay", "wait")
            replies = {
                name: await client.submit(chat(name), idempotency_key=name, **OPTIONS) for name in names
            }
            replies["hook"] = await client.submit(chat("echo"), metadata={"crash": True}, **OPTIONS)
            pay, wait = replies["pay"], replies["wait"]
            for name in replies.keys() - {"pay", "wait"}:
                await events_of(replies[name])
            await until(lambda: has_event(pay, "paused"))
            await until(lambda: has_event(wait, "progress"))
            assert len(keys_with(TOKEN, redis)) == 2

            first.signal(signal.SIGTERM)
            await first.wait()
            second = await fleet.start(log_format="json")
            [asked] = [event for event in await pay.snapshot() if event.type == "approval_request"]
            await client.approve(pay.id, asked.call_id)
            await until(lambda: has_event(pay, "paused", 2))
            await client.answer(pay.id, asked.call_id, True)
            events = {name: await events_of(reply) for name, reply in replies.items()}
            assert keys_with(TOKEN[:8], redis) == []
            for process in (second, gateway):
                process.signal(signal.SIGTERM)
            await asyncio.gather(second.wait(), gateway.wait())
            logs = [process.log + process.stdout for process in (first, second, gateway)]

    for name in ("echo", "pay", "wait"):
        assert PROOF in events[name][-1].text
    assert {events[name][-1].worker for name in ("pay", "wait")} == {second.id}
    assert "A hook put a secret into the arguments" in events["signed"][-1].text
    assert events["hook"][-1].code == "hook_failed"
    assert "GET /?token=[redacted] failed" in logs[0]
    assert all("bank: Sending [redacted]" in log for log in logs[:2])
    assert b"execute_tool crash" in b"".join(spans)
    places = {"responses": responses, "events": events, "logs": logs, "spans": spans, "prompts": tgi.requests}
    traces = [TOKEN[:8], b64encode(TOKEN.encode()).decode()[:12]]
    assert [name for name, place in places.items() if any(trace in str(place) for trace in traces)] == []


async def test_the_model_is_told_which_secret_is_missing():
    @tool
    def pay(context):
        assert (context.secrets.get("bank"), "bank" in context.secrets) == (None, False)
        return context.secrets["bank"]

    reply = await run_reply(pay, call("pay"), "Sorry.", secrets={"mail": TOKEN})
    assert reply.results == ["Error: This needs the user's secret 'bank', which the request does not have."]
