"""The feed of finished replies over HTTP: at least once, at any gateway, and within the tenant."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from harness.waiting import soon, until
from tests.gateway.rig import CHAT, MODEL, bearer, key
from worker import Client
from worker.errors import BackendError
from worker.gateway.options import GatewayOptions
from worker.gateway.server import listen
from worker.queue import finished

ACME, OTHER = key("acme"), key("other", operator=True)


async def page(rig, api_key=None, **query):
    answer = await rig.ask("GET", "/v1/finished", params=query, headers=api_key and bearer(api_key))
    assert answer.status == 200, answer.text
    return answer.json


async def cancelled(rig, copies=1, model=MODEL, **arguments):
    replies = await rig.client.submit_copies("Hi", model=model, copies=copies, **arguments)
    for reply in replies:
        await rig.client.cancel(reply.id)
    return [reply.id for reply in replies]


def ids(page):
    return [reply["id"] for reply in page["data"]]


async def test_an_entry_is_the_reply_as_fetched_with_its_user_and_metadata(rig):
    about = {"user": "ada", "metadata": {"row": 7}}
    _, request = await rig.answered("/v1/replies", CHAT | about, "Hel", "lo")
    _, failing = await rig.begin("/v1/replies", CHAT)
    await failing.fail(BackendError("It broke."))
    await rig.until_idle()
    [stopped] = await cancelled(rig)

    entries = (await page(rig))["data"]
    fetched = (await rig.ask("GET", f"/v1/replies/{request.id}")).json
    only_fetched = {name: fetched[name] for name in ("events_url", "created", "last_event_id")}
    assert entries[0] | only_fetched == fetched | about
    assert [(entry["id"], entry["status"], entry["text"]) for entry in entries] == [
        (request.id, "completed", "Hello"),
        (failing.id, "failed", ""),
        (stopped, "cancelled", ""),
    ]


async def test_replies_come_again_at_any_gateway_until_the_backend_moves_its_cursor(rig):
    done = await cancelled(rig, 3)
    first = await page(rig, limit=2)
    await rig.new_gateway()
    assert ids(first) == ids(await page(rig, limit=2)) == done[:2]
    second = await page(rig, after=first["cursor"])
    assert (first["has_more"], ids(second), second["has_more"]) == (True, done[2:], False)
    assert await page(rig, after=second["cursor"]) == second | {"data": []}


async def test_a_tenant_gets_only_its_own_however_many_lie_before_them(rig, monkeypatch):
    monkeypatch.setattr(finished, "MAX_SCANNED_REPLIES", 4)
    monkeypatch.setattr("worker.gateway.apis.replies.finished.MIN_SEARCH_SECONDS", 3600)
    others, own = await cancelled(rig, 10, tenant="other"), await cancelled(rig, tenant="acme")
    assert ids(await page(rig)) == []
    await rig.new_gateway(keys=[ACME, OTHER])
    theirs = await page(rig, OTHER)
    assert ids(theirs) == others[:4]
    assert ids(await page(rig, ACME)) == ids(await page(rig, ACME, after=theirs["cursor"])) == own
    assert (await rig.ask("GET", "/v1/finished")).status == 401


async def test_a_request_waits_for_a_reply_even_of_a_model_that_is_new(rig):
    await cancelled(rig)
    waiting = rig.start(page(rig, after=(await page(rig))["cursor"], wait=60))
    done = await cancelled(rig, model="never/served")
    assert ids(await soon(waiting)) == done


async def test_readers_of_the_feed_hold_up_no_submission(rig, monkeypatch):
    searches = []

    async def search_for_ever(*arguments, **options):
        searches.append(arguments)
        await asyncio.Event().wait()

    monkeypatch.setattr(Client, "finished_page", search_for_ever)
    monkeypatch.setattr("worker.gateway.service.MAX_CALLS_AT_ONCE", 1)
    await rig.new_gateway()
    rig.start(page(rig))
    await until(lambda: searches)
    assert (await soon(rig.ask("POST", "/v1/replies", CHAT))).status == 201


async def test_a_gateway_that_stops_answers_those_who_wait(rig):
    async with AsyncExitStack() as running:
        options = GatewayOptions(port=0, shutdown_timeout=3600)
        rig.url = (await running.enter_async_context(listen(rig.client, options))).url
        waiting = rig.start(page(rig, wait=60))
        await until(lambda: rig.redis.call("PUBSUB", "CHANNELS"))
        answer, _ = await soon(asyncio.gather(waiting, running.aclose()))
    assert ids(answer) == []


@pytest.mark.parametrize(
    "query",
    [{"after": "7"}, {"after": f"{'0' * 12}-{'9' * 30}-0"}, {"limit": 0}, {"wait": "nan"}, {"cursor": ""}],
)
async def test_a_bad_query_is_refused_by_name(rig, query):
    answer = await rig.ask("GET", "/v1/finished", params=query)
    assert (answer.status, [answer.json["error"]["param"]]) == (400, list(query))
