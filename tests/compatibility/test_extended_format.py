"""What was stored with the features since the first release opens whole. The dump is never rewritten."""

from contextlib import asynccontextmanager

import pytest

from harness.redis_servers import RedisServer
from harness.waiting import soon, until
from tests.compatibility.dumps import restore
from tests.compatibility.extended_dump import COPIES, KEY, PARTITIONED, SECRETS, SEED, load
from tests.gateway.rig import MODEL, Rig, bearer
from tests.support.approvals import Bank, chat, pause_of, serving
from tests.support.queues import claim
from tests.support.responses import output_text
from worker import Client
from worker.coordinators.redis.partitioned import PartitionedCoordinator
from worker.errors import DecisionConflict
from worker.queue.layout import Queue


@asynccontextmanager
async def restored(age=0):
    content = load(age)
    with RedisServer() as redis:
        restore(redis.url, content["keys"])
        async with Rig(redis) as rig:
            await rig.new_gateway(keys=[KEY])
            yield rig, content["told"]


async def ask(rig, route, body=None):
    answer = await rig.ask("POST" if body else "GET", route, body, headers=bearer(KEY))
    assert answer.status == 200, answer.text
    return answer.json


async def test_a_stored_response_is_fetched_and_continued():
    async with restored() as (rig, told):
        route = f"/v1/responses/{told['response']['id']}"
        # The time of its end is Redis's, and has moved with the dump.
        assert await ask(rig, route) | {"completed_at": 0} == told["response"] | {"completed_at": 0}
        assert await ask(rig, f"{route}/input_items") == told["input_items"]
        async with serving(rig.redis, Bank()):
            body = {"model": MODEL, "input": chat(), "previous_response_id": told["response"]["id"]}
            follow_up = await ask(rig, "/v1/responses", body)
        assert output_text(follow_up) == "Nothing to do."
        items = (await ask(rig, f"/v1/responses/{follow_up['id']}/input_items"))["data"]
        assert {"balance 1 done", "balance 2 done"} <= {item.get("output") for item in items}


async def test_paused_replies_go_on_with_their_decisions_and_secrets_and_settle_their_reservations():
    class WatchedBank(Bank):
        async def select(self, request):
            secrets.append(dict(request.secrets))
            return await super().select(request)

    secrets, bank = [], WatchedBank()
    async with restored() as (rig, told):
        usage, before = (await ask(rig, "/v1/usage"))["usage"], told["usage"]
        assert [usage[name] for name in ("day", "open_replies", "reserved_tokens")] == [
            before[name] for name in ("day", "open_replies", "reserved_tokens")
        ]
        client, paused = rig.client, rig.client.follow(told["paused"])
        refund, question = await paused.pending()
        assert ((await paused.info()).state, question.question) == ("paused", "To whom?")
        [decision] = [event for event in await paused.snapshot() if event.type == "decision"]
        with pytest.raises(DecisionConflict):
            await client.deny(paused.id, decision.call_id)

        await client.deny(paused.id, refund.call_id)
        await client.answer(paused.id, question.call_id, "Ada")
        async with serving(rig.redis, bank):
            await pause_of(paused, 3)
            await client.answer(paused.id, question.call_id, True)
            finals = [await soon(client.follow(told[name]).result()) for name in ("paused", "decided")]
        assert finals[0].text.startswith("refund 30 done | Error: The user denied")
        assert sorted(bank.runs) == [("refund", 60), ("transfer", 5, "Ada", True)]
        assert secrets == [SECRETS] * 3

        async def settled():
            usage = (await ask(rig, "/v1/usage"))["usage"]
            return not usage["open_replies"] and usage

        usage, used = await until(settled), sum(final.usage.completion_tokens for final in finals)
        assert usage["day"]["completion_tokens"] == before["day"]["completion_tokens"] + used
        assert usage["reserved_tokens"] == 0


async def test_the_jobs_of_every_partition_are_claimed_as_they_were_submitted():
    async with restored() as (rig, told):
        ids = {told["turn"], told["with_parts"], *told["copies"], *told["hurried"]}
        [status] = await rig.client.status([PARTITIONED["model"]])
        assert (status.waiting, len(set(map(Queue.of_reply, ids)))) == (len(ids), PARTITIONED["partitions"])
        async with PartitionedCoordinator(rig.redis.url, **PARTITIONED) as worker:
            jobs = {job.request.id: job for job in [await claim(worker) for _ in ids]}
    assert jobs.keys() == ids
    assert jobs[told["turn"]].route.name == told["conversation"]
    request = jobs[told["with_parts"]].request
    assert [message.model_dump(exclude_defaults=True) for message in request.input] == told["messages"]
    assert request.parameters.reasoning_effort == "low"
    copies = [jobs[each].request for each in told["copies"]]
    assert [(it.input, it.parameters.seed) for it in copies] == [("Hi", SEED + n) for n in range(COPIES)]


async def test_its_time_limits_still_run_out():
    content = load(age=2 * 86400)
    told = content["told"]
    with RedisServer() as redis:
        restore(redis.url, content["keys"])
        async with Client(redis.url) as client:
            assert {(await client.follow(it).final()).code for it in told["hurried"]} == {"max_wait_exceeded"}
            async with serving(redis, Bank()):
                final = await soon(client.follow(told["paused"]).result())
    assert final.text.count("did not respond in time") == 2
