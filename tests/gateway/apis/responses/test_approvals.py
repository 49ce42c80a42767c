"""Approvals through the Responses API, with a whole worker in this process."""

import pytest
from openai.types.responses import Response

from harness.waiting import until
from tests.gateway.rig import MODEL, bearer, key
from tests.support.approvals import Bank, chat, serving
from tests.support.responses import check_stream, output_text, parsed
from worker.gateway.apis.responses.ids import reply_of_response

URL = "/v1/responses"
BANK = {"type": "mcp", "server_label": "bank"}


@pytest.fixture
async def bank(rig):
    async with serving(rig.redis, bank := Bank()):
        yield bank


async def create(rig, input, *, headers=None, **fields):
    answer = await rig.ask(
        "POST", URL, {"model": MODEL, "input": input, "tools": [BANK], **fields}, headers=headers
    )
    assert answer.status == 200, answer.text
    if fields.get("stream"):
        return check_stream(parsed(answer.text.encode()), by_specification=False)
    Response.model_validate(answer.json | {"tools": []})
    return answer.json


async def error_of(rig, input, *, headers=None, **fields):
    answer = await rig.ask("POST", URL, {"model": MODEL, "input": input, **fields}, headers=headers)
    return answer.status, answer.json["error"]["code"], answer.json["error"]["param"]


def decision(request, approve=True, **fields):
    return {
        "type": "mcp_approval_response",
        "approval_request_id": request["id"],
        "approve": approve,
        **fields,
    }


def kinds(response):
    return [item["type"] for item in response["output"]]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_asks_and_the_next_one_runs_the_call(rig, bank, stream):
    first = await create(rig, chat("balance 1", "refund 2", "refund 3"), stream=stream)
    assert (first["status"], kinds(first)) == ("completed", ["mcp_call", *["mcp_approval_request"] * 2])
    _, yes, no = first["output"]
    assert (yes["server_label"], yes["name"], yes["arguments"]) == ("bank", "refund", '{"amount":2}')

    decisions = [decision(yes), decision(no, False, reason="Too much")]
    second = await create(rig, decisions, previous_response_id=first["id"], stream=stream)
    assert (second["previous_response_id"], kinds(second)) == (
        first["id"],
        ["mcp_call", "mcp_call", "message"],
    )
    done, denied, _ = second["output"]
    assert (done["approval_request_id"], done["output"]) == (yes["id"], "refund 2 done")
    assert "Too much" in denied["error"]["content"]
    assert bank.runs == [("balance", 1), ("refund", 2)]

    final = await rig.client.follow(reply_of_response(first["id"])).result()
    used = [response["usage"]["output_tokens"] for response in (first, second)]
    assert sum(used) == final.usage.completion_tokens
    assert 0 < first["usage"]["input_tokens"] < second["usage"]["input_tokens"] < final.usage.prompt_tokens

    assert await create(rig, decisions, previous_response_id=first["id"], stream=stream) == second
    for response in (first, second):
        assert (await rig.ask("GET", f"{URL}/{response['id']}")).json == response
        replay = await rig.ask("GET", f"{URL}/{response['id']}?stream=true")
        assert check_stream(parsed(replay.text.encode()), by_specification=False) == response
    for query in ("", "?stream=true"):
        assert (await rig.ask("GET", f"{URL}/{first['id']}_2{query}")).status == 404

    third = await create(rig, chat(), previous_response_id=second["id"], store=True)
    listed = (await rig.ask("GET", f"{URL}/{third['id']}/input_items")).json["data"]
    assert "refund 2 done" in [item.get("output") for item in listed]
    assert len(bank.runs) == 2


@pytest.mark.parametrize("store", [False, True])
async def test_a_client_that_sends_the_whole_chat_cannot_change_the_call(rig, bank, store):
    items = chat("refund 1", "refund 2")
    one, two = (await create(rig, items, store=store))["output"]
    items += [one | {"arguments": '{"amount":99}', "name": "balance"}, two, decision(one)]
    second = await create(rig, items, store=store)
    assert (second["output"][0]["server_label"], second["output"][1:]) == ("bank", [two])

    items += [*second["output"], decision(two)]
    third = await create(rig, items, store=store)
    assert output_text(third) == "refund 1 done | refund 2 done"

    # Decisions that have been acted on are history, and the next question is a new reply.
    fourth = await create(rig, [*items, *third["output"], *chat()], store=store)
    assert (output_text(fourth), bank.runs) == ("Nothing to do.", [("refund", 1), ("refund", 2)])


async def test_a_reference_can_stand_for_the_request(rig, bank):
    [request] = (await create(rig, chat("refund 1")))["output"]
    reference = {"type": "item_reference", "id": request["id"]}
    second = await create(rig, [*chat("refund 1"), reference, decision(request)])
    references = [{"type": "item_reference", "id": item["id"]} for item in second["output"]]
    third = await create(rig, [*chat("refund 1"), reference, decision(request), *references, *chat()])
    assert (output_text(second), output_text(third)) == ("refund 1 done", "Nothing to do.")


async def test_a_background_response_is_approved_while_the_model_has_no_worker(rig):
    async def completed(response):
        async def fetch():
            fetched = (await rig.ask("GET", f"{URL}/{response['id']}")).json
            return fetched["status"] == "completed" and fetched

        return await until(fetch)

    async with serving(rig.redis, bank := Bank()):
        first = await completed(await create(rig, chat("refund 1"), background=True))
    [turn] = rig.redis.keys("*:turn:*")
    assert rig.redis.call("TTL", turn) > 86400
    second = await create(
        rig, [decision(first["output"][0])], previous_response_id=first["id"], background=True
    )
    assert (second["status"], second["output"]) == ("queued", [])
    async with serving(rig.redis, bank):
        assert output_text(await completed(second)) == "refund 1 done"


@pytest.mark.parametrize(
    ("rule", "asked"),
    [
        ("always", ["balance", "refund", "transfer"]),
        ("never", ["refund"]),  # The operator's wish stands.
        ({"always": {"tool_names": ["balance"]}}, ["balance", "refund"]),
        ({"never": {"tool_names": ["balance", "refund"]}}, ["refund", "transfer"]),
        ({}, ["balance", "refund", "transfer"]),
    ],
)
async def test_require_approval_adds_to_the_calls_that_ask(rig, bank, rule, asked):
    tools = [BANK | {"require_approval": rule}]
    response = await create(rig, chat("balance 1", "refund 2", "transfer 3"), tools=tools)
    assert [item["name"] for item in response["output"] if item["type"] == "mcp_approval_request"] == asked
    assert response["tools"][0]["require_approval"] == rule


async def test_a_rule_that_could_let_a_call_run_unasked_by_mistake_is_refused(rig, bank):
    for rule in (
        {"always": {"tool_names": ["balanse"]}},
        {"alwys": {}},
        {"always": {"read_only": False}},
        True,
    ):
        status, _, field = await error_of(rig, chat("balance 1"), tools=[BANK | {"require_approval": rule}])
        assert (status, field.startswith("tools.0.require_approval")) == (400, True), rule


async def test_a_tools_question_is_not_asked_since_the_api_has_no_item_for_it(rig, bank):
    assert "this chat cannot ask it: To whom?" in output_text(await create(rig, chat("transfer 1")))


async def test_a_bad_decision_changes_nothing(rig, bank):
    acme, other = bearer(key("acme")), bearer(key("other"))
    await rig.new_gateway(keys=[key("acme"), key("other")])
    first, elsewhere = [await create(rig, chat("refund 1"), headers=acme) for _ in range(2)]
    [request], yes = first["output"], decision(first["output"][0])
    after = {"previous_response_id": first["id"], "headers": acme}

    assert await error_of(rig, [yes], headers=other) == (404, "call_not_found", "input")
    assert (await error_of(rig, [decision({"id": request["id"] + "0"})], **after))[:2] == (
        404,
        "call_not_found",
    )
    field = "input.0.approval_request_id"
    assert await error_of(rig, [decision({"id": "mcpr_1"})], **after) == (404, "call_not_found", field)
    assert await error_of(rig, [decision(elsewhere["output"][0])], **after) == (400, "invalid_request", field)
    assert (await error_of(rig, [yes | {"approve": "no"}], **after))[2] == "input.0.approve"
    assert (await error_of(rig, [yes, *chat()], headers=acme))[2] == "input.1"
    assert (await error_of(rig, [*chat(), yes], **after))[2] == "input.0"
    assert (await error_of(rig, chat(), **after))[2] == "previous_response_id"
    assert (await error_of(rig, [yes, decision(request, False)], **after))[0] == 409
    assert len(await rig.client.follow(reply_of_response(first["id"])).pending()) == 1

    await create(rig, [decision(request, False)], **after)
    assert await error_of(rig, [yes], **after) == (409, "decision_conflict", None)
    assert bank.runs == []
