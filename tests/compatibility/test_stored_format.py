"""What any release stored opens, whole, in this one. A dump is never rewritten."""

import json
from contextlib import aclosing

import pytest

from harness.processes import worker
from harness.redis_servers import RedisServer
from harness.waiting import soon
from tests.compatibility.dumps import FOLDER, HI, LOREM, SEED, every_kind_of_event, restore
from worker import Client
from worker.protocol import AttemptStarted, Usage
from worker.queue.layout import FORMAT


def test_this_format_has_a_dump():
    assert (FOLDER / f"{FORMAT}.json").is_file()


@pytest.fixture(params=sorted(FOLDER.glob("cw[0-9].json")), ids=lambda path: path.stem)
async def stored(request):
    content = json.loads(request.param.read_text())
    with RedisServer() as redis:
        restore(redis.url, content["keys"])
        async with Client(redis.url) as client:
            yield redis.url, client, content["replies"]


async def test_replies_that_had_ended_read_the_same(stored):
    _, client, ids = stored
    events = [event async for event in client.follow(ids["finished"])]
    assert events == [e for e in every_kind_of_event(ids["finished"]) if not isinstance(e, AttemptStarted)]
    assert (events[-1].text, events[-1].usage, events[-1].seed) == ("So. 42 🙂", Usage(9, 3), SEED)
    again = {"tenant": "acme", "user": "ada", "idempotency_key": "once", "metadata": {"name": "finished"}}
    assert (await client.submit(HI, model="model", seed=SEED, **again)).id == ids["finished"]

    async with aclosing(client.finished("archive", models=["model"])) as feed:
        finals = {(done := await soon(anext(feed))).metadata["name"]: done.final for _ in range(3)}
    assert finals["finished"] == events[-1]
    assert (finals["failed"].code, finals["cancelled"].finish_reason) == ("unsupported_option", "cancelled")
    assert finals["cancelled"].text


async def test_open_jobs_are_finished_by_todays_worker(stored):
    url, client, ids = stored
    assert await client.follow(ids["orphaned"]).snapshot()
    async with worker(coordinator=url, backend_option=["delay=0"], lease=1, **LOREM):
        undisturbed = await soon((await client.submit(HI, model="model", seed=SEED)).result())
        orphaned = await soon(client.follow(ids["orphaned"]).result())
        waiting = await soon(client.follow(ids["waiting"]).result())
    assert (orphaned.text, orphaned.usage) == (undisturbed.text, undisturbed.usage)
    assert (waiting.finish_reason, waiting.usage.completion_tokens) == ("length", 8)
