"""Anthropic's own SDK against a gateway. The test plays the worker, or runs one in this process."""

from types import SimpleNamespace

import anthropic
import pytest

from harness import pictures
from harness.gateway import HI
from harness.models import SMOLLM
from harness.waiting import DEADLINE
from tests.gateway.rig import MODEL, key
from tests.support import tokenizers
from tests.support.queues import QueueRig
from tests.support.replies import CITY, Script, Weather
from worker import errors
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.interface import StreamDetails, Token
from worker.prompting.template import ChatTemplate
from worker.protocol import UncheckedCall

KEY = key("acme")
BODY = {"model": MODEL, "max_tokens": 50, "messages": HI}
TOOLS = [{"name": "book", "input_schema": CITY}]
THOUGHT = [Token(text=text, reasoning=True) for text in ("H", "m.")]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def sdk(rig, **credentials):
    """A client that checks every response against its own types."""
    return anthropic.AsyncAnthropic(
        base_url=rig.url,
        max_retries=0,
        timeout=DEADLINE,
        _strict_response_validation=True,
        **credentials or {"api_key": "unused"},
    )


class Served:
    """A whole worker behind the gateway, and a client of its model."""

    def __init__(self, site, client):
        self.site, self.client = site, client

    async def start(self, model, *, parts=None, **script):
        self.backend = Script(model, **script)
        await self.site.runner(self.backend, concurrency=2, **parts or {})

    async def ask(self, stream=False, **fields):
        body = BODY | {"model": self.site.model} | fields
        if not stream:
            return await self.client.messages.create(**body)
        async with self.client.messages.stream(**body) as events:
            return await events.get_final_message()

    async def count(self, **fields):
        return await self.client.messages.count_tokens(**{"model": self.site.model, "messages": HI} | fields)


@pytest.fixture
async def served(rig):
    async with QueueRig(rig.redis) as site:
        await rig.new_gateway(queue=[site.model])
        async with sdk(rig) as client:
            yield Served(site, client)


def blocks(message):
    return [block.model_dump(exclude_none=True, exclude={"id"}) for block in message.content]


def calling(*names):
    calls = tuple(UncheckedCall(name=name, arguments='{"city": "Tromsø"}') for name in names)
    counts = {"prompt_tokens": 100, "cached_tokens": 64}
    return StreamDetails(generated_tokens=3, finish_reason="tool_calls", tool_calls=calls, **counts)


@both_ways
async def test_a_message_has_its_thought_text_calls_and_usage(served, stream):
    await served.start([*THOUGHT, "On it.", calling("book", "book")], input="messages", options=["tools"])
    message = await served.ask(stream, tools=TOOLS, extra_body={"colour": "red"})

    assert blocks(message) == [
        {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"},
        {"type": "text", "text": "On it."},
        *[{"type": "tool_use", "name": "book", "input": {"city": "Tromsø"}}] * 2,
    ]
    assert message.content[2].id != message.content[3].id
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (36, 64, 3)
    assert (usage.output_tokens_details.thinking_tokens, message.stop_reason) == (2, "tool_use")
    assert stream or message.dropped_options == ["colour"]


@both_ways
@pytest.mark.parametrize(
    ("fields", "text", "reason", "stop"),
    [
        ({}, "One two three", "end_turn", None),
        ({"max_tokens": 2}, "One two", "max_tokens", None),
        ({"stop_sequences": ["four", "o th", "ree"]}, "One tw", "stop_sequence", "o th"),
        ({"stop_sequences": ["One"]}, "", "stop_sequence", "One"),
    ],
)
async def test_a_message_says_why_it_ended(served, stream, fields, text, reason, stop):
    await served.start(["One", " two", " three"])
    message = await served.ask(stream, **fields)
    assert [block.text for block in message.content] == ([text] if text else [])
    assert (message.stop_reason, message.stop_sequence) == (reason, stop)


@both_ways
async def test_a_servers_content_filter_is_the_stop_reason_refusal(rig, stream):
    async with sdk(rig) as client:
        asking = rig.start(Served(SimpleNamespace(model=MODEL), client).ask(stream))
        job = await rig.claim()
        await job.say("So far")
        await job.fail(errors.ContentFiltered())
        message = await asking
    assert (message.stop_reason, blocks(message)) == ("refusal", [{"type": "text", "text": "So far"}])


@both_ways
@pytest.mark.parametrize("thinking", [{"type": "disabled"}, {"type": "adaptive", "display": "omitted"}])
async def test_a_thought_that_is_not_wanted_is_not_shown(served, stream, thinking):
    await served.start([*THOUGHT, "Hi"])
    assert blocks(await served.ask(stream, thinking=thinking)) == [{"type": "text", "text": "Hi"}]


async def test_the_rounds_of_the_workers_tools_come_back_with_the_callers_result(served):
    def model(request):
        results = sum(message.role == "tool" for message in request.inputs)
        return [[calling("weather")], [*THOUGHT, calling("book")], ["Booked."]][results]

    parts = {"toolbox": Weather(), "tools": ["weather"]}
    await served.start(model, parts=parts, input="messages", options=["tools"])
    fields = {"tools": TOOLS, "extra_body": {"plugins": ["weather"]}}
    first = await served.ask(True, **fields)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Seat 4"}
    chat = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = await served.ask(messages=chat, **fields)

    assert ([block.type for block in first.content], second.content[0].text) == (
        ["thinking", "tool_use"],
        "Booked.",
    )
    *_, own_result, turn, callers_result = served.backend.requests[-1].inputs
    assert (own_result.content, turn.reasoning, callers_result.content) == (
        "Sunny in Tromsø",
        "Hm.",
        "Seat 4",
    )
    assert callers_result.tool_call_id == turn.tool_calls[0].id


async def test_a_count_is_the_input_of_the_same_message(served):
    await served.start(["Hi"], parts={"template": ChatTemplate(tokenizers.plain(SMOLLM))})
    fields = {"system": "Be brief.", "tools": TOOLS}
    bare, count = await served.count(), await served.count(**fields)
    assert served.backend.requests == []
    assert bare.input_tokens < count.input_tokens == (await served.ask(**fields)).usage.input_tokens


async def test_a_count_that_nobody_can_make_is_an_error(served):
    with pytest.raises(anthropic.APIStatusError) as unanswered:
        await served.count(extra_body={"deadline": 0.05})
    await served.start(["Hi"])
    with pytest.raises(anthropic.BadRequestError, match="cannot count tokens"):
        await served.count()
    assert unanswered.value.body["error"]["type"] == "timeout_error"


def attached(kind, data, media_type):
    return {
        "type": kind,
        "source": {"type": "base64", "media_type": media_type, "data": pictures.encoded(data)},
    }


async def test_images_and_documents_reach_the_worker_in_order_from_results_too(rig):
    png, pdf = pictures.picture(), b"%PDF-1.7 and so on"
    image, document = attached("image", png, "image/jpeg"), attached("document", pdf, "application/pdf")
    chat = [
        {"role": "user", "content": [document, {"type": "text", "text": "Compare"}, image]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]},
    ]
    async with RedisCoordinator(rig.redis.url, model=MODEL, media=["image", "file"]) as worker:
        rig.start(rig.ask("POST", "/v1/messages", BODY | {"messages": chat}))
        asked, _, result = (await rig.claim(worker)).request.input

    file, text, picture = asked.parts
    assert (file.media_type, file.data, text.text) == ("application/pdf", pictures.encoded(pdf), "Compare")
    assert (picture.media_type, picture.data) == ("image/png", pictures.encoded(png))
    assert (result.role, result.parts) == ("tool", [picture])


async def test_an_image_that_is_none_or_may_not_be_fetched_is_refused_by_its_place(rig):
    link = {"type": "image", "source": {"type": "url", "url": f"{rig.url}/health"}}
    for image, field in ((attached("image", b"Text", "image/png"), "data"), (link, "url")):
        result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
        body = BODY | {"system": "Be brief.", "messages": [*HI, {"role": "user", "content": [result]}]}
        answer = await rig.ask("POST", "/v1/messages", body)
        assert answer.json["error"]["param"] == f"messages.1.content.0.content.0.source.{field}"
        assert (answer.status, await rig.open_jobs()) == (400, 0)


async def test_the_sdk_lists_the_models_and_gets_its_own_error_for_other_routes(rig):
    async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="unused", max_retries=0) as client:
        assert [model.id async for model in client.models.list()] == [MODEL]
        with pytest.raises(anthropic.NotFoundError, match="/v1/messages/batches") as raised:
            await client.messages.batches.list()
    assert raised.value.body["error"]["type"] == "not_found_error"


async def test_either_header_carries_the_key(rig):
    await rig.new_gateway(keys=[KEY])
    for headers in (
        {"x-api-key": KEY.key},
        {"Authorization": f"Bearer {KEY.key}"},
        {"x-api-key": KEY.key, "Authorization": "Bearer for-another-service"},
        {"x-api-key": "for-another-service", "Authorization": f"Bearer {KEY.key}"},
    ):
        answer, job = await rig.answered("/v1/messages?beta=true", BODY, "Hi", headers=headers)
        assert (answer.status, job.tenant) == (200, "acme")
        assert (await rig.ask("GET", "/v1/models", headers=headers)).status == 200
    for headers in ({"x-api-key": "wrong"}, {}):
        answer = await rig.ask("POST", "/v1/messages", BODY, headers=headers)
        assert (answer.status, answer.json["error"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    ("fields", "status", "kind", "field"),
    [
        ({"max_tokens": 0}, 400, "invalid_request_error", "max_tokens"),
        ({"stop_sequences": ["x" * 2000]}, 400, "invalid_request_error", "stop_sequences.0"),
        ({"output_config": {"effort": "!"}}, 400, "invalid_request_error", "output_config.effort"),
        ({"model": "claude"}, 404, "not_found_error", "model"),
        ({"priority": 1}, 403, "permission_error", "priority"),
        ({"system": "x" * 2**17}, 413, "request_too_large", None),
    ],
)
async def test_a_refusal_has_anthropics_shape_and_the_callers_name_for_the_field(
    rig, fields, status, kind, field
):
    await rig.new_gateway(keys=[KEY], max_body=2**17)
    answer = await rig.ask("POST", "/v1/messages", BODY | fields, headers={"x-api-key": KEY.key})
    error = answer.json["error"]
    assert (answer.status, answer.json["type"], error["type"], error["param"]) == (
        status,
        "error",
        kind,
        field,
    )
    assert error["message"].startswith(field or "The body")
    assert await rig.open_jobs() == 0


@pytest.mark.parametrize("said", [[], ["One"]], ids=["before the stream", "within it"])
@pytest.mark.parametrize(
    ("error", "status", "kind", "words"),
    [
        (
            errors.ContextOverflow("no room", field="input"),
            400,
            "invalid_request_error",
            "prompt is too long",
        ),
        (errors.BackendOverloaded("No room."), 529, "overloaded_error", "No room."),
        (errors.BackendError("It broke."), 502, "api_error", "It broke."),
    ],
)
async def test_the_sdk_raises_a_workers_error(rig, said, error, status, kind, words):
    async def read(client):
        return [event async for event in await client.messages.create(**BODY, stream=True)]

    async with sdk(rig) as client:
        reading, job = rig.start(read(client)), await rig.claim()
        await job.say(*said)
        await job.fail(error)
        with pytest.raises(anthropic.APIStatusError) as raised:
            await reading

    about = raised.value.body["error"]
    assert (raised.value.status_code, about["type"]) == (200 if said else status, kind)
    assert about["message"].startswith(words)
