"""A request moves to another model while nothing of it has been shown and no tool has run."""

import pytest

from harness.gateway import HI, events_of
from harness.waiting import SECOND, soon, until
from tests.gateway.rig import CHAT, MODEL, bearer, key
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ContentFiltered,
    ContextOverflow,
)
from worker.gateway import fallback, metrics
from worker.gateway.body_room import SMALL_REQUEST_BYTES
from worker.protocol import ToolCall, ToolCallResponse
from worker.queue.layout import Queue

ROUTE, SPARE = "/v1/chat/completions", "spare"
BOUND = {
    ROUTE: CHAT,
    "/v1/completions": {"model": MODEL, "prompt": "Hi"},
    "/v1/responses": {"model": MODEL, "input": "Hi"},
    "/v1/messages": CHAT | {"max_tokens": 9},
}


@pytest.fixture
async def spare(rig):
    await rig.new_gateway(fallback={MODEL: SPARE}, model=MODEL)
    return await rig.new_worker(SPARE)


async def answer_by(rig, worker, asking):
    script = await rig.claim(worker)
    await script.say("From the spare")
    await script.end()
    answer = await soon(asking)
    assert answer.status == 200, answer.text
    return answer, script


def models_in(answer):
    if answer.headers["Content-Type"].startswith("application/json"):
        return {answer.json["model"]}
    objects = (it.get("response") or it.get("message") or it for it in answer.events if it != "[DONE]")
    return {it["model"] for it in objects if "model" in it}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BOUND)
async def test_every_api_names_the_model_that_answered(rig, spare, route, stream):
    asking, first = await rig.begin(route, BOUND[route] | {"stream": stream})
    await first.fail(BackendUnavailable("It is gone."))
    answer, second = await answer_by(rig, spare, asking)
    assert models_in(answer) == {SPARE}
    assert (answer.headers["X-Model"], answer.headers["X-Reply-Id"]) == (SPARE, second.id)
    assert second.request.input == first.request.input
    assert "From the spare" in answer.text


async def test_a_stored_response_that_moved_can_be_fetched_and_continued(rig, spare):
    await rig.pause(rig.worker)
    asking = rig.start(rig.ask("POST", "/v1/responses", BOUND["/v1/responses"]))
    made = (await answer_by(rig, spare, asking))[0].json
    assert (await rig.ask("GET", f"/v1/responses/{made['id']}")).json["model"] == SPARE
    body = {"model": MODEL, "input": "More", "previous_response_id": made["id"]}
    _, script = await answer_by(rig, spare, rig.start(rig.ask("POST", "/v1/responses", body)))
    assert [message.content for message in script.request.input] == ["Hi", "From the spare", "More"]


@pytest.mark.parametrize("trouble", ["down", "no worker", "max_wait", "full", "overloaded", "broken"])
async def test_what_makes_a_request_move(rig, spare, trouble):
    body = CHAT
    if trouble == "down":
        await rig.pause(rig.worker)
    elif trouble == "no worker":
        await rig.new_gateway(fallback={"gone": "gone too", "gone too": SPARE, SPARE: "gone"})
        body = CHAT | {"model": "gone"}
    elif trouble == "max_wait":
        await rig.new_gateway(fallback={MODEL: SPARE}, max_wait=2 * SECOND)
    elif trouble == "full":
        await rig.new_gateway(fallback={MODEL: SPARE}, client={"max_waiting": 1})
        await rig.client.submit(HI, model=MODEL)
    asking = rig.start(rig.ask("POST", ROUTE, body))
    if trouble in ("overloaded", "broken"):
        error = BackendOverloaded("Busy.") if trouble == "overloaded" else BackendError("It failed.")
        await (await rig.claim()).fail(error)
    assert (await answer_by(rig, spare, asking))[0].json["model"] == SPARE


@pytest.mark.parametrize("trouble", ["down", "broken"])
async def test_requests_move_between_models_with_partitions(rig, trouble):
    first, second = [await rig.new_worker(name, partitions=4) for name in ("first", "second")]
    await rig.new_gateway(fallback={"first": "second"})
    if trouble == "down":
        await rig.pause(first)
    queues = set()
    for _ in range(8):
        asking = rig.start(rig.ask("POST", ROUTE, CHAT | {"model": "first"}))
        if trouble == "broken":
            await (await rig.claim(first)).fail(BackendError("It failed."))
        answer, script = await answer_by(rig, second, asking)
        assert (answer.json["model"], answer.headers["X-Reply-Id"]) == ("second", script.id)
        queues.add(Queue.of_reply(script.id))
    assert len(queues) > 1
    assert (await rig.open_jobs("first"), await rig.open_jobs("second")) == (0, 0)


@pytest.mark.parametrize("route", BOUND)
async def test_a_response_that_is_not_streamed_has_shown_nothing_until_its_end(rig, spare, route):
    asking, first = await rig.begin(route, BOUND[route])
    await first.say("Half of an ans")
    await first.fail(BackendUnavailable("Gone."))
    answer, _ = await answer_by(rig, spare, asking)
    assert models_in(answer) == {SPARE}
    assert "Half" not in answer.text


@pytest.mark.parametrize(
    ("more", "progress"),
    [
        ({"stream": True}, "text"),
        ({"stream": True, "n": 2}, "text of a copy"),
        ({"messages": [{"role": "user", "content": "x" * SMALL_REQUEST_BYTES}]}, "text"),
        ({}, "call"),
        ({"n": 2}, "call of a copy"),
        ({}, "bad request"),
    ],
)
async def test_what_keeps_a_request_from_moving(rig, spare, more, progress):
    asking, first = await rig.begin(ROUTE, CHAT | more)
    script = await rig.claim() if "copy" in progress else first
    if "text" in progress:
        await script.say("Hel")
    elif "call" in progress:
        await script.send(ToolCallResponse, call=ToolCall(id="c", name="clock", arguments={}))
    error = ContextOverflow("Too long.") if progress == "bad request" else BackendUnavailable("Gone.")
    await first.fail(error)
    assert error.code in (await soon(asking)).text
    assert await rig.open_jobs(SPARE) == 0


async def test_a_move_is_counted_once_the_other_model_answers(rig, spare):
    def count():
        labels = {"model": MODEL, "to": SPARE}
        return metrics.REGISTRY.get_sample_value("chat_worker_gateway_fallbacks_total", labels) or 0

    before = count()
    await rig.pause(rig.worker)
    asking = rig.start(rig.ask("POST", ROUTE, CHAT))
    await (await rig.claim(spare)).fail(BackendError("It failed."))
    assert ((await soon(asking)).status, count()) == (503, before)
    await answer_by(rig, spare, rig.start(rig.ask("POST", ROUTE, CHAT)))
    assert count() == before + 1


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/messages/count_tokens", CHAT),
        ("/v1/completions", {"model": MODEL, "prompt": [1, 2]}),
        (ROUTE, CHAT | {"logit_bias": {"5": 1}}),
    ],
)
async def test_a_request_in_one_models_tokens_stays(rig, spare, route, body):
    await rig.pause(rig.worker)
    assert (await rig.ask("POST", route, body)).status in (503, 529)


async def test_a_key_never_gets_a_model_that_it_may_not_use(rig, spare):
    limited = key("limited", models=[MODEL])
    await rig.new_gateway(fallback={MODEL: SPARE}, keys=[limited])
    await rig.pause(rig.worker)
    assert (await rig.ask("POST", ROUTE, CHAT, headers=bearer(limited))).status == 503


@pytest.mark.parametrize("at_submit", [False, True])
async def test_a_fallback_that_cannot_take_the_request_leaves_the_first_error(rig, at_submit):
    await rig.new_gateway(fallback={MODEL: SPARE})
    spare = await rig.new_worker(SPARE)
    await rig.pause(rig.worker)
    asking = rig.start(rig.ask("POST", ROUTE, CHAT | {"plugins": ["absent"] if at_submit else []}))
    if not at_submit:
        await (await rig.claim(spare)).fail(ContextOverflow("Too long."))
    assert (await soon(asking)).json["error"]["code"] == (
        "unknown_tool" if at_submit else "backend_unavailable"
    )


async def test_a_fallback_that_has_written_something_ends_the_request_in_its_own_way(rig, spare):
    await rig.pause(rig.worker)
    asking = rig.start(rig.ask("POST", ROUTE, CHAT))
    script = await rig.claim(spare)
    await script.say("Hel")
    await script.fail(ContentFiltered())
    assert (await soon(asking)).json["choices"][0]["finish_reason"] == "content_filter"


@pytest.mark.parametrize("spent", [100, 99.999])
async def test_the_deadline_covers_both_models(rig, spare, monkeypatch, spent):
    """The spare never answers, so only what is left of the deadline can end the wait for it."""
    monkeypatch.setattr(fallback, "monotonic", iter([0, spent]).__next__)
    await rig.pause(rig.worker)
    assert (await soon(rig.ask("POST", ROUTE, CHAT | {"deadline": 100}))).status == 503


async def test_a_stream_is_kept_alive_while_it_may_still_move(rig, spare):
    await rig.new_gateway(fallback={MODEL: SPARE}, header_delay=0.01)
    async with await soon(rig.http.post(rig.url + ROUTE, json=CHAT | {"stream": True})) as response:
        await (await rig.claim()).fail(BackendUnavailable("Gone."))
        script = await rig.claim(spare)
        await script.say("Hello")
        await script.end()
        *chunks, done = [data async for _, data in events_of(response)]
    assert ({chunk["model"] for chunk in chunks}, done) == ({SPARE}, "[DONE]")


async def test_tgi_has_only_the_header_to_name_the_model_so_its_stream_waits(rig, spare):
    await rig.new_gateway(fallback={MODEL: SPARE}, model=MODEL, header_delay=0)
    asking, first = await rig.begin("/generate_stream", {"inputs": "Hi"})
    await first.fail(BackendUnavailable("Gone."))
    assert (await answer_by(rig, spare, asking))[0].headers["X-Model"] == SPARE


async def test_a_caller_who_leaves_while_it_may_still_move_cancels_its_reply(rig, spare):
    asking = rig.start(rig.ask("POST", ROUTE, CHAT))
    await until(rig.open_jobs)
    asking.cancel()
    await rig.until_idle()
    assert await rig.open_jobs(SPARE) == 0


async def test_a_reply_that_outlives_its_request_moves_only_as_it_is_created(rig, spare):
    async def model_of_new_reply(**headers):
        return (await rig.ask("POST", "/v1/replies", CHAT, headers=headers)).json["model"]

    assert await model_of_new_reply() == MODEL
    await rig.pause(rig.worker)
    assert await model_of_new_reply() == SPARE
    assert await model_of_new_reply(**{"Idempotency-Key": "k"}) == MODEL
    await rig.pause(spare)
    assert await model_of_new_reply() == MODEL
