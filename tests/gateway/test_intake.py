"""What large bodies cost a gateway, and whom they hold up."""

import asyncio
import io
import json
import re
import secrets
import tracemalloc
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from harness.waiting import soon, until
from tests.gateway.rig import CHAT, bearer, key
from worker.gateway import bodies
from worker.gateway.budget import MAX_BODIES_PER_TENANT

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
