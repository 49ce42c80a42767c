"""All of a Redis as JSON. `python -m tests.compatibility.dumps` writes this version's, if it has none."""

import asyncio
import json
from pathlib import Path

from redis import Redis

from harness.processes import worker
from harness.redis_servers import RedisServer
from worker import Client
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.protocol import (
    AttemptStarted,
    GeneratedTextResponse,
    Message,
    PromptTokensResponse,
    ReasoningResponse,
    ResetResponse,
    RewrittenPromptResponse,
    ScoredToken,
    TokenResponse,
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
    UncheckedCall,
    Usage,
)
from worker.queue.layout import FORMAT

FOLDER = Path(__file__).parent
HI = [{"role": "user", "content": "Hi 🙂"}]
SEED = 2**64 - 1
LOREM = {"backend": "lorem", "served_name": "model", "tools": "calculator"}
_READERS = {
    "hash": lambda redis, key: redis.hgetall(key),
    "zset": lambda redis, key: dict(redis.zrange(key, 0, -1, withscores=True)),
    "stream": lambda redis, key: dict(redis.xrange(key)),
}


def dump(url):
    with Redis.from_url(url, decode_responses=True) as redis:
        return {key: [kind := redis.type(key), _READERS[kind](redis, key)] for key in sorted(redis.keys())}


def restore(url, keys):
    """Without expiry, since the dump's times have long passed."""
    with Redis.from_url(url) as redis:
        for key, (kind, content) in keys.items():
            if kind == "hash":
                redis.hset(key, mapping=content)
            elif kind == "zset":
                redis.zadd(key, content)
            else:
                for entry_id, fields in content.items():
                    redis.xadd(key, fields, id=entry_id)


def every_kind_of_event(reply_id):
    scored = (ScoredToken(text="Hi", log_prob=-1.5, token_id=3),)
    calls = (UncheckedCall(name="calculator", arguments='{"expression": "6*7"}'),)
    made = [
        (RewrittenPromptResponse, {"hook": "h", "input": [Message(**HI[0])], "details": {"why": []}}),
        (
            AttemptStarted,
            {"fingerprint": "f", "seed": SEED, "prompt_tokens": 9, "dropped_options": ("top_k",)},
        ),
        (PromptTokensResponse, {"tokens": scored}),
        (TokenResponse, {"text": "Gone"}),
        (ResetResponse, {}),
        (TokenResponse, {"text": "", "raw_text": "Hm", "reasoning": True}),
        (ReasoningResponse, {"text": "Hm"}),
        (TokenResponse, {"text": "So. ", "finish_reason": "tool_calls", "calls": calls}),
        (ToolCallResponse, {"call": ToolCall(id="c", name="calculator", arguments={"expression": "6*7"})}),
        (ToolResultResponse, {"call_id": "c", "content": "42"}),
        (TokenResponse, {"text": "42 🙂", "token_id": 5, "log_prob": -0.25, "top_tokens": scored}),
    ]
    events = [kind(request_id=reply_id, **fields) for kind, fields in made]
    steps = (
        Message(role="assistant", content="So. ", tool_calls=[events[-3].call]),
        Message(role="tool", content="42", tool_call_id="c"),
    )
    ending = {
        "usage": Usage(9, 3),
        "seed": SEED,
        "dropped_options": ("top_k",),
        "reasoning": "Hm",
        "steps": steps,
    }
    return [
        *events,
        GeneratedTextResponse(request_id=reply_id, text="So. 42 🙂", finish_reason="eos_token", **ending),
    ]


async def fill(url):
    """Replies in every state. Returns their ids by state."""
    async with Client(url) as client:

        async def submit(name, **options):
            reply = await client.submit(HI, model="model", seed=SEED, metadata={"name": name}, **options)
            ids[name] = reply.id
            return reply

        ids = {}
        async with RedisCoordinator(url, model="model") as coordinator:
            reply = await submit("finished", tenant="acme", user="ada", idempotency_key="once")
            job = await coordinator.claim()
            for event in every_kind_of_event(reply.id):
                await job.send(event)
            await reply.result()
        async with worker(coordinator=url, concurrency=1, backend_option=["delay=0.1"], **LOREM) as process:
            await anext(aiter(await submit("failed", watermark=True)))
            await anext(aiter(reply := await submit("cancelled")))
            await client.cancel(reply.id)
            await anext(aiter(await submit("orphaned")))
            await submit("waiting", priority=5, plugins=["calculator"], stop=["never"], max_new_tokens=8)
            await process.kill()
        return ids


if __name__ == "__main__":
    with RedisServer() as server, (FOLDER / f"{FORMAT}.json").open("x") as file:
        replies = asyncio.run(fill(server.url))
        json.dump({"replies": replies, "keys": dump(server.url)}, file, indent=1)
        file.write("\n")
