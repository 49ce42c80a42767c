"""What large bodies cost a gateway, and whom they hold up."""

import asyncio
import io
import json
import re
import secrets
import tracemalloc
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import pytest

from harness.gateway import gateway_process
from harness.pictures import data_url, picture
from harness.waiting import soon, until
from tests.gateway.rig import CHAT, MODEL, bearer, key
from worker.gateway import bodies, options
from worker.gateway.body_room import MAX_BODIES_PER_TENANT

CHATS, REPLIES = "/v1/chat/completions", "/v1/replies"
CAPPED, FREE, OTHER = key("capped", max_open=1), key("free"), key("other")
MIB = 2**20


def chat_of(size):
    return CHAT | {"messages": [{"role": "user", "content": secrets.token_hex(size // 2)}]}


@asynccontextmanager
async def unsent_body(rig, api_key, size=MIB):
    """A request that has sent only its head. Yields a function that waits for the status."""
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    head = (
        f"POST {CHATS} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {api_key.key}\r\nContent-Length: {size}"
    )
    writer.write(f"{head}\r\n\r\n".encode())

    async def code():
        return re.search(r'"code":"(\w+)"', (await soon(reader.readuntil(b"}}"))).decode())[1]

    try:
        yield code
    finally:
        writer.close()


async def test_a_tenant_at_its_cap_is_refused_before_its_body_is_read(rig):
    await rig.new_gateway(keys=[CAPPED])
    body, headers = chat_of(MIB // 4), bearer(CAPPED) | {"Idempotency-Key": "once"}
    first = await rig.ask("POST", REPLIES, body, headers=headers)
    async with unsent_body(rig, CAPPED) as code:
        assert await code() == "too_many_open_replies"

    assert (await rig.ask("POST", REPLIES, body, headers=headers)).json == first.json
    await rig.new_worker("other")
    assert (await rig.ask("POST", REPLIES, body | {"model": "other"}, headers=bearer(CAPPED))).status == 201
    await rig.client.cancel(first.json["id"])
    assert (await rig.ask("POST", REPLIES, body, headers=bearer(CAPPED))).status == 201


async def test_stalled_uploads_hold_up_only_their_own_tenants_large_requests(rig):
    await rig.new_gateway(keys=[FREE, OTHER], max_body=MIB, room_timeout=0.05)
    large = json.dumps(chat_of(MIB // 4)).encode()

    async def status(api_key, data=large):
        return (await rig.ask("POST", REPLIES, data=data, headers=bearer(api_key))).status

    async def is_refused():
        return await status(FREE) == 429

    async def is_taken():
        return await status(FREE) == 201

    async def in_chunks():
        yield large

    async with AsyncExitStack() as stalled:
        for _ in range(MAX_BODIES_PER_TENANT):
            await stalled.enter_async_context(unsent_body(rig, FREE))
        await until(is_refused)
        assert await status(FREE, in_chunks()) == 429
        assert (await status(FREE, json.dumps(CHAT)), await status(OTHER)) == (201, 201)
    await until(is_taken)


async def test_a_stalled_upload_that_is_larger_than_a_share_holds_up_only_its_own_tenant(rig, monkeypatch):
    monkeypatch.setattr(options, "DEFAULT_MAX_TEXT_BYTES", MIB // 4)
    await rig.new_gateway(keys=[FREE, OTHER], room_timeout=0.05)
    photo = {"type": "image_url", "image_url": {"url": data_url(picture() + bytes(MIB))}}
    body = CHAT | {"model": "seeing", "messages": [{"role": "user", "content": [photo]}]}
    await rig.new_worker("seeing", media=["image"])

    async def status(api_key):
        data = io.BytesIO(json.dumps(body).encode())
        return (await rig.ask("POST", REPLIES, data=data, headers=bearer(api_key))).status

    async def is_refused():
        return await status(FREE) == 429

    async with unsent_body(rig, FREE, 2 * MIB):
        await until(is_refused)
        assert await status(OTHER) == 201


@pytest.mark.parametrize("route", [CHATS, "/v1/completions", "/"])
async def test_an_open_request_does_not_keep_its_body(rig, route):
    await rig.new_gateway(max_body=MIB + 1000)
    text = secrets.token_hex(MIB // 2)
    body = {CHATS: chat_of(MIB), "/v1/completions": {"prompt": text}, "/": {"inputs": text}}[route]
    data, count = json.dumps(body).encode(), 2 * MAX_BODIES_PER_TENANT

    def parsed_bytes():
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, bodies.__file__)])
        return sum(trace.size for trace in traces.traces)

    async def all_are_queued():
        return await rig.open_jobs() == count

    tracemalloc.start()
    try:
        for _ in range(count):
            rig.start(rig.ask("POST", route, data=io.BytesIO(data)))
        await until(all_are_queued)
        await until(lambda: parsed_bytes() < 2 * MIB)
    finally:
        tracemalloc.stop()


async def test_copies_store_their_input_once_and_only_while_they_run(rig):
    def stored():
        return sum(rig.redis.call("MEMORY", "USAGE", name, "SAMPLES", 0) for name in rig.redis.keys("*"))

    asking, first = await rig.begin(CHATS, chat_of(MIB) | {"n": 8})
    assert MIB / 4 < stored() < 2 * MIB
    for script in [first, *[await rig.claim() for _ in range(7)]]:
        await script.end()
    assert len((await asking).json["choices"]) == 8
    assert stored() < MIB / 4


async def test_many_prompts_cannot_multiply_a_large_option(rig):
    body = {"prompt": ["Once"] * 32, "metadata": {"a": "x" * MIB}}
    refused = await rig.ask("POST", "/v1/completions", body)
    assert (refused.status, refused.json["error"]["param"], await rig.open_jobs()) == (413, "prompt", 0)


async def test_a_flood_of_large_bodies_gets_refusals_in_bounded_memory_while_others_are_served(rig, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text(
        "".join(
            f'[[keys]]\nkey = "{it.key}"\ntenant = "{it.tenant}"\nmax_open = 1\n' for it in (CAPPED, OTHER)
        )
    )
    data = json.dumps(chat_of(4_000_000)).encode()
    async with (
        gateway_process(rig.redis, keys_file=keys) as gateway,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as rig.http,
    ):
        rig.url = gateway.url
        asking, script = await rig.begin(CHATS, CHAT | {"stream": True}, headers=bearer(OTHER))

        async def send():
            return (await rig.ask("POST", REPLIES, data=io.BytesIO(data), headers=bearer(CAPPED))).status

        flood = asyncio.gather(*(send() for _ in range(150)))
        await script.say("Unharmed")
        await script.end()
        assert "Unharmed" in (await asking).text
        assert Counter(await flood) == {201: 1, 429: 149}
        peak = re.search(
            r"VmHWM:\s*(\d+) kB", await asyncio.to_thread(Path(f"/proc/{gateway.pid}/status").read_text)
        )
    assert int(peak[1]) < 400_000  # The bodies alone are 600 MB.
    assert await rig.open_jobs(MODEL) == 1
