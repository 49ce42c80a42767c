"""Checks a Responses stream against the specification's types, and against OpenAI's own accumulator."""

import json

from openai import omit
from openai._models import construct_type
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from openresponses_types import types

from worker.net.sse import SseParser

_MODELS = {
    member.value: model
    for name, model in vars(types).items()
    if name.endswith("StreamingEvent")
    for member in model.model_fields["type"].annotation
}


def parsed(data):
    """The events of a stream's bytes. Each frame must be named after its event, and have no id."""
    frames = [frame for frame in SseParser().feed(data) if frame.data]
    events = [json.loads(frame.data) for frame in frames]
    assert [frame.fields["event"] for frame in frames] == [event["type"] for event in events]
    assert not any("id" in frame.fields for frame in frames)
    return events


def check_stream(events, *, by_specification=True):
    """Check a whole stream in every way, and return the response that it ends with."""
    helper = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        helper.handle_event(construct_type(type_=ResponseStreamEvent, value=event))
        if by_specification:
            _MODELS[event["type"]].model_validate(event)
    return check_order(events)


def check_order(events):
    """Check that a whole stream's events build the response that it ends with, and return that."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    deltas, open_items, closed = {}, {}, {}
    for event in events:
        if event["type"] == "response.output_item.added":
            assert event["output_index"] == len(deltas)
            open_items[event["item"]["id"]], deltas[event["item"]["id"]] = event["output_index"], ""
        elif event["type"] == "response.output_item.done":
            assert open_items.pop(event["item"]["id"]) == event["output_index"]
            closed[event["item"]["id"]] = event["item"]
        elif "item_id" in event:
            assert open_items[event["item_id"]] == event["output_index"]
            deltas[event["item_id"]] += event.get("delta", "")
    response = events[-1]["response"]
    assert not open_items
    for item in response["output"]:
        assert item == closed[item["id"]]
        assert deltas[item["id"]] == ("" if item["type"] == "mcp_approval_request" else text_of(item))
    return response


def text_of(item):
    return item["arguments"] if "arguments" in item else (item.get("content") or item["summary"])[0]["text"]


def output_text(response, kind="message"):
    return "".join(text_of(item) for item in response["output"] if item["type"] == kind)
