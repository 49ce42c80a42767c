import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.reply.stops import StopMatcher

LETTERS = "ab\n🙂"
STOPS = st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=4)
PIECES = st.lists(st.text(LETTERS, max_size=4), max_size=12)


def expected(text, stops):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end - len(stop)], stop
    return text, None


@given(PIECES, STOPS)
@settings(max_examples=500)
def test_any_split_gives_the_text_before_the_first_completed_stop(pieces, stops):
    matcher = StopMatcher(stops)
    shown = "".join(map(matcher.feed, pieces)) + matcher.flush()
    assert (shown, matcher.matched) == expected("".join(pieces), stops)


@given(PIECES, STOPS)
@settings(max_examples=500)
def test_only_what_could_begin_a_stop_is_held_back(pieces, stops):
    matcher, text, shown = StopMatcher(stops), "", ""
    for piece in pieces:
        text, shown = text + piece, shown + matcher.feed(piece)
        if matcher.stopped:
            return
        ends = [text[start:] for start in range(len(text))]
        assert text.removeprefix(shown) == next((e for e in ends if any(s.startswith(e) for s in stops)), "")


@pytest.mark.parametrize(("spelling", "stops"), [("<|user|>", True), ("<pad>", False), ("", False)])
def test_a_special_token_matches_a_stop_that_begins_with_it(spelling, stops):
    matcher = StopMatcher(["<|user|>\n"])
    matcher.feed_special(spelling)
    assert matcher.matched == ("<|user|>\n" if stops else None)
