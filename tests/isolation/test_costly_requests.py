"""The costliest requests get a reply, or a refusal that names its limit, and harm no other tenant.

Those that concern the local engine, or that kill a worker, are in tests/engine and tests/queue.
"""

import asyncio
import json
import random
import signal
from collections import Counter
from contextlib import aclosing

import pytest

from harness.chaos.hostile import as_format, as_tool, deep_schema, wide_schema
from harness.gateway import HI
from harness.pictures import data_url, picture
from harness.waiting import soon, until
from tests.support.queues import claim
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.errors import InvalidRequest
from worker.protocol import AttemptStarted, ScoredToken, TokenResponse, encode_event
from worker.queue.layout import Queue

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHATS, REPLIES, RESPONSES = "/v1/chat/completions", "/v1/replies", "/v1/responses"
HUGE = 3_900_000
TOO_LONG = "reads 131071 tokens"
A_TOOL = as_tool({"type": "object"})


def noise(characters):
    """Text in which nothing repeats, so that no cache or compression helps."""
    return random.Random(characters).randbytes(characters // 3).hex(" ")


def saying(text, **options):
    return {"messages": [{"role": "user", "content": text}], **options}


def with_properties(count, each):
    """A schema with so many optional properties, in groups that keep within the limit on fields."""
    group = {"type": "object", "properties": {f"p{number}": each for number in range(1000)}}
    return {"properties": {f"g{number}": group for number in range(count // 1000)}, "$defs": {"a": {}}}


def tool_results(count, *, with_calls):
    function = {"name": "f", "arguments": "{}"}
    calls = [{"id": f"c{number}", "function": function} for number in range(count)]
    results = [{"role": "tool", "content": f"Result {it['id']}.", "tool_call_id": it["id"]} for it in calls]
    calling = [{"role": "assistant", "tool_calls": calls}] if with_calls else []
    return {"messages": [*HI, *calling, *results], **A_TOOL}


def tiny_messages(count):
    return [{"role": ("user", "assistant")[number % 2], "content": str(number)} for number in range(count)]


# Each request's body, and the words of its refusal if it gets one.
REQUESTS = {
    "a format of 1,000 nested definitions": (
        lambda: saying("Hi", **as_format(deep_schema())),
        "1,024 levels",
    ),
    "a required tool of as many": (
        lambda: saying("Hi", **as_tool(deep_schema()), tool_choice="required"),
        "1,024 levels",
    ),
    "900 uses of a large constant": (lambda: saying("Hi", **as_tool(wide_schema())), "1,000,000 JSON values"),
    "as many uses as may be": (lambda: saying("Hi", **as_tool(wide_schema(160))), None),
    "8,000 optional properties": (lambda: saying("Hi", **as_format(with_properties(8000, {}))), None),
    "49,000 references": (
        lambda: saying("Hi", **as_tool(with_properties(49_000, {"$ref": "#/$defs/a"}))),
        TOO_LONG,
    ),
    "3.9 MB of noise": (lambda: saying(noise(HUGE)), TOO_LONG),
    "3.9 MB of spaces": (lambda: saying(" " * HUGE), "2097136 characters"),
    "2 MB of noise": (lambda: saying(noise(2_000_000)), TOO_LONG),
    "4,000 tool results": (lambda: tool_results(4000, with_calls=False), None),
    "4,000 calls with their results": (lambda: tool_results(4000, with_calls=True), TOO_LONG),
    "4,095 tiny messages": (lambda: {"messages": tiny_messages(4095)}, None),
    "40,000 tiny messages": (lambda: {"messages": tiny_messages(40_000)}, "4096"),
    "80,000 tiny messages": (lambda: {"messages": tiny_messages(80_000)}, "200000 values"),
}


@pytest.mark.parametrize("name", REQUESTS)
async def test_a_costly_request_gets_a_reply_or_is_told_the_limit(site, name):
    make, limit = REQUESTS[name]
    body = make() | {"max_tokens": 1}
    async with site.beside_a_neighbour():
        with site.costing_at_most():
            status, answer = await site.ask("hostile", body)
    assert status == (400 if limit else 200), answer
    assert limit in answer["error"]["message"] if limit else answer["choices"][0]["message"]["content"]


async def test_a_raw_prompt_of_spaces_is_told_the_limit(site):
    async with site.beside_a_neighbour():
        with site.costing_at_most():
            status, answer = await site.ask("hostile", {"prompt": " " * HUGE}, "/v1/completions")
    assert (status, "2097136 characters" in answer["error"]["message"]) == (400, True)


async def test_a_python_caller_is_told_the_limit_on_messages(site):
    with pytest.raises(InvalidRequest, match="32,768 messages"):
        await site.fleet.submit(tiny_messages(80_000))


async def test_messages_that_were_refused_as_too_long_do_not_stay_in_redis(site):
    bodies = [json.dumps(saying(noise(HUGE), n=copies)).encode() for copies in (1, 32)]
    before = site.stored_bytes()
    async with site.beside_a_neighbour():
        for tenant, body in [("capped", bodies[0])] * 62 + [("hostile", bodies[1])]:
            with site.costing_at_most():
                status, answer = await site.ask(tenant, body)
            assert (status, TOO_LONG in answer["error"]["message"]) == (400, True)
    await until(lambda: site.stored_bytes() - before < HUGE / 4)


async def test_150_large_bodies_from_a_tenant_at_its_cap_are_refused(site):
    body = json.dumps(saying(noise(HUGE))).encode()
    async with site.beside_a_neighbour():
        held = [
            await site.ask("capped", saying("Hi", model=it), REPLIES) for it in ("cold", site.fleet.model)
        ]
        with site.costing_at_most(3):  # For all of them together.
            answers = await asyncio.gather(*(site.ask("capped", body) for _ in range(150)))
    for _, reply in held:
        await site.fleet.client.delete(reply["id"])
    refusals = Counter((status, answer["error"]["message"]) for status, answer in answers)
    assert refusals == {(429, "This tenant may have at most 1 open replies."): 150}


async def test_the_largest_bodies_of_images_are_taken_in_turn(site):
    """With an emoji, a Python string takes four bytes for each character."""
    photo = {"type": "input_image", "image_url": data_url(picture() + bytes(23 * 2**20))}
    message = {"role": "user", "content": [{"type": "input_text", "text": "😀"}, photo, photo]}
    body = json.dumps({"model": "cold", "background": True, "input": [message]}).encode()
    tenants = ("hostile", "capped")
    async with site.beside_a_neighbour():
        with site.costing_at_most(2):  # For both together.
            answers = await asyncio.gather(*(site.ask(tenant, body, RESPONSES) for tenant in tenants))
    assert [status for status, _ in answers] == [200, 200], answers
    for tenant, (_, response) in zip(tenants, answers, strict=True):
        await site.ask(tenant, None, f"{RESPONSES}/{response['id']}", "DELETE")


async def test_a_tenant_that_fills_a_queue_is_the_only_one_turned_away(site):
    body = saying("Hi", model="cold")
    async with site.beside_a_neighbour():
        with site.costing_at_most():
            answers = [await site.ask("hostile", body, REPLIES) for _ in range(65)]
        assert (await site.ask("neighbour", body, REPLIES))[0] == 201
    assert [status for status, _ in answers] == [201] * 64 + [429]
    assert "64 jobs may wait" in answers[-1][1]["error"]["message"]


async def test_a_chat_of_30_turns_leaves_little_more_in_redis_than_its_answers(site):
    """Each turn repeats the chat so far, which comes to 650 kB of requests."""
    chat, before = [], site.stored_bytes()
    for turn in range(30):
        chat.append({"role": "user", "content": noise(1430 + turn)})
        _, answer = await site.ask("hostile", {"messages": chat, "max_tokens": 1})
        chat.append(answer["choices"][0]["message"])
    assert len(json.dumps(chat)) > 43_000
    assert site.stored_bytes() - before < 200_000


async def test_a_log_of_47_mb_is_fetched_and_taken_over_without_the_loss_of_a_lease(site):
    top = tuple(ScoredToken(text=f" other{n}", log_prob=-1 / 3 - n, token_id=10_000 + n) for n in range(22))
    token = encode_event(TokenResponse(request_id="", text=" word", log_prob=-0.1, top_tokens=top))
    assert 32_000 * len(token) > 47_000_000
    doomed = await RedisCoordinator(site.redis.url, model=site.fleet.model).__aenter__()
    site.relay.signal(signal.SIGSTOP)  # So that it is not the first to claim the job.
    try:
        reply = await site.fleet.submit("Go:", tenant="hostile", max_new_tokens=32_002)
        job = await claim(doomed)
    finally:
        site.relay.signal(signal.SIGCONT)
    await soon(job.commit(AttemptStarted(request_id=reply.id, fingerprint=f"tgi:{site.server.model_id}")))
    script = "for n = 2, 32001 do redis.call('XADD', KEYS[1], n .. '-0', 'by', ARGV[1], 'token', ARGV[2]) end"
    attempt = job._lease.claim.attempt
    site.redis.call("EVAL", script, 1, Queue.of_reply(reply.id).log_key(reply.id), attempt, token)

    async with site.beside_a_neighbour():
        with site.costing_at_most():
            _, progress = await site.ask("hostile", None, f"{REPLIES}/{reply.id}", "GET")
        assert progress["text"] == " word" * 32_000
        with site.costing_at_most():
            await doomed._background.stop()  # To Redis, this is kill -9.
            await doomed._servers.close()
            async with aclosing(aiter(site.fleet.client.follow(reply.id, after=f"32001-{attempt}"))) as rest:
                events = [await soon(anext(rest)) for _ in range(3)]
    await site.fleet.client.delete(reply.id)
    assert (events[-1].text, {event.worker for event in events}) == (" word" * 32_002, {site.relay.id})
    assert site.relay.log.count(f"{reply.id} Taken over") == 1


async def test_callers_who_wait_are_told_when_the_only_model_server_is_gone(site):
    async def is_paused():
        return [worker.activity for worker in (await site.fleet.status()).workers] == ["paused"]

    await site.server.stop()
    try:
        await until(is_paused)
        _, kept = await site.ask("hostile", saying("Hi", max_tokens=1), REPLIES)
        answers = [await site.ask("hostile", saying("Hi", stream=stream)) for stream in (False, True)]
    finally:
        await site.server.start()
    assert {(status, answer["error"]["code"]) for status, answer in answers} == {(503, "backend_unavailable")}
    # A reply that outlives its request has waited for the server.
    assert (await soon(site.fleet.client.follow(kept["id"]).result())).text == " word"
