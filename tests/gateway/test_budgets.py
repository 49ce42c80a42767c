"""A key's limits, through gateways in this process. The test plays the worker, with prompts of 3 tokens."""

import asyncio

import anthropic
import openai
import pytest

from harness.gateway import HI
from harness.waiting import DEADLINE, soon, until
from tests.gateway.peers import openai_client, text_generation
from tests.gateway.rig import CHAT, MODEL, bearer, key
from worker.errors import BackendError, BackendUnavailable, QueueUnavailable
from worker.gateway import accounts, meter
from worker.protocol import ApprovalRequest, PausedResponse, ToolCall
from worker.queue.ledger import Ledger

REPLIES, COMPLETIONS = "/v1/replies", "/v1/chat/completions"
TEN = CHAT | {"max_tokens": 10}
RESERVED = 52
"""For `TEN`: two bytes of text, the allowance for a template and a message, and the reply."""


class Holder:
    """Whoever has a key, at the rig's latest gateway."""

    def __init__(self, rig, api_key):
        self.rig, self.key, self.headers = rig, api_key, bearer(api_key)

    async def post(self, body=TEN, route=REPLIES, **headers):
        return await self.rig.ask("POST", route, body, headers=self.headers | headers)

    async def statuses(self, *bodies):
        return [(await self.post(body)).status for body in bodies]

    async def report(self, **query):
        return await self.rig.ask("GET", "/v1/usage", headers=self.headers, params=query)

    async def use(self, **query):
        """The day's requests, prompt tokens and completion tokens, and then the tokens that are reserved."""
        usage = (await self.report(**query)).json["usage"]
        day = usage["day"]
        return day["requests"], day["prompt_tokens"], day["completion_tokens"], usage["reserved_tokens"]


async def holder(rig, **limits):
    await rig.new_gateway(keys=[api_key := key("acme", **limits)])
    return Holder(rig, api_key)


async def finish(rig, tokens):
    job = await rig.claim()
    await job.say(*"x" * tokens)
    await job.end()
    await until(rig.client.follow(job.id).final)
    return job


@pytest.fixture
def no_sweeps(monkeypatch):
    monkeypatch.setattr(accounts, "SWEEP_INTERVAL", DEADLINE)


async def test_a_reservation_is_replaced_by_what_the_reply_used(rig, no_sweeps):
    acme = await holder(rig, tokens_per_minute=110, requests_per_minute=9)
    first = await acme.post()
    assert {name[12:]: value for name, value in first.headers.items() if name.startswith("X-RateLimit")} == {
        "Limit-Requests": "9",
        "Remaining-Requests": "8",
        "Reset-Requests": "1m0s",
        "Limit-Tokens": "110",
        "Remaining-Tokens": str(110 - RESERVED),
        "Reset-Tokens": "0s",
    }
    await rig.new_gateway(keys=[acme.key])
    assert await acme.statuses(TEN, TEN) == [201, 429]
    assert await acme.use() == (2, 0, 0, 2 * RESERVED)

    await finish(rig, 2)  # Nobody reads it, and the next request finds that out by itself.
    assert await acme.statuses(TEN, TEN) == [201, 429]
    assert await acme.use() == (3, 3, 2, 2 * RESERVED)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_each_sdk_raises_its_own_rate_limit_error(rig):
    acme = await holder(rig, requests_per_minute=1)
    await acme.post()
    async with (
        openai_client(rig.url, "async", acme.key.key) as client,
        anthropic.AsyncAnthropic(base_url=rig.url, api_key=acme.key.key, max_retries=0) as claude,
    ):
        for call, body, error in [
            (client.chat.completions.create, CHAT, openai.RateLimitError),
            (client.chat.completions.create, CHAT | {"stream": True}, openai.RateLimitError),
            (client.completions.create, {"model": MODEL, "prompt": "Hi"}, openai.RateLimitError),
            (client.responses.create, {"model": MODEL, "input": "Hi"}, openai.RateLimitError),
            (claude.messages.create, TEN, anthropic.RateLimitError),
            (claude.messages.create, TEN | {"stream": True}, anthropic.RateLimitError),
        ]:
            with pytest.raises(error, match="requests_per_minute is 1") as raised:
                await call(**body)
            headers, about = raised.value.response.headers, raised.value.response.json()["error"]
            assert (about["type"], about["code"]) == ("rate_limit_error", "rate_limit_exceeded")
            assert (headers["x-ratelimit-remaining-requests"], headers["x-should-retry"]) == ("0", "true")
            assert 1 < int(headers["retry-after"]) <= 60
    assert await rig.open_jobs() == 1
    assert rig.redis.keys("*turn:*") == []
    package = text_generation()
    with pytest.raises(package.errors.OverloadedError):
        await package.AsyncClient(rig.url, headers=acme.headers).generate("Hi")


async def test_every_api_and_model_draws_on_one_budget(rig):
    other = await rig.new_worker("other")
    acme = await holder(rig, tokens_per_day=10_000)
    for route, body in [
        (COMPLETIONS, CHAT | {"stream": True}),
        ("/v1/completions", {"model": MODEL, "prompt": "Hi"}),
        ("/v1/responses", {"model": MODEL, "input": "Hi"}),
        ("/v1/messages", TEN),
    ]:
        answer, _ = await rig.answered(route, body, "a", "b", headers=acme.headers)
        assert (answer.status, answer.headers["X-RateLimit-Limit-Tokens"]) == (200, "10000")
    await rig.answered("/v1/messages/count_tokens", CHAT, headers=acme.headers)
    await acme.post(CHAT | {"model": "other"})
    job = await rig.claim(other)
    await job.end()
    await until(rig.client.follow(job.id).final)
    assert await acme.use() == (6, 5 * 3, 4 * 2, 0)


async def test_the_next_request_is_told_exactly_what_is_left(rig, no_sweeps, monkeypatch):
    monkeypatch.setattr(meter, "_SETTLE_TIMEOUT", DEADLINE)
    acme = await holder(rig, tokens_per_minute=1000)
    answers = [(await rig.answered(COMPLETIONS, TEN, "a", headers=acme.headers))[0] for _ in range(3)]
    left = [int(it.headers["X-RateLimit-Remaining-Tokens"]) + RESERVED for it in answers]
    assert left == [1000, 996, 992]


async def test_a_small_budget_leaves_room_for_the_chat_template(rig):
    acme = await holder(rig, tokens_per_day=100)
    await acme.post(CHAT | {"max_tokens": 47})
    await finish(rig, 47)
    assert await acme.statuses(CHAT | {"max_tokens": 45}, CHAT | {"max_tokens": 8}) == [429, 201]


async def test_a_request_that_can_never_fit_is_not_to_be_retried(rig):
    acme = await holder(rig, tokens_per_minute=100)
    prompts = {"model": MODEL, "prompt": ["a", "b", "c"], "max_tokens": 40}
    for route, body in [
        (COMPLETIONS, CHAT | {"max_tokens": 101}),
        (COMPLETIONS, CHAT | {"max_tokens": 40, "n": 3}),
        ("/v1/completions", prompts),
    ]:
        answer = await soon(acme.post(body, route))
        assert (answer.status, answer.headers["X-Should-Retry"]) == (429, "false")
        assert "this request alone needs" in answer.text
    assert (await acme.use(), await rig.open_jobs()) == ((0, 0, 0, 0), 0)


async def test_copies_and_prompts_are_one_request_whose_replies_all_count(rig):
    acme = await holder(rig, tokens_per_day=10_000)
    asking = rig.start(acme.post({"model": MODEL, "prompt": ["a", "b"], "n": 2}, "/v1/completions"))
    for _ in range(4):
        await finish(rig, 2)
    used = (await asking).json["usage"]["completion_tokens"]
    assert await acme.use() == (1, 4 * 3, used, 0)


@pytest.mark.parametrize(
    ("limits", "asked", "given"),
    [
        ({"max_tokens": 7}, {}, 7),
        ({"max_tokens": 7}, {"max_tokens": 5}, 5),
        ({"max_tokens": 7}, {"max_tokens": 500}, 7),
        ({"max_tokens": 7}, {"max_new_tokens": "500"}, 7),
        ({"tokens_per_day": 10**6}, {}, 4096),
        ({"tokens_per_day": 10**6, "max_tokens": 9000}, {}, 9000),
        ({"tokens_per_day": 10**6, "per_user": {"tokens_per_minute": 400}}, {"user": "ann"}, 100),
    ],
)
async def test_no_reply_is_longer_than_its_key_allows(rig, limits, asked, given):
    await (await holder(rig, **limits)).post(CHAT | asked)
    assert (await rig.claim()).request.parameters.sampling_parameters.max_new_tokens == given


async def test_each_user_has_limits_of_its_own_within_the_keys(rig, no_sweeps):
    acme = await holder(rig, requests_per_minute=5, per_user={"max_open": 1, "requests_per_minute": 2})
    ann, bob = TEN | {"user": "ann"}, TEN | {"user": "Bøb :{}"}
    assert await acme.statuses(ann, bob) == [201, 201]
    assert (await acme.post(ann)).json["error"]["code"] == "too_many_open_replies"
    for _ in range(2):
        await finish(rig, 4)
    assert await acme.statuses(ann) == [201]
    await finish(rig, 1)
    as_anthropic = await acme.post(TEN | {"metadata": {"user_id": "ann"}}, "/v1/messages")
    assert "user's requests_per_minute is 2" in as_anthropic.text
    assert await acme.statuses(TEN, TEN, bob) == [201, 201, 429]

    assert await acme.use(user="ann") == (2, 6, 5, 0)
    assert await acme.use(user="nobody") == (0, 0, 0, 0)
    assert await acme.use() == (5, 9, 9, 0)
    assert (await acme.report(user="ann")).json["limits"]["max_open"] == 1


async def test_repeats_are_charged_once_and_get_through_a_spent_budget(rig):
    acme = await holder(rig, requests_per_minute=2, tokens_per_day=1000)
    once = {"Idempotency-Key": "turn-1"}
    answers = await asyncio.gather(*(acme.post(CHAT, **once) for _ in range(2)))
    await finish(rig, 4)
    answers.append(await acme.post(CHAT, **once))
    assert await acme.use() == (1, 3, 4, 0)

    assert await acme.statuses(TEN, TEN) == [201, 429]
    answers.append(await acme.post(CHAT, **once))
    assert {(it.status, it.json["id"]) for it in answers} == {(201, answers[0].json["id"])}
    assert (await acme.post(TEN, **once)).status == 409
    assert (await acme.post(TEN, **{"Idempotency-Key": "turn-2"})).status == 429
    assert await acme.use() == (2, 3, 4, RESERVED)


@pytest.mark.parametrize("limits", [{}, {"tokens_per_day": 1000}], ids=["no limits", "limited"])
@pytest.mark.parametrize("ending", ["cancel", "error", "delete", "end and delete", "disconnect"])
async def test_a_reply_pays_for_what_it_generated_however_it_ends(rig, no_sweeps, limits, ending):
    acme = await holder(rig, **limits)
    route = COMPLETIONS if ending == "disconnect" else REPLIES
    asking, job = await rig.begin(route, TEN, headers=acme.headers)
    await job.say("a", "b")
    assert await acme.use() == (1, 0, 0, RESERVED if limits else 0)
    match ending:
        case "cancel":
            await rig.client.cancel(job.id)
        case "error":
            await job.fail(BackendError())
        case "disconnect":
            asking.cancel()
        case "end and delete":
            await job.end()
            await rig.until_idle()
    if "delete" in ending:
        assert (await rig.ask("DELETE", f"{REPLIES}/{job.id}", headers=acme.headers)).status == 200
    await rig.until_idle()
    assert await acme.use() == (1, 3, 2, 0)


async def test_a_paused_reply_keeps_its_reservation_until_it_ends(rig):
    acme = await holder(rig, tokens_per_day=100_000)
    _, job = await rig.begin(REPLIES, TEN | {"plugins": ["clock"]}, headers=acme.headers)
    await job.say("a")
    running = await acme.use()
    await job.send(ApprovalRequest, call=ToolCall(id="call", name="clock"))
    await job.job.send(PausedResponse(request_id=job.id, timeout=86400, waits_for=(1,)))
    await job.job.release(force=True)

    async def is_paused():
        return (await rig.client.follow(job.id).info()).state == "paused"

    await until(is_paused)
    assert await acme.use() == running == (1, 0, 0, 5 * (RESERVED - 10 + 1024) + 10)
    await rig.client.cancel(job.id)
    assert await acme.use() == (1, 3, 1, 0)


async def test_a_request_that_falls_back_is_charged_once(rig, no_sweeps):
    spare = await rig.new_worker("spare")
    acme = Holder(rig, key("acme", requests_per_minute=1, tokens_per_minute=RESERVED))
    await rig.new_gateway(keys=[acme.key], fallback={MODEL: "spare"})
    asking, first = await rig.begin(COMPLETIONS, TEN, headers=acme.headers)
    await first.fail(BackendError())
    second = await rig.claim(spare)
    await second.say("a")
    await second.end()
    assert (await asking).json["model"] == "spare"
    assert await acme.use() == (1, 3, 1, 0)


@pytest.mark.parametrize(
    ("budget", "status", "use"), [(1000, 200, (1, 6, 3, 0)), (RESERVED, 503, (1, 3, 2, 0))]
)
async def test_what_a_model_wrote_before_a_move_is_paid_for(rig, no_sweeps, budget, status, use):
    spare = await rig.new_worker("spare")
    acme = Holder(rig, key("acme", requests_per_minute=1, tokens_per_day=budget))
    await rig.new_gateway(keys=[acme.key], fallback={MODEL: "spare"})
    asking, first = await rig.begin(COMPLETIONS, TEN, headers=acme.headers)
    await first.say("a", "b")
    await first.fail(BackendUnavailable())
    if status == 200:
        second = await rig.claim(spare)
        await second.say("a")
        await second.end()
    assert ((await soon(asking)).status, await acme.use()) == (status, use)


async def test_a_request_that_the_queue_refuses_costs_nothing(rig):
    acme = await holder(rig, tokens_per_day=100_000, max_open=1)
    assert await acme.statuses(TEN | {"plugins": ["unknown"]}, TEN, TEN) == [400, 201, 429]
    assert await acme.use() == (1, 0, 0, RESERVED)


async def test_a_key_without_limits_does_not_wait_for_the_ledger(rig, monkeypatch):
    reserve, may_reserve = Ledger.reserve, asyncio.Event()

    async def held_up(*arguments, **options):
        await may_reserve.wait()
        return await reserve(*arguments, **options)

    monkeypatch.setattr(Ledger, "reserve", held_up)
    acme = await holder(rig)
    answer, _ = await rig.answered(COMPLETIONS, CHAT, "a", headers=acme.headers)
    assert answer.status == 200
    assert not any(name.startswith("X-RateLimit") for name in answer.headers)
    may_reserve.set()

    async def is_recorded():
        return await acme.use() == (1, 3, 1, 0)

    await until(is_recorded)


async def test_a_ledger_that_is_away_stops_only_the_keys_with_limits(rig, monkeypatch):
    async def away(*arguments, **options):
        raise QueueUnavailable

    acme, rival = Holder(rig, key("acme", tokens_per_day=1000)), Holder(rig, key("rival"))
    await rig.new_gateway(keys=[acme.key, rival.key])
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "_run", away)
        answers = await asyncio.gather(*(who.post() for who in [acme, rival] * 20))
        assert [answer.status for answer in answers] == [503, 201] * 20
    assert await acme.statuses(TEN) == [201]
    assert await acme.use() == (1, 0, 0, RESERVED)

    async def is_recorded():
        return await rival.use() == (20, 0, 0, 0)

    await until(is_recorded)


async def test_usage_shows_a_key_its_own_figures_and_limits(rig):
    assert (await rig.ask("GET", "/v1/usage")).json["usage"] is None
    limited, plain = key("acme", tokens_per_day=500, models=[MODEL]), key("rival")
    await rig.new_gateway(keys=[limited, plain])
    acme, rival = Holder(rig, limited), Holder(rig, plain)
    await rig.answered(COMPLETIONS, {"messages": HI}, "a", "b", headers=acme.headers)

    used = {"requests": 1, "prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
    unset = dict.fromkeys(["requests_per_minute", "tokens_per_minute", "max_open", "max_tokens", "per_user"])
    assert (await acme.report()).json == {
        "object": "usage",
        "tenant": "acme",
        "user": None,
        "limits": unset | {"tokens_per_day": 500, "models": [MODEL]},
        "usage": {"minute": used, "day": used, "open_replies": 0, "reserved_tokens": 0},
    }
    assert await rival.use() == (0, 0, 0, 0)
    assert [(await acme.report(**query)).status for query in ({"user": "ann"}, {"usr": "ann"})] == [400, 400]
