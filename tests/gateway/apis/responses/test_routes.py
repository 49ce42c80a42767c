"""The Responses API over HTTP, with a real Redis. The test plays the worker."""

import json

import openai
import pydantic
import pytest
from openresponses_types.types import ResponseResource

from harness.pictures import data_url, picture
from harness.waiting import soon
from tests.gateway.peers import openai_client
from tests.gateway.rig import MODEL, bearer, key
from tests.support.responses import check_stream, output_text, parsed
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.errors import BackendError, ContextOverflow
from worker.protocol import (
    AttemptStarted,
    ReasoningResponse,
    ResetResponse,
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
)
from worker.protocol.images import ImageChecker

URL = "/v1/responses"
HI = {"model": MODEL, "input": "Hi"}
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
OSLO = ToolCall(id="call_1", name="weather", arguments={"city": "Oslo"})
SUM = ToolCall(id="call_0", name="calculator", arguments={"expression": "6*7"})


def chat_of(request):
    return [(message.role, message.content) for message in request.input]


def events_of(answer):
    return parsed(answer.text.encode())


async def with_plugins(rig):
    """A worker that says which plugin each tool comes from."""
    plugins = {"math": ["calculator"], "time": ["clock"]}
    worker = RedisCoordinator(rig.redis.url, model=MODEL, tools=("calculator", "clock"), plugins=plugins)
    return await rig._stack.enter_async_context(worker)


async def run_calculator(job):
    await job.say("Let me see.")
    await job.say("", finish_reason="tool_calls")
    await job.send(ToolCallResponse, call=SUM)
    await job.send(ToolResultResponse, call_id=SUM.id, content="42")


async def test_a_response_has_every_field_and_is_fetched_as_it_was_given(rig):
    body = HI | {
        "instructions": "Be brief.",
        "temperature": 0.5,
        "max_output_tokens": 9,
        "metadata": {"a": "b"},
    }
    asking, job = await rig.begin(URL, body | {"reasoning": {"effort": "low"}})
    await job.send(ReasoningResponse, text="Hm.")
    await job.say("", in_thought=True)
    await job.say("Hel", "lo")
    await job.say("", generated=False, finish_reason="eos_token", cached_tokens=2)
    await job.end()
    response = (await asking).json

    assert chat_of(job.request) == [("system", "Be brief."), ("user", "Hi")]
    sampling = job.request.parameters.sampling_parameters
    assert (sampling.temperature, sampling.top_p, sampling.max_new_tokens) == (0.5, None, 9)
    assert job.request.parameters.reasoning_effort == "low"
    ResponseResource.model_validate(response)
    openai.types.responses.Response.model_validate(response)
    assert (output_text(response), output_text(response, "reasoning")) == ("Hello", "Hm.")
    assert response["usage"] == {
        "input_tokens": 3,
        "output_tokens": 3,
        "total_tokens": 6,
        "input_tokens_details": {"cached_tokens": 2, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 1},
    }
    assert response["completed_at"] >= response["created_at"]
    assert (response["status"], response["metadata"]) == ("completed", {"a": "b"})
    assert (await rig.ask("GET", f"{URL}/{response['id']}")).json == response


async def test_the_sdks_helper_streams_and_parses_structured_output(rig):
    class Answer(pydantic.BaseModel):
        n: int

    async def ask():
        async with (
            openai_client(rig.url, "async") as client,
            client.responses.stream(**HI, text_format=Answer) as stream,
        ):
            return await stream.get_final_response()

    asking, job = rig.start(ask()), await rig.claim()
    await job.say('{"n":', " 4}")
    await job.end()

    response = await soon(asking)
    assert response.output_parsed == Answer(n=4)
    grammar = job.request.parameters.grammar
    assert (grammar.name, grammar.strict, grammar.value["required"]) == ("Answer", True, ["n"])
    check_stream(events_of(await rig.ask("GET", f"{URL}/{response.id}?stream=true")))


@pytest.mark.parametrize("way", ["previous_response_id", "items", "references"])
async def test_a_follow_up_gives_the_model_all_of_a_reply_with_both_kinds_of_call(rig, way):
    await with_plugins(rig)
    tools = {"tools": [WEATHER, {"type": "mcp", "server_label": "math"}]}
    asking, job = await rig.begin(URL, HI | tools | {"instructions": "Only now.", "stream": True})
    await run_calculator(job)
    await job.send(ReasoningResponse, text="Hm.")
    await job.say("\n\nNow Oslo.", finish_reason="tool_calls", server_data={"signature": "s"})
    await job.end("tool_calls", [OSLO])
    first = check_stream(events_of(await asking), by_specification=False)
    _, ran, _, _, call = output = first["output"]
    assert (ran["type"], ran["server_label"], ran["output"]) == ("mcp_call", "math", "42")
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    body = {
        "previous_response_id": {"previous_response_id": first["id"], "input": [result]},
        "items": {"input": [question, *output, result]},
        "references": {"input": [question, *({"id": item["id"]} for item in output), result]},
    }[way]
    answer, request = await rig.answered(URL, HI | tools | body, "Wet")

    assert "dropped_options" not in answer.json
    assert [message.model_dump(exclude_defaults=True) for message in request.input] == [
        {"role": "user", "content": "Hi"},
        *job.state.success("tool_calls", [OSLO]).messages,
        {"role": "tool", "content": "Rain", "tool_call_id": OSLO.id},
    ]
    assert request.input[-2].server_data == {"signature": "s"}


async def test_an_mcp_tool_names_a_plugin_within_the_keys_rights_and_its_url_is_dropped(rig):
    await with_plugins(rig)
    limited = key("a", tools=["calculator"])
    await rig.new_gateway(keys=[limited])
    secrets = {"server_url": f"{rig.url}/mcp", "authorization": "hush", "headers": {"X-Key": "hush"}}
    tool = {"type": "mcp", "server_label": "math", "require_approval": "never", **secrets}
    body = HI | {"tools": [tool], "max_tool_calls": 2}
    answer, request = await rig.answered(URL, body, "Hi", headers=bearer(limited))

    parameters = request.parameters
    assert (parameters.plugins, parameters.plugin_max_depth) == (["calculator"], 2)
    assert not parameters.parallel_tool_calls
    assert answer.json["dropped_options"] == ["tools.authorization", "tools.headers", "tools.server_url"]
    assert "hush" not in answer.text + request.model_dump_json()
    other = HI | {"tools": [tool | {"server_label": "time"}]}
    error = (await rig.ask("POST", URL, other, headers=bearer(limited))).json["error"]
    assert (error["code"], error["param"]) == ("unknown_tool", "tools.0.server_label")


async def test_a_key_that_lists_a_plugin_is_shown_it_and_can_use_it_as_an_mcp_tool(rig):
    worker = await with_plugins(rig)
    await rig.new_gateway(keys=[limited := key("a", tools=["math"])])
    headers = bearer(limited)
    assert (await rig.ask("GET", "/v1/models", headers=headers)).json["data"][0]["tools"] == ["math"]
    tool = {"type": "mcp", "server_label": "math", "require_approval": "always"}
    submitted = await rig.ask("POST", URL, HI | {"tools": [tool], "background": True}, headers=headers)
    assert submitted.status == 200
    parameters = (await rig.claim(worker)).request.parameters
    assert (parameters.plugins, parameters.require_approval) == (["math"], ["math"])


async def test_allowed_tools_leaves_the_model_only_those(rig):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "other"}]}
    body = HI | {"tools": [WEATHER, WEATHER | {"name": "other"}], "tool_choice": choice, "stream": True}
    answer, request = await rig.answered(URL, body, "Hi")
    assert [tool.name for tool in request.parameters.tools] == ["other"]
    assert request.parameters.tool_choice == "required"
    assert len(check_stream(events_of(answer))["tools"]) == 2


async def test_a_background_response_waits_runs_and_is_cancelled(rig):
    async with openai_client(rig.url, "async") as client:
        created = await client.responses.create(**HI, background=True)
        assert created.status == (await client.responses.retrieve(created.id)).status == "queued"
        job = await rig.claim()
        await job.say("So", " far")
        running = await client.responses.retrieve(created.id)
        assert (running.status, running.output_text) == ("in_progress", "So far")
        with pytest.raises(openai.BadRequestError, match="has not ended"):
            await client.responses.create(**HI, previous_response_id=created.id)

        for _ in range(2):
            cancelled = await client.responses.cancel(created.id)
            assert (cancelled.status, cancelled.output_text) == ("cancelled", "So far")
    events = events_of(await rig.ask("GET", f"{URL}/{created.id}?stream=true"))
    assert (events[-1]["type"], check_stream(events)["status"]) == ("response.failed", "cancelled")


async def test_only_a_background_stream_outlives_its_connection_and_resumes_after_any_event(rig):
    async with rig.http.post(rig.url + URL, json=HI | {"stream": True, "background": True}) as response:
        created = parsed(await response.content.readuntil(b"\n\n"))[0]
        response.close()
    job = await rig.claim()
    asking, _ = await rig.begin(URL, HI | {"stream": True})
    asking.cancel()
    await job.say("One", " two")
    await job.end()
    await rig.until_idle()

    await rig.new_gateway()
    url = f"{URL}/{created['response']['id']}?stream=true"
    events = events_of(await rig.ask("GET", url))
    assert events[0] == created
    assert output_text(check_stream(events)) == "One two"
    for after in range(len(events) + 1):
        answer = await rig.ask("GET", f"{url}&starting_after={after}")
        assert (answer.status, events_of(answer)) == (200, events[after + 1 :])


async def test_a_reply_that_runs_out_of_tokens_is_incomplete(rig):
    asking, job = await rig.begin(URL, HI | {"stream": True, "top_logprobs": 1})
    await job.say("One")
    await job.say(" two", finish_reason="length")
    await job.end("length")
    response = check_stream(events_of(await asking))
    [message] = response["output"]
    assert (response["status"], message["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [token["token"] for token in message["content"][0]["logprobs"]] == ["One", " two"]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_overflow_has_a_status_and_openais_code(rig, stream):
    asking, job = await rig.begin(URL, HI | {"stream": stream})
    await job.fail(ContextOverflow("too long", field="input"))
    answer = await asking
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    # Its caller got no id by which to delete it.
    assert not rig.redis.call("KEYS", "*:turn:*")


async def test_turns_are_dropped_unless_truncation_is_disabled(rig):
    asking, job = await rig.begin(URL, HI)
    await job.send(AttemptStarted, fingerprint="test", dropped_messages=2)
    await job.end()
    assert ((await asking).json["dropped_messages"], job.request.parameters.keep_all_turns) == (2, False)
    _, request = await rig.answered(URL, HI | {"truncation": "disabled"}, "Hi")
    assert request.parameters.keep_all_turns


async def test_a_late_failure_is_an_error_event_and_a_failed_response(rig):
    asking, job = await rig.begin(URL, HI | {"stream": True})
    await job.say("One")
    await job.fail(BackendError("It broke."))
    events = events_of(await asking)
    response = check_stream(events)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-2]["code"] == events[-2]["error"]["code"] == "backend_error"
    assert response["error"] == {"code": "backend_error", "message": "It broke."}
    assert (await rig.ask("GET", f"{URL}/{response['id']}")).json == response


async def test_a_foreground_stream_fails_when_its_text_comes_out_differently(rig):
    asking, job = await rig.begin(URL, HI | {"stream": True})
    await job.say("One")
    await job.send(ResetResponse)
    await job.say("Two")
    events = events_of(await asking)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event.get("delta") for event in events if "delta" in event] == ["One"]
    assert events[-1]["response"]["error"]["code"] == "reply_diverged"
    await rig.until_idle()


async def test_input_items_are_listed_in_pages_with_those_of_earlier_responses(rig):
    first, _ = await rig.answered(URL, HI, "Hello")
    second, _ = await rig.answered(
        URL, HI | {"input": "More", "previous_response_id": first.json["id"]}, "No"
    )
    async with openai_client(rig.url, "async") as client:
        items = client.responses.input_items
        rising = [item async for item in items.list(second.json["id"], limit=2, order="asc")]
        assert (await items.list(second.json["id"])).data == rising[::-1]
        with pytest.raises(openai.BadRequestError, match="after"):
            await items.list(second.json["id"], after="msg_other")
    listed = [(item.role, item.content[0].type, item.content[0].text) for item in rising]
    assert listed == [
        ("user", "input_text", "Hi"),
        ("assistant", "output_text", "Hello"),
        ("user", "input_text", "More"),
    ]


async def test_another_tenants_response_and_item_do_not_exist(rig):
    ours, theirs = key("a"), key("b", operator=True)
    await rig.new_gateway(keys=[ours, theirs])
    response = (await rig.answered(URL, HI, "Secret", headers=bearer(ours)))[0].json
    unknown = "resp_" + "0" * 44

    async def attempts(response_id, api_key):
        url, item = f"{URL}/{response_id}", response_id.replace("resp", "msg") + "_0"
        requests = [
            *(("GET", url + rest, None) for rest in ("", "?stream=true", "/input_items")),
            ("POST", url + "/cancel", None),
            ("DELETE", url, None),
            ("POST", URL, HI | {"previous_response_id": response_id}),
            ("POST", URL, HI | {"input": [{"type": "item_reference", "id": item}]}),
        ]
        answers = [await rig.ask(*request, headers=bearer(api_key)) for request in requests]
        return [(answer.status, answer.text.replace(response_id[5:], "")) for answer in answers]

    refusals = await attempts(response["id"], theirs)
    assert refusals == await attempts(unknown, ours)
    assert [status for status, _ in refusals] == [404] * 5 + [400, 404]
    assert json.loads(refusals[5][1])["error"]["code"] == "previous_response_not_found"
    assert (await rig.ask("GET", f"{URL}/{response['id']}", headers=bearer(ours))).json == response


async def test_images_in_messages_and_outputs_reach_later_turns_and_are_kept_once(rig):
    seeing = RedisCoordinator(rig.redis.url, model=MODEL, media=["image"], concurrency=4)
    rig.worker = await rig._stack.enter_async_context(seeing)
    photo, chart = data_url(picture()), data_url(picture(size=(8, 8)))
    items = [
        {"role": "user", "content": [{"type": "input_image", "image_url": photo, "detail": "low"}]},
        {"type": "function_call", "call_id": "c", "name": "plot", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_image", "image_url": chart}],
        },
    ]
    first, _ = await rig.answered(URL, HI | {"input": items}, "Red")
    _, request = await rig.answered(URL, HI | {"previous_response_id": first.json["id"]}, "Blue")

    assert [(it.role, part.url) for it in request.input for part in it.parts] == [
        ("user", photo),
        ("tool", chart),
    ]
    assert request.input[0].parts[0].detail == "low"
    listed = (await rig.ask("GET", f"{URL}/{first.json['id']}/input_items?order=asc")).json["data"]
    assert [listed[0]["content"][0]["image_url"], listed[2]["output"][0]["image_url"]] == [photo, chart]
    hashes = [name for kind in ("reply", "turn") for name in rig.redis.call("KEYS", f"*:{kind}:*")]
    assert str([rig.redis.call("HVALS", name) for name in hashes]).count(photo.partition(",")[2]) == 1


async def test_a_file_reaches_later_turns_and_stored_images_are_not_decoded_again(rig, monkeypatch):
    pdf = {"type": "input_file", "filename": "a.pdf", "file_data": data_url(b"%PDF-1", "application/pdf")}
    refused = await rig.ask("POST", URL, HI | said(pdf))
    assert (refused.status, "takes files" in refused.json["error"]["message"]) == (400, True)

    rig.worker = await rig.new_worker(media=["image", "file"])
    photo = {"type": "input_image", "image_url": data_url(picture())}
    first, request = await rig.answered(URL, HI | said(pdf, photo), "Read")
    monkeypatch.delattr(ImageChecker, "check")
    _, again = await rig.answered(URL, HI | {"previous_response_id": first.json["id"]}, "Yes")
    assert again.input[0] == request.input[0]
    assert [part.read() for part in again.input[0].media] == [b"%PDF-1", picture()]
    [listed] = (await rig.ask("GET", f"{URL}/{first.json['id']}/input_items")).json["data"]
    assert listed["content"][0] == pdf


async def test_a_message_is_reasoning_only_if_it_is_one_think_block(rig):
    texts = ["<think>\nHm.\n</think>", "<think>\nHm.\n</think>\nYes.\n<think>\nOh.\n</think>"]
    items = [*({"role": "assistant", "content": text} for text in texts), {"role": "user", "content": "Hi"}]
    _, request = await rig.answered(URL, HI | {"input": items}, "Hi")
    assert chat_of(request) == [("assistant", texts[1]), ("user", "Hi")]


@pytest.mark.parametrize("way", ["created", "resumed"])
async def test_streams_that_repeat_huge_instructions_count_against_their_tenants_bodies(rig, way):
    await rig.new_gateway(max_body=400_000, room_timeout=0.2)
    body = HI | {"instructions": "x" * 350_000, "background": True}
    request = {"method": "POST", "url": rig.url + URL, "json": body | {"stream": True}}
    if way == "resumed":
        created = (await rig.ask("POST", URL, body)).json
        request = {"method": "GET", "url": f"{rig.url}{URL}/{created['id']}?stream=true"}
    streams = [await soon(rig.http.request(**request)) for _ in range(5)]
    assert [stream.status for stream in streams] == [200] * 4 + [429]
    for stream in streams:
        stream.close()


async def test_text_after_a_call_stays_in_its_turn(rig):
    items = [
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{broken"},
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call_output", "call_id": "c", "output": "Done"},
    ]
    _, request = await rig.answered(URL, HI | {"input": items}, "Hi")
    assert chat_of(request) == [("assistant", "Wait."), ("tool", "Done")]
    assert request.input[0].tool_calls[0].raw_arguments == "{broken"


async def test_a_background_request_with_an_idempotency_key_can_be_repeated(rig):
    body, headers = HI | {"background": True}, {"Idempotency-Key": "once"}
    first = await rig.ask("POST", URL, body, headers=headers)
    job = await rig.claim()
    await job.say("Hello")
    await job.end()
    again = (await rig.ask("POST", URL, body, headers=headers)).json
    assert (again["id"], output_text(again)) == (first.json["id"], "Hello")
    conflict = await rig.ask("POST", URL, body | {"input": "Bye"}, headers=headers)
    assert (conflict.status, conflict.json["error"]["param"]) == (409, "Idempotency-Key")
    assert len(rig.redis.call("KEYS", "*:turn:*")) == 1


async def test_the_tokens_of_a_call_are_not_scored_with_the_answer_and_a_broken_call_is_not_shown(rig):
    asking, job = await rig.begin(URL, HI | {"include": ["message.output_text.logprobs"], "stream": True})
    await job.say("", raw_text="<tool_call>", finish_reason="tool_calls")
    await job.send(ToolCallResponse, call=OSLO, refusal="There is no such tool.")
    await job.send(ToolResultResponse, call_id=OSLO.id, content="Error", failed=True)
    await job.say("Sorry")
    await job.end()
    [message] = check_stream(events_of(await asking))["output"]
    assert [token["token"] for token in message["content"][0]["logprobs"]] == ["Sorry"]


async def test_unknown_fields_are_listed(rig):
    item = {"role": "user", "content": "Hi", "colour": "red"}
    body = HI | {
        "input": [item],
        "novelty": 1,
        "text": {"verbosity": "low"},
        "service_tier": "flex",
        "top_k": 5,
    }
    answer, request = await rig.answered(URL, body, "Hi")
    assert answer.json["dropped_options"] == ["input.colour", "novelty", "text.verbosity"]
    assert request.parameters.sampling_parameters.top_k == 5


def said(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


REFUSED = [
    ({"input": None}, "input"),
    ({"input": 5}, "input"),
    ({"input": [5]}, "input.0"),
    ({"input": [{"type": [], "role": "robot", "content": "Hi"}]}, "input.0.role"),
    ({"input": [{"role": "user"}]}, "input.0.content"),
    ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input.0"),
    ({"input": [{"type": "mcp_approval_response", "approve": True}]}, "input.0.approval_request_id"),
    ({"input": [{"type": "function_call_output", "call_id": "c", "output": "x"}]}, "input.0.call_id"),
    (said({"type": "input_text"}), "input.0.content.0.text"),
    (said({"type": "input_audio"}), "input.0.content.0.type"),
    (said({"type": "input_image", "file_id": "file-1"}), "input.0.content.0.file_id"),
    (said({"type": "input_image", "image_url": "data:image/png;base64,AAAA"}), "input.0.content.0.image_url"),
    ({"input": [{"role": "assistant", "content": "", "tool_calls": [{"id": "c"}]}]}, "input.0.tool_calls"),
    ({"max_completion_tokens": 5}, "max_completion_tokens"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"context_management": [{"type": "compaction"}]}, "context_management"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"tools": [{"type": "web_search"}]}, "tools.0"),
    ({"tools": [{"type": "function"}]}, "tools.0.name"),
    ({"tools": [{"type": "mcp", "server_label": "x"}]}, "tools.0.server_label"),
    (
        {"tools": [{"type": "mcp", "server_label": "x", "require_approval": "often"}]},
        "tools.0.require_approval",
    ),
    ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
    ({"tool_choice": {"type": "allowed_tools", "tools": [{"name": "f"}]}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"reasoning": {"effort": "Very High"}}, "reasoning.effort"),
]


async def test_bad_requests_are_refused_by_field_and_leave_nothing(rig):
    answers = [await rig.ask("POST", URL, HI | change) for change, _ in REFUSED]
    found = [(answer.status, answer.json["error"]["param"]) for answer in answers]
    assert found == [(400, field) for _, field in REFUSED]
    assert not rig.redis.call("KEYS", "*:turn:*")
    assert await rig.open_jobs() == 0


async def test_what_is_left_out_is_refused_by_name(rig):
    for method, route, word in [
        ("POST", "/v1/conversations", "Conversations"),
        ("GET", "/v1/conversations/conv_1/items", "Conversations"),
        ("POST", f"{URL}/compact", "Compaction"),
        ("GET", URL, "WebSocket"),
    ]:
        answer = await rig.ask(method, route)
        assert answer.status == 400
        assert word in answer.json["error"]["message"]
