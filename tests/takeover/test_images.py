"""Images from a real client and a real MCP server survive the death of a worker process."""

import asyncio

from PIL import Image

from harness.fleet import MODEL, Fleet
from harness.gateway import gateway_process
from harness.pictures import data_url, encoded, image_url, noise, saved
from harness.tgi_server import TgiServer, babble
from harness.tool_scripts import call
from harness.waiting import SECOND, soon, until
from tests.gateway.peers import openai_client
from tests.plugins.test_mcp import STDIO

PHOTO, DOT = noise(300_000), saved(Image.new("RGB", (1, 1)), "PNG")
HELD_AFTER = 5


def look_then_talk(inputs, parameters):
    return babble(12)(inputs, parameters) if "A dot:" in inputs else [call("picture")]


async def test_a_reply_goes_on_with_the_same_images_and_each_is_stored_once(redis):
    server = TgiServer(sees=True, generate=look_then_talk)
    settings = {"backend": "tgi", "tokenizer": "none", "lease": SECOND, "tools": f"it={STDIO}"}
    async with (
        server,
        Fleet(redis.url, backend_url=server.url, **settings) as fleet,
        gateway_process(redis) as gateway,
        openai_client(gateway.url, "async") as client,
    ):

        async def ask():
            content = [{"type": "text", "text": "What is it?"}, image_url(data_url(PHOTO))]
            return await client.chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": content}],
                extra_body={"plugins": ["picture"]},
            )

        victim = await fleet.start()
        undisturbed = await soon(ask())
        redis.call("DEL", *redis.call("KEYS", "*:log:*"))
        server.hold_after = HELD_AFTER
        asking = asyncio.create_task(ask())
        await until(lambda: server.held_streams)
        stored = [redis.call("HVALS", key) for key in redis.call("KEYS", "*:reply:*")]
        stored += [redis.call("XRANGE", key, "-", "+") for key in redis.call("KEYS", "*:log:*")]
        await fleet.start()
        server.hold_after = None
        await victim.kill()
        disturbed = await soon(asking)
    assert disturbed.choices[0].message.content == undisturbed.choices[0].message.content
    assert [received.images for received in server.requests[2:]] == [[PHOTO], [PHOTO, DOT], [PHOTO, DOT]]
    assert [str(stored).count(encoded(data)) for data in (PHOTO, DOT)] == [1, 1]
