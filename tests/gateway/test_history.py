"""What the model is given on the turn after a caller ran a tool. The worker's side is a real `ReplyRun`."""

import json

import pytest

from harness.gateway import HI
from harness.waiting import soon
from tests.gateway.peers import openai_client
from tests.gateway.rig import CHAT, MODEL, bearer, key
from tests.support.replies import Script, Weather, answer
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.gateway import history
from worker.interface import StreamDetails, Token
from worker.protocol import UncheckedCall

CHATS, REPLIES = "/v1/chat/completions", "/v1/replies"
OPTIONS = {"plugins": ["weather"], "tools": [{"type": "function", "function": {"name": "book"}}]}
ASKED = CHAT | OPTIONS


def turn(thought, text, name, *cities):
    calls = tuple(
        UncheckedCall(name=name, arguments=json.dumps({"city": city}), server_data={"id": f"{name}-{city}"})
        for city in cities
    )
    details = StreamDetails(
        generated_tokens=2, finish_reason="tool_calls", tool_calls=calls, server_data={"signature": thought}
    )
    return [Token(text=thought, reasoning=True), text, details]


def model(sent):
    """Looks the weather up with the worker's tool, and then calls the caller's twice."""
    if len(sent.inputs) == 1:
        return turn("Weather first.", "Let me check.", "weather", "Oslo")
    return turn("Now book.", "Booking.", "book", "Oslo", "Bergen")


@pytest.fixture
async def worker(rig):
    async with RedisCoordinator(rig.redis.url, model=MODEL, concurrency=8, tools=("weather",)) as worker:
        rig.worker.drain()
        yield worker


async def first_turn(rig, worker, asking):
    asking = rig.start(asking)
    backend = Script(model, None, options=("tools",), input="messages")
    await answer(await soon(worker.claim()), backend, toolbox=Weather())
    return await soon(asking)


async def next_chat(rig, worker, *messages, **options):
    """The messages after the first, as the worker gets them."""
    created = await rig.ask("POST", REPLIES, ASKED | {"messages": [*HI, *messages]}, **options)
    assert created.status == 201, created.text
    return (await soon(worker.claim())).request.input[1:]


def as_stock_client(message):
    """A turn and its results, from a client that keeps only the fields in OpenAI's reference."""
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {n: call["function"][n] for n in ("name", "arguments")},
        }
        for call in message["tool_calls"]
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls]
    return [{"role": "assistant", "content": message["content"], "tool_calls": calls}, *results]


async def answered(rig, worker, **options):
    response = await first_turn(rig, worker, rig.ask("POST", CHATS, ASKED, **options))
    return response.headers["X-Reply-Id"], as_stock_client(response.json["choices"][0]["message"])


def assert_is_whole(chat):
    looking, weather, booking, *results = chat
    assert [(it.content, it.reasoning, it.server_data) for it in (looking, booking)] == [
        ("Let me check.", "Weather first.", {"signature": "Weather first."}),
        ("Booking.", "Now book.", {"signature": "Now book."}),
    ]
    calls = [*looking.tool_calls, *booking.tool_calls]
    assert [call.server_data["id"] for call in calls] == ["weather-Oslo", "book-Oslo", "book-Bergen"]
    assert [it.tool_call_id for it in (weather, *results)] == [call.id for call in calls]
    assert [it.content for it in (weather, *results)] == ["Sunny in Oslo", "Done", "Done"]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_model_gets_back_all_that_openais_sdk_drops(rig, worker, stream):
    async def ask(completions):
        arguments = {**CHAT, "extra_body": OPTIONS}
        if not stream:
            return await completions.create(**arguments)
        async with completions.stream(**arguments) as events:
            return await events.get_final_completion()

    async with openai_client(rig.url, "async") as client:
        message = (await first_turn(rig, worker, ask(client.chat.completions))).choices[0].message
    assert message.content == "Let me check.\n\nBooking."
    assert all(len(call.id) <= 40 for call in message.tool_calls)

    await rig.new_gateway()
    sent_back = as_stock_client(message.model_dump())
    assert_is_whole(await next_chat(rig, worker, *sent_back))
    sent_back[0]["reasoning_content"] = message.reasoning_content
    assert_is_whole(await next_chat(rig, worker, *sent_back))


async def test_the_messages_of_a_reply_hold_all_of_it_even_once_it_is_gone(rig, worker):
    created = await first_turn(rig, worker, rig.ask("POST", REPLIES, ASKED))
    final = (await rig.ask("GET", created.json["events_url"])).events[-1]
    await rig.client.delete(created.json["id"])
    _, *results = as_stock_client(final["messages"][-1])
    assert_is_whole(await next_chat(rig, worker, *final["messages"], *results))


async def test_a_clients_edits_stand(rig, worker):
    _, (message, _, result) = await answered(rig, worker)
    del message["tool_calls"][0]
    message["tool_calls"][0]["function"]["arguments"] = '{"city": "Rome"}'
    message |= {"content": "[removed]", "reasoning": "Edited."}
    looking, weather, booking, done = await next_chat(rig, worker, message, result)

    assert (looking.content, weather.content) == ("", "Sunny in Oslo")
    assert (booking.content, booking.reasoning) == ("[removed]", "Edited.")
    [call] = booking.tool_calls
    assert (call.arguments, call.server_data, call.id) == (
        {"city": "Rome"},
        {"id": "book-Bergen"},
        done.tool_call_id,
    )


async def test_a_message_for_each_call_brings_the_earlier_rounds_back_once(rig, worker):
    _, (message, *results) = await answered(rig, worker)
    first, second = ({**message, "tool_calls": [call]} for call in message["tool_calls"])
    chat = await next_chat(rig, worker, first, results[0], second | {"content": None}, results[1])
    assert [it.content for it in chat] == ["Let me check.", "Sunny in Oslo", "Booking.", "Done", "", "Done"]


def assert_is_as_sent(chat, sent):
    message, *results = chat
    assert (message.content, message.reasoning, message.server_data) == (sent[0]["content"], "", {})
    assert [call.id for call in message.tool_calls] == [it.tool_call_id for it in results]
    assert [it.tool_call_id for it in results] == [it["tool_call_id"] for it in sent[1:]]


async def test_once_the_reply_is_gone_the_chat_goes_as_it_was_sent(rig, worker):
    reply_id, sent = await answered(rig, worker)
    await rig.client.delete(reply_id)
    assert_is_as_sent(await next_chat(rig, worker, *sent), sent)


async def test_an_id_brings_nothing_back_for_another_tenant(rig, worker):
    acme, other = key("acme"), key("other")
    await rig.new_gateway(keys=[acme, other])
    _, sent = await answered(rig, worker, headers=bearer(acme))
    assert_is_as_sent(await next_chat(rig, worker, *sent, headers=bearer(other)), sent)
    assert_is_whole(await next_chat(rig, worker, *sent, headers=bearer(acme)))


async def test_only_the_latest_replies_are_looked_up(rig, worker, monkeypatch):
    monkeypatch.setattr(history, "MAX_RESTORED_REPLIES", 1)
    (_, earlier), (_, later) = await answered(rig, worker), await answered(rig, worker)
    chat = await next_chat(rig, worker, *earlier, *later)
    assert_is_as_sent(chat[:3], earlier)
    assert_is_whole(chat[3:])


async def test_no_more_is_brought_back_than_a_body_could_hold(rig, worker):
    tool = Weather()

    async def at_length(arguments):
        return "x" * 3000

    tool.behaviour, sent = at_length, []
    for _ in range(2):
        asking = rig.start(rig.ask("POST", CHATS, ASKED))
        await answer(
            await soon(worker.claim()),
            Script(model, None, options=("tools",), input="messages"),
            toolbox=tool,
        )
        sent.append(as_stock_client((await asking).json["choices"][0]["message"]))
    await rig.new_gateway(max_body=5000)
    chat = await next_chat(rig, worker, *sent[0], *sent[1])
    assert_is_as_sent(chat[:3], sent[0])
    assert chat[4].content == "x" * 3000
