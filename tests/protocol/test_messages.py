import pytest
from pydantic import ValidationError

from worker.protocol import Message, ToolCall

IMAGE = {"type": "image", "media_type": "image/png", "data": "aGk="}


def text(words):
    return {"type": "text", "text": words}


def kinds(message):
    return [getattr(part, "text", part.type) for part in message.parts]


@pytest.fixture
def mixed():
    return Message(role="user", parts=[text("Is"), IMAGE, text("red?")], reasoning="Hm", server_data={"a": 1})


def test_content_is_the_text_of_the_parts(mixed):
    assert (mixed.content, kinds(mixed)) == ("Is\nred?", ["Is", "image", "red?"])
    assert Message.model_validate_json(mixed.model_dump_json()) == mixed


def test_parts_of_text_alone_make_a_plain_message():
    assert Message(role="user", parts=[text("a"), text("b")]) == Message(role="user", content="a\nb")


def test_a_plain_message_is_dumped_as_it_was_released():
    call = {"id": "c", "name": "n", "arguments": {}}
    dumped = Message(role="assistant", content="", tool_calls=[ToolCall(**call)]).model_dump()
    assert dumped == {"role": "assistant", "content": "", "tool_calls": [call], "tool_call_id": None}


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "other", "parts": [text("a")]},
        {"parts": [IMAGE | {"data": "no!"}]},
        {"parts": [{"type": "x"}]},
        {"parts": "a"},
    ],
)
def test_parts_that_make_no_sense_are_refused(fields):
    with pytest.raises(ValidationError):
        Message(role="user", **fields)


def test_a_hook_that_replaces_the_content_leaves_none_of_the_old_text(mixed):
    assert kinds(mixed.model_copy(update={"content": "[redacted]"})) == ["image", "[redacted]"]


def test_rewrites_keep_the_media_and_the_other_fields(mixed):
    changed = mixed.map_text(str.upper).joined("More", " ")
    assert (kinds(changed), changed.content) == (["IS", "image", "RED?", "More"], "IS\nRED?\nMore")
    assert (changed.reasoning, changed.server_data) == ("Hm", {"a": 1})
