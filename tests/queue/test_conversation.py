"""The keys by which a next turn is recognised."""

import pytest

from tests.support.replies import request
from worker.protocol import ImagePart, Message
from worker.queue.conversation import conversation_of, key_after


def turn(*texts, name=None, **fields):
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return conversation_of(request(chat).model_copy(update=fields), name)


def test_next_turn_looks_for_the_last_with_its_answer_and_then_without():
    first = turn("Hi")
    assert first.earlier == []
    assert turn("Hi", "Hello!", "And?").earlier == [key_after(first.key, " Hello!\n"), first.key]
    assert first.key in turn("Hi", "edited by the client", "And?").earlier


@pytest.mark.parametrize("other", [{"tenant": "other"}, {"user": "other"}])
def test_chats_of_different_tenants_or_users_have_no_key_in_common(other):
    assert not {*turn("Hi", "Hello", "And?").earlier} & {*turn("Hi", "Hello", "And?", **other).earlier}


def test_a_name_stands_for_any_input_of_its_tenant():
    named = turn("Hi", name="a")
    assert named == conversation_of(request("Once", raw=True), "a") == turn("Other", name="a", user="bob")
    assert named.earlier == [named.key] == [key_after(named.key, "Hello")]
    assert named.key not in (turn("Hi", name="b").key, turn("Hi", name="a", tenant="other").key)


def test_a_raw_prompt_and_a_count_belong_to_no_conversation():
    assert conversation_of(request("Once", raw=True), None) is None
    assert conversation_of(request(count_only=True), "a") is None


def test_the_same_words_about_another_image_are_another_chat():
    def key_with(data):
        message = Message(role="user", content="").with_parts(["?", ImagePart.from_bytes(data, "image/png")])
        return turn("Hi", input=[message]).key

    assert key_with(b"one") == key_with(b"one") != key_with(b"another")


def test_a_long_chat_has_few_keys():
    assert len(turn(*["Hi"] * 1001).earlier) == 16
