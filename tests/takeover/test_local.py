"""Worker processes that run the real model are frozen, drained and killed."""

import asyncio
import signal

import pytest

from harness.fleet import Fleet
from harness.models import SMOLLM
from harness.waiting import DEADLINE, SECOND, soon, until
from tests.support.queues import text_of
from worker.protocol import Final

STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
GREEDY = {"do_sample": False, "max_new_tokens": 40, "ignore_eos": True}
SEEDED = GREEDY | {
    "do_sample": True,
    "seed": 7,
    "temperature": 0.9,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.5,
}


async def read(reply):
    return [event async for event in reply]


async def read_all(replies):
    return await soon(asyncio.gather(*map(read, replies)), deadline=4 * DEADLINE)


def assert_same(events, undisturbed):
    (*tokens, final), (*expected, ending) = events, undisturbed
    assert [(token.token_id, token.text) for token in tokens] == [
        (token.token_id, token.text) for token in expected
    ]
    assert [token.log_prob for token in tokens] == pytest.approx(
        [token.log_prob for token in expected], abs=1e-3
    )
    assert (final.text, final.finish_reason, final.usage) == (ending.text, ending.finish_reason, ending.usage)


async def freeze_in_mid_reply(process, replies):
    """Stop the process at a moment when the last tokens of the last two replies show nothing.

    Returns false if that chance has passed, or if another worker got one of the replies.
    """
    while True:
        process.signal(signal.SIGSTOP)
        logs = [await reply.snapshot() for reply in replies]
        is_spoiled = any(isinstance(it, Final) or it.worker != process.id for log in logs for it in log)
        if not is_spoiled and all(logs) and all(len(log) > 4 and not log[-1].text for log in logs[2:]):
            return True
        process.signal(signal.SIGCONT)
        if is_spoiled:
            return False
        await asyncio.sleep(0.02)


@pytest.mark.timeout(900)
async def test_greedy_and_seeded_replies_equal_an_undisturbed_run(redis):
    """One test for all three faults, because each worker takes seconds to load."""
    settings = {"model": SMOLLM, "dtype": "float32", "device": "cpu", "threads": 1, "kv_memory": 2**28}
    async with Fleet(redis.url, lease=3 * SECOND, drain_timeout=0.05, **settings) as fleet:
        first, second, third = await asyncio.gather(*(fleet.start() for _ in range(3)))
        story = text_of(await read(await fleet.submit(STORY, **GREEDY)))
        jobs = [
            (STORY, GREEDY),
            (STORY, SEEDED),
            (STORY, GREEDY | {"stop": [story[5:-10]]}),  # nearly all of it is held back, and then dropped
            ("🦩🪼" * 8, GREEDY),  # each character takes several tokens
        ]

        async def submit_to(worker):
            others = {first, second, third} - {worker}
            for other in others:
                other.signal(signal.SIGSTOP)
            replies = [await fleet.submit(input, **options) for input, options in jobs]
            await until(lambda: none_waits(fleet))
            for other in others:
                other.signal(signal.SIGCONT)
            return replies

        async def caught_on(worker):
            while not await freeze_in_mid_reply(worker, replies := await submit_to(worker)):
                for reply in replies:
                    await fleet.client.cancel(reply.id)
            return replies

        undisturbed = await read_all([await fleet.submit(input, **options) for input, options in jobs])
        assert undisturbed[2][-1].finish_reason == "stop_sequence"
        assert "🪼" in undisturbed[3][-1].text

        for fault, victim in ((signal.SIGSTOP, first), (signal.SIGTERM, first), (signal.SIGKILL, second)):
            replies = await soon(caught_on(victim), deadline=4 * DEADLINE)
            reading = asyncio.create_task(read_all(replies))
            victim.signal(fault)
            if fault is signal.SIGTERM:
                victim.signal(signal.SIGCONT)
                assert await victim.wait() == 0
            for events, expected in zip(await reading, undisturbed, strict=True):
                assert_same(events, expected)
                assert events[0].worker == victim.id != events[-1].worker
            victim.signal(signal.SIGCONT)


async def none_waits(fleet):
    return (await fleet.status()).waiting == 0
