from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.net.sse import EventTooLarge, SseParser


def parse(*chunks, **options):
    parser = SseParser(**options)
    return [event.fields for chunk in chunks for event in parser.feed(chunk)]


def split_anywhere(data, stream):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=30)))
    return [stream[start:end] for start, end in pairwise([0, *cuts, len(stream)])]


lines = st.text("a: {}é🙂\u2028\u2029\x85\x0b\x0c\x1c\ufeff\0", max_size=8)
events = st.dictionaries(st.sampled_from(["data", "error"]), st.lists(lines, min_size=1), min_size=1)


@given(st.lists(events, max_size=5), st.sampled_from(["\n", "\r", "\r\n"]), st.booleans(), st.data())
def test_events_survive_any_split_and_line_ending(sent, newline, bom, data):
    text = "\ufeff" if bom else ""
    for event in sent:
        for name, values in event.items():
            text += "".join(f"{name}: {value}{newline}" for value in values) + f": comment{newline}"
        text += newline
    expected = [{name: "\n".join(values) for name, values in event.items()} for event in sent]
    stream = text.encode()
    assert parse(*split_anywhere(data, stream)) == expected
    assert parse(*(bytes([byte]) for byte in stream)) == expected


@given(st.lists(st.sampled_from([b"data", b":", b" ", b"\r", b"\n", b"\xff", b"\xef\xbb\xbf"])), st.data())
def test_splitting_never_changes_the_outcome_even_of_garbage(pieces, data):
    def outcome(*chunks):
        try:
            return parse(*chunks, max_event_bytes=12)
        except EventTooLarge:
            return "too large"

    stream = b"".join(pieces)
    assert outcome(*split_anywhere(data, stream)) == outcome(stream)


def test_unicode_separators_do_not_end_a_line():
    assert parse("data: x\u2028\u2029\x85y\n\n".encode()) == [{"data": "x\u2028\u2029\x85y"}]


def test_one_space_after_the_colon_is_optional():
    assert parse(b"data:a\n\ndata: a\n\ndata:  a\n\ndata\n\n") == [{"data": v} for v in ("a", "a", " a", "")]


def test_an_event_has_its_last_name_and_the_next_starts_without_one():
    first, second = SseParser().feed(b"event: a\nevent: ping\n\ndata: x\n\n")
    assert (first.name, first.data, second.name, second.data) == ("ping", None, "message", "x")


def test_an_unfinished_event_is_not_returned():
    assert parse(b"data: a\n\ndata: b\n") == [{"data": "a"}]


@pytest.mark.parametrize("piece", [b"x", b"data: x\n", b"data\n", b":"])
def test_an_endless_line_or_event_raises(piece):
    with pytest.raises(EventTooLarge):
        parse(*[piece] * 101, max_event_bytes=100)


def test_the_bound_is_for_one_event_and_ignores_keep_alives():
    assert len(parse(b":\n" * 500 + b"data: 0123456789\n\n" * 500, max_event_bytes=16)) == 500


@pytest.mark.parametrize(
    ("before", "fields"),
    [
        (b"", {"data": "b"}),
        (b"data: a\n", {"data": "a\nb"}),
        (b"event: error\n", {"event": "error", "data": "b"}),
        (b"data: a ", {"data": "a data: b"}),
    ],
)
def test_a_chunk_that_looks_like_a_whole_event_may_end_an_open_one(before, fields):
    parser = SseParser()
    parser.feed(b"data: first\n\n" + before)
    assert [event.fields for event in parser.feed(b"data: b\n\n")] == [fields]
