"""What the native kernel's fixed order of summation is for."""

import asyncio

from tests.support.models import SMOLLM
from tests.support.redis_servers import RedisServer
from tests.support.waiting import DEADLINE, SECOND, soon
from tests.takeover.fleet import Fleet
from worker.protocol import TokenResponse

STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]


async def test_seeded_bfloat16_reply_is_identical_after_kill_9(installed):
    """One reply is free text, and the other is JSON under a grammar."""

    async def both(**options):
        free, constrained = (
            {"max_new_tokens": 64, "ignore_eos": True},
            {"grammar": {"type": "json", "value": LIST}},
        )
        return await asyncio.gather(tokens(free, **options), tokens(constrained, **options))

    async def tokens(parameters, *, kill_after=None):
        seen = []
        async for event in await fleet.submit(STORY, seed=7, top_p=0.95, **parameters):
            if isinstance(event, TokenResponse):
                seen.append(event)
                if len(seen) == kill_after:
                    await fleet.author_of(event).kill()
        return seen

    with RedisServer() as redis:
        async with Fleet(redis.url, model=SMOLLM, device="cpu", threads=1, lease=2 * SECOND) as fleet:
            workers = await asyncio.gather(fleet.start(), fleet.start())
            assert all("bfloat16 on the native" in worker.log for worker in workers)
            undisturbed = await soon(tokens(), deadline=2 * DEADLINE)
            taken_over = await soon(tokens(kill_after=8), deadline=2 * DEADLINE)

    assert taken_over[0].worker != taken_over[-1].worker
    ours, expected = ([(t.token_id, t.text, t.log_prob) for t in each] for each in (taken_over, undisturbed))
    assert ours == expected
