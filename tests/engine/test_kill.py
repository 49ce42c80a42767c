"""What the native kernel's fixed order of summation is for."""

import asyncio
import json

import jsonschema

from harness.fleet import Fleet
from harness.models import SMOLLM
from harness.redis_servers import RedisServer
from harness.waiting import DEADLINE, SECOND, soon, until
from worker.protocol import TokenResponse

STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
WORDS = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 12, "maxItems": 12}
JOBS = [
    {"seed": 7, "top_p": 0.95, "max_new_tokens": 64, "ignore_eos": True},
    {"seed": 7, "grammar": {"type": "json", "value": WORDS}},
]


async def test_seeded_bfloat16_replies_are_identical_after_kill_9(installed):
    async def read(reply, seen):
        async for event in reply:
            if isinstance(event, TokenResponse):
                seen.append(event)

    async def run_jobs(*, victim=None):
        replies, logs = [await fleet.submit(STORY, **options) for options in JOBS], [[] for _ in JOBS]
        reading = asyncio.gather(*map(read, replies, logs))
        if victim:
            await until(lambda: all(len(seen) >= 4 for seen in logs))
            await victim.kill()
            await fleet.start()
        await soon(reading, deadline=2 * DEADLINE)
        return logs

    with RedisServer() as redis:
        async with Fleet(redis.url, model=SMOLLM, device="cpu", threads=1, lease=2 * SECOND) as fleet:
            first = await fleet.start()
            assert "bfloat16 on the native" in first.log
            undisturbed = await run_jobs()
            taken_over = await run_jobs(victim=first)

    for logs in zip(taken_over, undisturbed, strict=True):
        assert logs[0][0].worker == first.id != logs[0][-1].worker
        ours, expected = ([(token.token_id, token.text, token.log_prob) for token in log] for log in logs)
        assert ours == expected
    jsonschema.validate(json.loads("".join(token.text for token in taken_over[1])), WORDS)
