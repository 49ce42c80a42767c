"""Deciding about a paused reply over HTTP, with a whole worker in this process."""

import pytest

from harness.waiting import soon
from tests.gateway.rig import MODEL, bearer, key
from tests.gateway.test_openapi import check
from tests.support.approvals import AMOUNT, TOOLS, Bank, chat, pause_of, serving

ACME, OTHER = key("acme"), key("other")


@pytest.fixture
async def bank(rig):
    async with serving(rig.redis, bank := Bank()):
        yield bank


async def paused(rig, *calls, **options):
    """A paused reply as GET gives it, and the address of each pending call."""
    body = {"model": MODEL, "messages": chat(*calls), "plugins": TOOLS}
    reply_id = (await rig.ask("POST", "/v1/replies", body, **options)).json["id"]
    await pause_of(rig.client.follow(reply_id))
    reply = (await rig.ask("GET", f"/v1/replies/{reply_id}", **options)).json
    return reply, *(f"/v1/replies/{reply_id}/calls/{it['call_id']}" for it in reply["pending"])


async def test_a_paused_reply_lists_what_is_pending_and_takes_each_kind_of_decision(rig, bank):
    document = (await rig.ask("GET", "/openapi.json")).json
    reply, first, second, third = await paused(rig, "refund 1", "refund 2", "transfer 3")
    approval, _, question = reply["pending"]
    assert reply["status"] == "paused"
    assert (approval["type"], approval["schema"]) == ("approval_request", AMOUNT)
    assert approval["call"] == {"id": approval["call_id"], "name": "refund", "arguments": {"amount": 1}}
    assert (question["type"], question["question"]) == ("input_request", "To whom?")

    answer = await rig.ask("POST", first, {"approve": True, "arguments": {"amount": 10}})
    check(document, "post", "/v1/replies/{id}/calls/{call_id}", answer)
    assert answer.json["pending"] == reply["pending"][1:]
    await pause_of(rig.client.follow(reply["id"]), 2)
    await rig.ask("POST", second, {"approve": False, "reason": "Too much"})
    await pause_of(rig.client.follow(reply["id"]), 3)
    await rig.ask("POST", third, {"answer": "Ada", "event_id": question["event_id"]})
    await pause_of(rig.client.follow(reply["id"]), 4)
    await rig.ask("POST", third, {"answer": False})

    stream = await rig.ask("GET", reply["events_url"])
    check(document, "get", "/v1/replies/{id}/events", stream)
    assert "first note" not in stream.text
    outcomes = [event["outcome"] for event in stream.events if event["type"] == "decision"]
    assert outcomes == ["approved", "denied", "answered", "answered"]
    assert "Their reason: Too much" in stream.events[-1]["text"]
    assert bank.runs == [("refund", 10), ("transfer", 3, "Ada", False)]


async def test_a_repeat_is_harmless_and_a_conflict_or_a_late_decision_is_409(rig, bank):
    reply, first, second = await paused(rig, "refund 1", "refund 2")
    assert [(await rig.ask("POST", first, {"approve": True})).status for _ in range(2)] == [200, 200]
    await pause_of(rig.client.follow(reply["id"]), 2)
    await rig.ask("POST", f"/v1/replies/{reply['id']}/cancel")
    for route, approve, code in [(first, False, "decision_conflict"), (second, True, "reply_ended")]:
        answer = await rig.ask("POST", route, {"approve": approve})
        assert (answer.status, answer.json["error"]["code"]) == (409, code)
    assert (await rig.ask("POST", first, {"approve": True})).json["status"] == "cancelled"
    assert bank.runs == [("refund", 1)]


async def test_a_bad_body_or_an_unknown_call_changes_nothing(rig, bank):
    reply, route = await paused(rig, "refund 1")
    for body, field in [
        ({}, "approve"),
        ({"approve": None}, "approve"),
        ({"approve": "false"}, "approve"),
        ({"approve": 1}, "approve"),
        ({"approved": True}, "approved"),
        ({"approve": True, "argumnets": {"amount": 2}}, "argumnets"),
        ({"approve": True, "arguments": '{"amount": 2}'}, "arguments"),
        ({"approve": True, "arguments": {"amount": 101}}, "arguments"),
        ({"approve": True, "arguments": {}}, "arguments"),
        ({"approve": True, "answer": 1}, "approve"),
        ({"approve": True, "reason": "No"}, "reason"),
        ({"approve": False, "arguments": {"amount": 2}}, "arguments"),
        ({"approve": False, "reason": "x" * 5000}, "reason"),
        ({"approve": True, "arguments": {"amount": 1, "note": "x" * 2**20}}, None),
        ({"answer": True}, "answer"),
    ]:
        answer = await rig.ask("POST", route, body)
        assert (answer.status, answer.json["error"]["param"]) == (400, field), str(body)[:80]
    answer = await rig.ask("POST", route + "0", {"approve": True})
    assert (answer.status, answer.json["error"]["code"]) == (404, "call_not_found")
    assert (await rig.ask("GET", f"/v1/replies/{reply['id']}")).json == reply


async def test_only_a_key_of_the_tenant_that_may_use_the_tools_can_decide(rig, bank):
    narrow = ACME.model_copy(update={"key": "a-narrow-key-0123456789", "tools": ["balance"]})
    await rig.new_gateway(keys=[ACME, OTHER, narrow])
    reply, route = await paused(rig, "refund 1", headers=bearer(ACME))
    token = reply["events_url"].partition("?token=")[2]
    for options, status in [
        ({"params": {"token": token}}, 401),
        ({"headers": {"Authorization": f"Bearer {token}"}}, 401),
        ({"headers": bearer(OTHER)}, 404),
        ({"headers": bearer(narrow)}, 403),
    ]:
        assert (await rig.ask("POST", route, {"approve": True}, **options)).status == status
    assert (await rig.ask("GET", f"/v1/replies/{reply['id']}?token={token}")).json == reply
    await rig.ask("POST", route, {"approve": True}, headers=bearer(ACME))
    assert (await soon(rig.client.follow(reply["id"]).result())).text == "refund 1 done"


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
async def test_a_route_that_cannot_ask_never_runs_such_a_call(rig, bank, route):
    body = {"model": MODEL, "messages": chat("refund 1", "transfer 2"), "plugins": TOOLS, "max_tokens": 500}
    answer = await rig.ask("POST", route, body | {"pause_for": ["approval_request"]})
    assert (answer.status, answer.text.count("this chat cannot ask"), bank.runs) == (200, 2, [])
