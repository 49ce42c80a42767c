"""Every log that a cut reply can leave goes through every API's renderer, whole and streamed. No sockets."""

import asyncio
import json
from dataclasses import replace

import pytest
from hypothesis import example, given, settings

from harness.gateway import HI
from harness.tool_scripts import call
from tests.support.cuts import HARDEST, cut_logs, scenarios
from tests.support.replies import Script, answer, request
from tests.support.responses import check_order, check_stream, output_text, parsed
from worker.client import ReplyInfo
from worker.errors import ReplyDiverged
from worker.gateway.apis.anthropic.render import MessageRenderer
from worker.gateway.apis.anthropic.request import MessageBody
from worker.gateway.apis.openai.render import ChatRenderer, ClientQuirks, CompletionRenderer
from worker.gateway.apis.openai.request import ChatBody, CompletionBody
from worker.gateway.apis.replies import render as replies
from worker.gateway.apis.responses.render import Head
from worker.gateway.apis.responses.request import ResponseBody
from worker.gateway.apis.responses.stream import ResponseStream
from worker.gateway.apis.tgi.render import GenerateRenderer
from worker.gateway.apis.tgi.request import GenerateBody
from worker.gateway.view import ReplyReader, WholeReply
from worker.net.sse import SseParser
from worker.protocol import AttemptStarted, GeneratedTextResponse, ResetResponse, TokenResponse
from worker.protocol.items import TextItem
from worker.protocol.state import ReplyState

INFO = ReplyInfo(id="r1", model="m", tenant="t", state="ended", submitted_at=0, position=None)
ECHO = ResponseBody.read({"input": "Hi"}).echo() | {"model": "m", "created_at": 0}
HEAD = Head(fields=ECHO, labels={"weather": "sky"}, spellings={}, dropped_options=[])


class Chat:
    """An API: its renderer, the text and tokens of a response, and the text of a streamed event."""

    @staticmethod
    def renderer():
        body = ChatBody.read({"messages": HI, "logprobs": True})
        return ChatRenderer(body, ClientQuirks.OPENAI, "m", ["r1"])

    @staticmethod
    def read(whole):
        [choice] = whole["choices"]
        return choice["message"]["content"], [token["token"] for token in choice["logprobs"]["content"]]

    @staticmethod
    def piece(event):
        return event["choices"][0]["delta"].get("content", "")


class Completion:
    @staticmethod
    def renderer():
        body = CompletionBody.read({"prompt": "Once", "logprobs": 0})
        return CompletionRenderer(body, ClientQuirks.OPENAI, "m", ["r1"])

    @staticmethod
    def read(whole):
        [choice] = whole["choices"]
        return choice["text"], choice["logprobs"]["tokens"]

    @staticmethod
    def piece(event):
        return event["choices"][0]["text"]


class Tgi:
    @staticmethod
    def renderer():
        return GenerateRenderer(GenerateBody.read({"inputs": "Once", "parameters": {"details": True}}), {})

    @staticmethod
    def read(whole):
        tokens = whole["details"]["tokens"]
        return whole["generated_text"], [token["text"] for token in tokens if not token["special"]]

    @staticmethod
    def piece(event):
        return "" if event["token"]["special"] else event["token"]["text"]


APPEND_ONLY = (Chat, Completion, Tgi)


def message_renderer():
    return MessageRenderer(MessageBody.read({"messages": HI, "max_tokens": 50}), "m", ["r1"])


def text_of_blocks(events):
    """The text of a stream of Anthropic's, which must fill one block at a time, numbered without a gap."""
    takes = {"text": {"text_delta"}, "thinking": {"thinking_delta", "signature_delta"}}
    text, stopped, open_type = "", 0, None
    for number, event in enumerate(events):
        assert (event["type"] == "message_start") == (number == 0)
        assert event.get("index", stopped) == stopped
        assert (open_type is not None) == (event["type"] in ("content_block_delta", "content_block_stop"))
        if event["type"] == "content_block_start":
            open_type = event["content_block"]["type"]
        elif event["type"] == "content_block_delta":
            assert event["delta"]["type"] in takes[open_type]
            text += event["delta"].get("text", "")
        elif event["type"] == "content_block_stop":
            stopped, open_type = stopped + 1, None
    return text


def updates(log, **options):
    return map(ReplyReader("r1", **options).read, log)


def streamed(frames, log, **options):
    """The events of a stream, and whether it ended in `reply_diverged`."""
    data, diverged = b"", False
    try:
        for update in updates(log, **options):
            data += b"".join(frames(0, update))
    except ReplyDiverged:
        diverged = True
    return [json.loads(event.data) for event in SseParser().feed(data) if event.data != "[DONE]"], diverged


def whole(renderer, log):
    reply = WholeReply(with_tokens=True)
    for update in updates(log):
        reply.add(update)
    return renderer.whole([reply])


def fetched(log):
    return replies.progress(INFO, log[-1] if log else None, ReplyState("r1", log), pending=[])


def expected_stream(log):
    """The text that a client who cannot take any back ends with, and whether the reply contradicted it."""
    sent = text = ""
    for event in log:
        if isinstance(event, ResetResponse):
            text = ""
        elif isinstance(event, TokenResponse):
            text += event.text
            if not (text.startswith(sent) or sent.startswith(text)):
                return sent, True
            sent = max(sent, text, key=len)
    return sent, sent != log[-1].text


def count_tokens(log):
    """How many ordinary tokens a log's reply ends up with."""
    settled = count = 0
    for event in log:
        if isinstance(event, ResetResponse):
            settled = count = 0 if event.from_start else settled
        elif isinstance(event, TokenResponse):
            count += event.generated and not event.special
            settled = count if event.finish_reason else settled
    return count


def response_events(log, **options):
    """The events of a response's stream, and whether it ended in `reply_diverged`."""
    stream = ResponseStream(HEAD, "r1", **options)
    events, diverged = streamed(lambda _, update: stream.frames(update), log)
    return events + ([] if diverged else parsed(stream.closing(0))), diverged, stream.renderer


def assert_responses_give_the_final_text(log, lacks_resent_text):
    *_, last = updates(log)
    text = "".join(item.text for item in last.state.items if isinstance(item, TextItem))
    assert lacks_resent_text or text == log[-1].text
    outcome = response_events(log, after=10**6)[2].outcome()
    assert (output_text(outcome), output_text(outcome, "reasoning")) == (text, last.state.reasoning)

    events, diverged, _ = response_events(log)
    if not diverged:
        assert check_order(events)["output"] == outcome["output"]
    if any(getattr(event, "from_start", False) for event in log):
        return  # Only a failover can end a background stream, and a foreground one has the same rule for it.
    assert not diverged

    only_added, diverged, _ = response_events(log, append_only=True)
    assert diverged == streamed(Chat.renderer().frames, log)[1]
    assert only_added == (events[: len(only_added)] if diverged else events)
    deltas = [event["delta"] for event in only_added if event["type"] == "response.output_text.delta"]
    assert "".join(deltas) == expected_stream(log)[0]


def assert_every_api_gives_the_final_text(log):
    final = log[-1]
    # A cancel between a reset and the settled text that follows it leaves the final event without that text.
    lacks_resent_text = len(log) > 1 and isinstance(log[-2], ResetResponse) and not log[-2].from_start
    sent, contradicted = expected_stream(log)
    for api in APPEND_ONLY:
        events, diverged = streamed(api.renderer().frames, log)
        text, tokens = api.read(whole(api.renderer(), log))
        assert ("".join(map(api.piece, events)), text) == (sent, final.text)
        assert len(tokens) == count_tokens(log)
        if lacks_resent_text:
            assert diverged == ("".join(tokens) != sent)
        else:
            assert (diverged, "".join(tokens)) == (contradicted, final.text)

    events, diverged = streamed(message_renderer().frames, log)
    assert (text_of_blocks(events), diverged) == (sent, streamed(Chat.renderer().frames, log)[1])
    assert diverged or [event["type"] for event in events[-2:]] == ["message_delta", "message_stop"]
    blocks = whole(message_renderer(), log)["content"]
    assert "".join(block.get("text", "") for block in blocks) == final.text

    assert_responses_give_the_final_text(log, lacks_resent_text)

    *events, last = streamed(replies.frames, log, events_only=True)[0]
    assert [*events, last] == streamed(replies.frames, log)[0]
    text = ""
    for event in events:
        if event["type"] == "reset":
            text = ""
        elif event["type"] == "token":
            text += event["text"]
    assert text == last["text"] == fetched(log)["text"] == final.text
    assert fetched(log[:-1])["text"] == final.text


def as_read(log):
    return [event for event in log if not isinstance(event, AttemptStarted)]


@given(scenarios)
@example(HARDEST)
@example(replace(HARDEST, second_try="thought"))
@settings(max_examples=15)
def test_every_cut_log_gives_its_final_text_on_every_api(scenario):
    undisturbed, *others = map(as_read, asyncio.run(cut_logs(scenario)))
    failover = ResetResponse(request_id="r1", from_start=True)
    for number, log in enumerate([undisturbed, *others]):
        assert_every_api_gives_the_final_text(log)
        if scenario.second_try != "answer" and log[-1].finish_reason != "cancelled":
            assert expected_stream(log) == (undisturbed[-1].text, False)
        # Redis loses the log that was being read, and has this one instead.
        assert_every_api_gives_the_final_text([*undisturbed[: number % len(undisturbed)], failover, *log])


async def test_the_cut_logs_include_streams_that_diverge_and_resets_that_are_harmless():
    logs = [log for log in await cut_logs(HARDEST) if log[-1].finish_reason != "cancelled"]
    logs += await cut_logs(replace(HARDEST, second_try="thought"))
    with_resets = [as_read(log) for log in logs if any(isinstance(event, ResetResponse) for event in log)]
    assert {streamed(Chat.renderer().frames, log)[1] for log in with_resets} == {True, False}


def said(*texts):
    """The log of these tokens, with a reset for each `None`."""
    log = [
        ResetResponse(request_id="r1") if text is None else TokenResponse(request_id="r1", text=text)
        for text in texts
    ]
    state = list(updates(log))[-1].state
    return [*log, state.success("eos_token")]


@pytest.mark.parametrize("api", APPEND_ONLY)
@pytest.mark.parametrize(
    ("tokens", "sent", "diverges"),
    [
        (["One", " two", None, "On", "e tw", "o three"], "One two three", False),
        (["One", " two", None, "One", None, "One two", "!"], "One two!", False),
        (["One", " two", None, "One", " too"], "One two", True),
        (["One", " two", None, "One"], "One two", True),
    ],
    ids=["other tokens", "twice", "differs", "ends short"],
)
def test_retracted_text_is_passed_over_while_it_comes_again(api, tokens, sent, diverges):
    events, diverged = streamed(api.renderer().frames, said(*tokens))
    assert ("".join(map(api.piece, events)), diverged) == (sent, diverges)


@pytest.mark.parametrize("second_try", ["answer", "thought"])
async def test_cut_responses_satisfy_the_specification_and_the_sdk(second_try):
    logs = await cut_logs(replace(HARDEST, passes=HARDEST.passes[-1:], second_try=second_try))
    assert any(isinstance(event, ResetResponse) for log in logs for event in log)
    for log in logs:
        check_stream(response_events(as_read(log))[0])


def test_a_background_response_withdraws_text_that_comes_out_differently():
    events, _, _ = response_events(said("One", " two", None, "One", " too"))
    assert output_text(check_stream(events)) == "One too"
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [(item["status"], item["content"][0]["text"]) for item in done] == [
        ("incomplete", "One two"),
        ("completed", "One too"),
    ]
    assert [event["type"] for event in events].count("response.in_progress") == 2


@pytest.mark.parametrize(("again", "diverges"), [(["One", " two"], False), (["Two", "!"], True), ([], True)])
def test_a_response_goes_on_after_a_failover_only_with_the_same_events(again, diverges):
    failover = ResetResponse(request_id="r1", from_start=True)
    log = said(*again) if again else [GeneratedTextResponse(request_id="r1", finish_reason="cancelled")]
    assert response_events([*said("One")[:-1], failover, *log])[1] == diverges


async def test_a_new_thought_follows_an_abandoned_one_after_a_blank_line():
    logs = await cut_logs(replace(HARDEST, passes=((["H", "m."], ["Go"]),), second_try="thought"))
    thoughts = set()
    for log in logs:
        events, _ = streamed(Chat.renderer().frames, as_read(log))
        thoughts.add("".join(event["choices"][0]["delta"].get("reasoning", "") for event in events))
    assert {"Hm.", "H\n\nOrHm.", "Hm.\n\nOrHm."} <= thoughts


async def test_a_broken_call_beside_the_callers_calls_is_named():
    job = await answer(request(tools=[{"name": "f"}]), Script([call("f"), call("g")]))
    log = as_read(job.events)
    [choice] = whole(Chat.renderer(), log)["choices"]
    events, _ = streamed(Chat.renderer().frames, log)

    assert [made["function"]["name"] for made in choice["message"]["tool_calls"]] == ["f"]
    refused = [{"name": "g", "error": "There is no such tool. Choose from: f"}]
    assert choice["refused_calls"] == events[-1]["choices"][0]["refused_calls"] == refused


@pytest.mark.parametrize("changed", [True, False])
def test_every_api_says_when_the_prompt_changed(changed):
    log = [GeneratedTextResponse(request_id="r1", finish_reason="eos_token", prompt_changed=changed)]
    shown = [fetched(log), streamed(replies.frames, log)[0][-1]]
    for api in APPEND_ONLY:
        shown += [whole(api.renderer(), log), streamed(api.renderer().frames, log)[0][-1]]
    shown += [whole(message_renderer(), log), streamed(message_renderer().frames, log)[0][-2]]
    assert [fields.get("prompt_changed") for fields in shown] == [changed or None] * 10
