"""A real gateway process, and a reader of its event streams."""

import json
from contextlib import asynccontextmanager

from harness.processes import command
from worker.net.sse import SseParser

HI = [{"role": "user", "content": "Hi"}]


async def events_of(response):
    """The id and the data of each event of an open response."""
    parser = SseParser()
    async for chunk in response.content.iter_any():
        for event in parser.feed(chunk):
            if event.data:
                yield event.fields.get("id"), event.data if event.data == "[DONE]" else json.loads(event.data)


@asynccontextmanager
async def gateway_process(redis, **options):
    async with command("gateway", **{"coordinator": redis.url, "port": 0} | options) as process:
        await process.listening()
        yield process
