import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.tiny_models import EOS, VOCABULARY, byte_fallback_tokenizer, byte_level_tokenizer
from worker.engine.detokenizer import Detokenizer, Vocabulary

BYTE_LEVEL, BYTE_FALLBACK = Vocabulary(byte_level_tokenizer()), Vocabulary(byte_fallback_tokenizer())
vocabularies = pytest.mark.parametrize("vocabulary", [BYTE_LEVEL, BYTE_FALLBACK], ids=["level", "fallback"])
# Whole characters, stray bytes, special tokens, and ids that the tokenizer lacks.
pieces = st.lists(st.text("a é日🙃\ufffd\n", max_size=3) | st.integers(0, VOCABULARY - 1), max_size=12)


def ids_of(pieces, vocabulary):
    return [i for piece in pieces for i in (vocabulary.encode(piece) if isinstance(piece, str) else [piece])]


def stream(detokenizer, ids):
    pushes = (detokenizer.push(token_id, last=n == len(ids)) for n, token_id in enumerate(ids, 1))
    return [token for tokens in pushes for token in tokens]


@vocabularies
@given(pieces)
def test_joined_text_equals_decoding_at_once(vocabulary, pieces):
    ids = ids_of(pieces, vocabulary)
    tokens = stream(Detokenizer(vocabulary), ids)
    assert [token.id for token in tokens] == ids
    assert "".join(token.text for token in tokens) == vocabulary.decode(ids)
    assert all(token.text == vocabulary.decode([token.id]) for token in tokens if token.special)


@vocabularies
@given(pieces, st.booleans())
def test_reply_resumed_at_any_token_goes_on_the_same(vocabulary, pieces, mid_text):
    ids = ids_of(pieces, vocabulary)
    tokens = stream(Detokenizer(vocabulary, mid_text=mid_text), ids)
    for cut in range(len(ids)):
        resumed = Detokenizer(vocabulary, mid_text=mid_text)
        resumed.resume(ids[:cut], "".join(token.text for token in tokens[:cut]))
        assert stream(resumed, ids[cut:]) == tokens[cut:]


def test_character_comes_whole_with_its_last_byte():
    texts = [token.text for token in stream(Detokenizer(BYTE_LEVEL), BYTE_LEVEL.encode("a€b"))]
    assert texts == ["a", "", "", "€", "b"]


def test_end_token_does_not_swallow_the_text_before_it():
    *text, end = stream(Detokenizer(BYTE_FALLBACK), [*BYTE_FALLBACK.encode("a€"), EOS])
    assert ("".join(token.text for token in text), end.text, end.special) == ("a€", "</s>", True)


def test_resuming_after_settled_bytes_repeats_no_text():
    resumed = Detokenizer(BYTE_FALLBACK)
    resumed.resume(BYTE_FALLBACK.encode("a€"), "a€")
    assert [token.text for token in stream(resumed, BYTE_FALLBACK.encode("b"))] == [" b"]


@pytest.mark.parametrize(("mid_text", "text"), [(True, " b"), (False, "b")])
def test_first_word_keeps_its_space_only_after_other_text(mid_text, text):
    (token,) = stream(Detokenizer(BYTE_FALLBACK, mid_text=mid_text), BYTE_FALLBACK.encode("b"))
    assert token.text == text
