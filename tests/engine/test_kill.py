"""What the native kernel's fixed order of summation is for."""

import asyncio
import json
import re

import jsonschema

from harness.fleet import Fleet
from harness.models import SMOLLM
from harness.redis_servers import RedisServer
from harness.waiting import DEADLINE, SECOND, soon, until
from worker.protocol import TokenResponse

STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
WORDS = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 12, "maxItems": 12}
# A text that is in its third round, so that nearly every step of the reply has a draft.
ROUND = "north, south, east, west, up, down, left, right, in, out, over, under, near, far, high, low, "
COPYING = {"seed": 7, "temperature": 0.5, "presence_penalty": 0.2, "max_new_tokens": 72}
JOBS = [
    (STORY, {"seed": 7, "top_p": 0.95, "max_new_tokens": 48, "ignore_eos": True}),
    (STORY, {"seed": 7, "grammar": {"type": "json", "value": WORDS}}),
    (2 * ROUND + "north,", COPYING),
    (2 * ROUND + "north,", COPYING | {"stop": [" near"]}),
]


async def accepted_draft_tokens(worker):
    _, metrics = await worker.get("/metrics")
    return float(re.search(r"^chat_worker_accepted_draft_tokens_total (.*)", metrics, re.MULTILINE)[1])


async def test_seeded_bfloat16_replies_are_identical_with_drafts_without_them_and_after_kill_9(installed):
    async def read(reply, seen):
        async for event in reply:
            if isinstance(event, TokenResponse):
                seen.append(event)

    async def run_jobs(*, victim=None):
        replies, logs = [], [[] for _ in JOBS]
        for prompt, options in JOBS:
            tenant = "cut-draft" if victim and options is COPYING else "default"
            replies.append(await fleet.submit(prompt, tenant=tenant, **options))
        reading = asyncio.gather(*map(read, replies, logs))
        if victim:
            cut = int((await victim.says(r"Cut after (\d+) tokens, 2 into a step of"))[1])
            await until(lambda: len(logs[2]) == cut and all(len(seen) >= 4 for seen in logs))
            await victim.kill()
            successor = await fleet.start()
        await soon(reading, deadline=2 * DEADLINE)
        if victim:
            assert await accepted_draft_tokens(successor) > 0
            assert [token.worker for token in logs[2][cut - 1 : cut + 1]] == [victim.id, successor.id]
        return logs

    with RedisServer() as redis:
        async with Fleet(redis.url, model=SMOLLM, device="cpu", threads=1, lease=2 * SECOND) as fleet:
            plain = await fleet.start(backend_option="speculation=off")
            without_drafts = await run_jobs()
            assert await accepted_draft_tokens(plain) == 0
            await plain.kill()

            first = await fleet.start(tools="harness.cut_draft")
            assert "bfloat16 on the native" in first.log
            undisturbed = await run_jobs()
            assert await accepted_draft_tokens(first) > 40
            taken_over = await run_jobs(victim=first)

    for log in taken_over[:3]:
        assert log[0].worker == first.id != log[-1].worker
    for logs in zip(taken_over, undisturbed, without_drafts, strict=True):
        killed, drafted, expected = ([(it.token_id, it.text, it.log_prob) for it in log] for log in logs)
        assert killed == drafted == expected
    texts = ["".join(token.text for token in log) for log in taken_over]
    jsonschema.validate(json.loads(texts[1]), WORDS)
    assert ROUND in texts[2]
    assert texts[3].endswith("under,")
