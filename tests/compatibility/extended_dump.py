"""A dump of what has been added to the first release's format, with what its callers were told at the time.

`python -m tests.compatibility.extended_dump` writes it, if there is none.
"""

import asyncio
import json
import re
import time

from harness.pictures import image_part, picture
from harness.redis_servers import RedisServer
from harness.waiting import soon, until
from tests.compatibility.dumps import FOLDER, dump
from tests.gateway.rig import MODEL, Rig, bearer, key
from tests.support.approvals import TOOLS, Bank, chat, pause_of, serving
from tests.support.queues import claim
from worker.coordinators.redis.partitioned import PartitionedCoordinator
from worker.protocol import Message

FILE = FOLDER / "cw1-extended.json"
KEY = key("acme", tokens_per_day=1_000_000)
SECRETS = {"bank": "open-sesame"}
PARTITIONED = {"model": "partitioned", "partitions": 3, "media": ["image"], "concurrency": 16}
COPIES, SEED, MAX_WAIT = 3, 7, 3600
_YEAR_MS = 365 * 86400_000
_TIME_MS = re.compile(r"\b\d{13}\b")


def load(age=0):
    """The dump as if it had been made `age` seconds ago. Every time in it moves by the same amount."""
    text = FILE.read_text()
    made = json.loads(text)["made"]
    shift = round((time.time() - age) * 1000) - made

    def moved(match):
        number = int(match[0])
        return str(number + shift) if abs(number - made) < _YEAR_MS else match[0]

    return json.loads(_TIME_MS.sub(moved, text))


async def _fill_through_gateway(rig):
    """A stored response, a paused reply that is half decided, and one whose decision no worker has seen."""

    async def ask(method, route, body=None):
        answer = await rig.ask(method, route, body, headers=bearer(KEY))
        assert answer.status < 300, answer.text
        return answer.json

    async def paused(*calls):
        body = {"model": MODEL, "messages": chat(*calls), "plugins": TOOLS, "secrets": SECRETS}
        reply = rig.client.follow((await ask("POST", "/v1/replies", body | {"max_tokens": 1000}))["id"])
        return reply, (await pause_of(reply))[0].call_id

    async def settled_usage():
        usage = (await ask("GET", "/v1/usage"))["usage"]
        return usage["open_replies"] == 2 and usage

    await rig.new_gateway(keys=[KEY])
    async with serving(rig.redis, Bank()):
        body = {"model": MODEL, "tools": [{"type": "mcp", "server_label": "bank"}], "max_output_tokens": 1000}
        first = await ask("POST", "/v1/responses", body | {"input": chat("balance 1")})
        body |= {"input": chat("balance 2"), "previous_response_id": first["id"]}
        response = await ask("POST", "/v1/responses", body)
        half_decided, call_id = await paused("refund 3", "refund 4", "transfer 5")
        await rig.client.approve(half_decided.id, call_id, {"amount": 30})
        await pause_of(half_decided, 2)
        decided, call_id = await paused("refund 6")
    await rig.client.approve(decided.id, call_id, {"amount": 60})
    return {
        "response": response,
        "input_items": await ask("GET", f"/v1/responses/{response['id']}/input_items"),
        "usage": await until(settled_usage),
        "paused": half_decided.id,
        "decided": decided.id,
    }


async def _fill_partitions(rig):
    """Waiting jobs in every partition of a second model."""
    client, model = rig.client, PARTITIONED["model"]
    messages = [
        Message(role="user", parts=[{"type": "text", "text": "What is it? 🙂"}, image_part(picture())]),
        Message(role="assistant", content="A square.", reasoning="Four corners.", server_data={"id": []}),
        Message(role="user", content="Sure?"),
    ]
    async with PartitionedCoordinator(rig.redis.url, **PARTITIONED) as worker:
        turn = await client.submit(chat(), model=model, conversation="one")
        job = await claim(worker)
        await job.release()
        with_parts = await client.submit(messages, model=model, reasoning_effort="low")
        copies = await client.submit_copies("Hi", model=model, copies=COPIES, seed=SEED)
        hurried = [await client.submit("Hi", model=model, max_wait=MAX_WAIT) for _ in range(3)]
    return {
        "turn": turn.id,
        "conversation": job.route.name,
        "with_parts": with_parts.id,
        "messages": [message.model_dump(exclude_defaults=True) for message in messages],
        "copies": [reply.id for reply in copies],
        "hurried": [reply.id for reply in hurried],
    }


async def fill(redis):
    async with Rig(redis) as rig:
        return await soon(_fill_through_gateway(rig)) | await soon(_fill_partitions(rig))


if __name__ == "__main__":
    with RedisServer() as server:
        told = asyncio.run(fill(server))
        content = {"made": round(time.time() * 1000), "told": told, "keys": dump(server.url)}
    with FILE.open("x") as file:
        json.dump(content, file, indent=1)
        file.write("\n")
