"""The engine inside a worker process, against callers who could hurt it."""

import asyncio

from harness.fleet import Fleet
from harness.schemas import optional_properties
from harness.tiny_models import make_model, save_model
from harness.waiting import soon


async def test_plain_model_gets_one_slot_and_outlives_a_heavy_grammar(redis, tmp_path):
    folder = save_model(make_model("BloomForCausalLM"), tmp_path)
    async with Fleet(redis.url, model=folder, device="cpu", threads=1) as fleet:
        worker = await fleet.start()
        assert "with 1 slots" in worker.log
        grammars = {"type": "json", "value": optional_properties()}, {"type": "regex", "value": "yes|no"}
        replies = [await fleet.submit("Well?", grammar=grammar) for grammar in grammars]
        logs = await soon(asyncio.gather(*map(read, replies)))
    refusal, answer = (events[-1] for events in logs)
    assert (refusal.code, refusal.field, "1 s of CPU time" in refusal.error) == (
        "invalid_request",
        "grammar",
        True,
    )
    assert (answer.text in ("yes", "no"), answer.worker) == (True, worker.id)


async def read(reply):
    return [event async for event in reply]
