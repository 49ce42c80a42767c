"""Speculation by prompt lookup: guesses that a reply goes on as an earlier passage of its text did.

The guessed tokens are a draft. One step computes the logits after each of them, and the engine keeps the
draft for as long as the sampler draws the same tokens. A draft therefore changes speed and nothing else.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import count

MAX_DRAFT_TOKENS = 15

# The lengths of the n-grams that are indexed, longest first.
_NGRAM_SIZES = (3, 2, 1)
# How often a guess is right after a match of 1, 2, ... tokens, until a reply has shown its own rates.
_USUAL_HIT_RATES = (0.15, 0.4, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9)
_LONG_MATCH = len(_USUAL_HIT_RATES)
# The weight of the latest guess in a hit rate.
_LEARNING_RATE = 0.1
# No step is so empty that a less likely token pays for its row.
_MIN_CHANCE = 0.2


class PromptLookup:
    """Finds where the end of one growing text occurred before, and learns how often that predicts it.

    Every guess is checked against the token that came, whether it was drafted or not. So a reply that has
    stopped drafting starts again as soon as it copies, and finding that out costs no row.
    """

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        """For each n-gram, the position after its latest occurrence."""
        self._read = 0
        self._source = 0
        """The position of the token that is expected to come again next."""
        self._matched = 0
        """How many tokens before `_source` equal the end of the text, up to `_LONG_MATCH`."""
        self._hit_rates = dict(enumerate(_USUAL_HIT_RATES, 1))

    def guesses(self, tokens: list[int]) -> Iterator[tuple[int, float]]:
        """The tokens that may come next, each with the chance that it and all before it are right.

        Each call has the earlier `tokens` as a prefix, and pays only for the new ones.
        """
        self._catch_up(tokens)
        if not self._matched:
            return
        # A passage that reaches the end of the text is a loop, and goes round again.
        period, chance = len(tokens) - self._source, 1.0
        for offset in range(MAX_DRAFT_TOKENS):
            chance *= self._hit_rates[min(self._matched + offset, _LONG_MATCH)]
            yield tokens[self._source + offset % period], chance

    def _catch_up(self, tokens: list[int]) -> None:
        if not self._read:
            self._read = len(tokens) - 1
            for size in _NGRAM_SIZES:
                ngrams = zip(*(tokens[offset : self._read] for offset in range(size)), strict=False)
                self._followers.update(zip(ngrams, count(size), strict=False))
        for position in range(self._read, len(tokens)):
            self._check_guess(tokens, position)
            self._look_up(tokens, position + 1)
        self._read = len(tokens)

    def _check_guess(self, tokens: list[int], position: int) -> None:
        if self._matched:
            is_hit = tokens[self._source] == tokens[position]
            self._hit_rates[self._matched] += _LEARNING_RATE * (is_hit - self._hit_rates[self._matched])
            self._source += 1
            self._matched = min(self._matched + 1, _LONG_MATCH) if is_hit else 0

    def _look_up(self, tokens: list[int], end: int) -> None:
        """Indexes the n-grams that end at `end`, and moves to an earlier one if it is a longer match."""
        for size in _NGRAM_SIZES:
            if size > end:
                continue
            ngram = tuple(tokens[end - size : end])
            if size > self._matched and (source := self._followers.get(ngram)) is not None:
                self._source, self._matched = source, _common_ending(tokens, source, end)
            self._followers[ngram] = end


def _common_ending(tokens: list[int], earlier: int, later: int) -> int:
    """How many tokens before the two positions are the same, up to `_LONG_MATCH`."""
    length = 0
    while length < min(earlier, _LONG_MATCH) and tokens[earlier - length - 1] == tokens[later - length - 1]:
        length += 1
    return length


def choose_drafts(
    guesses: Sequence[Iterator[tuple[int, float]]], rows: int, max_rows: int
) -> list[list[int]]:
    """A draft from each sequence's guesses, for a step that has `rows` rows without them.

    The likeliest tokens go first. A row is nearly free while a step waits for memory, and costs as much as
    any other token once the step is full. So the fuller the step, the likelier a token has to be.
    """
    drafts: list[list[int]] = [[] for _ in guesses]
    ranked = heapq.merge(*map(_ranked, count(), guesses), key=lambda guess: guess[0], reverse=True)
    for row, (chance, number, token) in zip(range(rows, max_rows), ranked, strict=False):
        if chance < max(_MIN_CHANCE, row / max_rows):
            break
        drafts[number].append(token)
    return drafts


def _ranked(number: int, guesses: Iterator[tuple[int, float]]) -> Iterator[tuple[float, int, int]]:
    return ((chance, number, token) for token, chance in guesses)
