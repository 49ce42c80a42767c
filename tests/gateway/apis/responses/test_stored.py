"""How long stored responses last, what a chain of them takes of Redis, and what deleting one leaves."""

import pytest

from harness.redis_servers import RedisServer
from harness.waiting import DEADLINE, until
from tests.gateway.rig import MODEL, Rig, bearer, key
from tests.support.responses import output_text
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.gateway.service import ReplyService
from worker.queue.layout import Queue

URL = "/v1/responses"
PREFIX = Queue.of_model(MODEL).prefix
BRIEFLY = 0.2
DAY = 86400


async def turn(rig, text, previous=None, answer="Yes", **fields):
    """The id of a new response, and the chat that its model was given."""
    body = {"model": MODEL, "input": text, "previous_response_id": previous, **fields}
    response, request = await rig.answered(URL, body, answer)
    return response.json["id"], [message.content for message in request.input]


async def refusal(rig, **fields):
    answer = await rig.ask("POST", URL, {"model": MODEL, "input": "Hi", **fields})
    return answer.status, answer.json["error"]["code"]


async def keep_replies_for(rig, retention):
    await rig.worker.__aexit__(None, None, None)
    worker = RedisCoordinator(rig.redis.url, model=MODEL, retention=retention, lease=DEADLINE, concurrency=8)
    rig.worker = await rig._stack.enter_async_context(worker)
    await until(lambda: rig.redis.call("HGET", PREFIX + "state", "retention") == f"{retention * 1000:.0f}")


def keys(rig, kind):
    return rig.redis.call("KEYS", f"*:{kind}:*")


def memory_of(rig, *kinds):
    """The exact bytes of these keys. By default Redis estimates them from a sample of their fields."""
    names = [name for kind in kinds for name in keys(rig, kind)]
    return sum(rig.redis.call("MEMORY", "USAGE", name, "SAMPLES", 0) for name in names)


def charged(rig):
    return int(rig.redis.call("HGET", PREFIX + "charges", "total") or 0)


async def test_a_response_expires_with_its_reply_and_leaves_nothing(rig):
    await keep_replies_for(rig, BRIEFLY)
    first, _ = await turn(rig, "One")
    await until(lambda: not keys(rig, "reply") + keys(rig, "turn") and not charged(rig))
    assert (await rig.ask("GET", f"{URL}/{first}")).status == 404
    assert await refusal(rig, previous_response_id=first) == (400, "previous_response_not_found")
    assert await refusal(rig, input=[{"id": first.replace("resp", "msg") + "_0"}]) == (404, "item_not_found")


async def test_by_the_setting_a_response_outlives_its_log_and_stays_charged(rig):
    await keep_replies_for(rig, BRIEFLY)
    await rig.new_gateway(response_retention=DAY)
    asking, job = await rig.begin(URL, {"model": MODEL, "input": "Unread", "background": True})
    await job.say("Late")
    await job.end()
    first, _ = await turn(rig, "x" * 10_000, answer="y" * 10_000)
    # Nobody has seen the background response end, so its log is all that there is of it.
    await until(lambda: keys(rig, "log") == [f"{PREFIX}log:{job.id}"])
    assert output_text((await rig.ask("GET", f"{URL}/{(await asking).json['id']}")).json) == "Late"
    await until(lambda: not keys(rig, "log"))

    assert output_text((await rig.ask("GET", f"{URL}/{first}")).json) == "y" * 10_000
    assert "expired" in (await rig.ask("GET", f"{URL}/{first}?stream=true")).json["error"]["message"]
    assert (await turn(rig, "Two", first))[1] == ["x" * 10_000, "y" * 10_000, "Two"]
    assert charged(rig) >= memory_of(rig, "reply", "turn") > 30_000
    assert rig.redis.call("TTL", PREFIX + "charges") >= DAY


async def test_a_follow_up_renews_its_thread_and_a_reference_its_response(rig):
    first, _ = await turn(rig, "One")
    second, _ = await turn(rig, "Two", first)
    aged = keys(rig, "reply") + keys(rig, "turn")
    for name in aged:
        rig.redis.call("EXPIRE", name, 600)
    await turn(rig, [{"id": second.replace("resp", "msg") + "_0"}], second)
    [unused] = [name for name in aged if rig.redis.call("TTL", name) <= 600]
    assert unused.endswith(first[-32:])


@pytest.mark.parametrize("fate", ["expires", "is deleted"])
async def test_a_chain_goes_on_when_an_earlier_link_is_gone(rig, fate):
    first, _ = await turn(rig, "One", answer="1", instructions="Once")
    second, _ = await turn(rig, "Two", first, answer="2")
    if fate == "expires":
        rig.redis.call("DEL", *rig.redis.call("KEYS", f"*-{first[-32:]}"))
    else:
        assert (await rig.ask("DELETE", f"{URL}/{first}")).json["deleted"]
    assert await refusal(rig, previous_response_id=first) == (400, "previous_response_not_found")
    assert (await turn(rig, "Three", second))[1] == ["One", "1", "Two", "2", "Three"]


async def test_a_chain_that_redis_has_lost_a_turn_of_is_not_continued(rig):
    first, _ = await turn(rig, "One")
    [lost] = keys(rig, "turn")
    second, _ = await turn(rig, "Two", first)
    rig.redis.call("DEL", lost)
    assert await refusal(rig, previous_response_id=second) == (400, "previous_response_not_found")


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)])
async def test_deleting_all_of_a_branched_chain_in_any_order_leaves_nothing(rig, order):
    root, _ = await turn(rig, "Root")
    left, _ = await turn(rig, "Left", root)
    right, chat = await turn(rig, "Right", root)
    leaf, _ = await turn(rig, "Leaf", left)
    assert chat == ["Root", "Yes", "Right"]
    assert await refusal(rig, previous_response_id=leaf, temperature=-1) == (400, "invalid_request")
    for number in order:
        assert (await rig.ask("DELETE", f"{URL}/{[root, left, right, leaf][number]}")).status == 200
    assert (keys(rig, "turn"), keys(rig, "reply"), keys(rig, "log"), charged(rig)) == ([], [], [], 0)


async def test_a_chain_over_two_models_takes_linear_memory_and_a_fixed_number_of_scripts(rig):
    workers = {MODEL: rig.worker, "other": await rig.new_worker("other")}
    previous, sizes, reads = None, [], []
    for number in range(12):
        model = list(workers)[number % 2]
        rig.worker = workers[model]
        with pytest.MonkeyPatch.context() as patch:
            calls = count_calls(patch)
            previous, chat = await turn(rig, "x" * 20_000, previous, model=model)
        assert len(chat) == 2 * number + 1
        sizes.append(memory_of(rig, "reply", "log", "turn"))
        reads.append(len(calls))
    assert sizes[-1] < 1.1 * 12 * sizes[0]
    assert reads[-1] == reads[1] > 0


def count_calls(patch):
    calls, real = [], ReplyService.on_kept
    patch.setattr(ReplyService, "on_kept", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


async def test_a_chain_larger_than_a_body_is_an_overflow_and_so_are_many_references(rig):
    await rig.new_gateway(max_body=50_000)
    first, _ = await turn(rig, "x" * 20_000, answer="y" * 20_000)
    assert await refusal(rig, input="z" * 20_000, previous_response_id=first) == (
        400,
        "context_length_exceeded",
    )
    assert await refusal(rig, input=[{"id": first.replace("resp", "msg") + "_0"}] * 3) == (
        413,
        "body_too_large",
    )


async def test_without_store_a_response_can_go_on_from_another_but_none_from_it(rig):
    first, _ = await turn(rig, "One")
    second, chat = await turn(rig, "Two", first, store=False)
    assert (chat, len(keys(rig, "turn"))) == (["One", "Yes", "Two"], 1)
    assert (await rig.ask("GET", f"{URL}/{second}")).status == 404
    polled, _ = await turn(rig, "Three", store=False, background=True)
    assert output_text((await rig.ask("GET", f"{URL}/{polled}")).json) == "Yes"
    for unstored in (second, polled):
        assert await refusal(rig, previous_response_id=unstored) == (400, "previous_response_not_found")


async def test_stored_responses_fill_only_their_tenants_share():
    hog, other = key("hog"), key("other")
    body = {"model": MODEL, "input": "x" * 500_000, "background": True}
    with RedisServer("maxmemory 12mb") as redis:
        async with Rig(redis) as rig:
            await rig.new_gateway(keys=[hog, other], response_retention=DAY)

            async def store(api_key):
                answer = await rig.ask("POST", URL, body, headers=bearer(api_key))
                if answer.status == 200:
                    await (await rig.claim()).end()
                return answer

            answers = [await store(hog) for _ in range(20)]
            assert [answers[5].status, answers[-1].status] == [200, 429]
            assert "share of Redis's memory" in answers[-1].text
            assert (await store(other)).status == 200
            for answer in answers[:6]:
                await rig.ask("DELETE", f"{URL}/{answer.json['id']}", headers=bearer(hog))

            async def has_room():  # A gateway learns of freed memory with its next probe of Redis.
                return (await store(hog)).status == 200

            await until(has_room)
