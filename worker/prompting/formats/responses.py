"""Tells a model's answer from its reasoning and its tool calls, as they stream. No I/O."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import regex

from worker.prompting.formats import notation
from worker.prompting.formats.calls import RESULT_MARKERS, CallSyntax, read_calls
from worker.prompting.formats.notation import MAX_MARKUP_CHARS, Pattern, Spelling
from worker.protocol import ToolDefinition, UncheckedCall

_SLICE_CHARS = 256
_PROSE = r"""(?:[`'".,;:)]| \p{L})"""
"""What follows a call's marker in a sentence that only mentions it."""


@dataclass(frozen=True, kw_only=True)
class ThoughtSyntax:
    """One way to set reasoning apart from the answer. Its markup is in the notation of `notation`."""

    name: str
    opens: Spelling
    closes: Spelling
    after: str = ""
    """What the model writes between the thought's end and whatever follows it."""
    answer: str = ""
    """What the model writes before its answer, whether or not it has thought."""
    skips: tuple[Spelling, ...] = ()
    """Markup that is left out of the answer."""
    wrapper: tuple[str, ...] = ()
    """Markup that is left out of the answer if a thought came before, and is plain text otherwise."""
    telltales: tuple[str, ...] = ()
    """Text that only a template or a tokenizer with this syntax has."""
    holds_calls: bool = False
    """The model makes its calls without closing its thought."""
    always_calls: bool = False
    """Calls are part of this markup, so they have to be read even where no tool is on offer."""

    def written(self, thought: str) -> str:
        return notation.plain(self.opens) + thought + notation.plain(self.closes) + self.after


@dataclass(frozen=True, kw_only=True)
class ResponseFormat:
    """How a model marks its reasoning and its calls."""

    thought: ThoughtSyntax | None = None
    calls: CallSyntax | None = None
    skips: tuple[Spelling, ...] = ()
    """More markup that is left out of the answer."""

    @property
    def name(self) -> str:
        return "+".join(part.name for part in (self.thought, self.calls) if part)

    @cached_property
    def markers(self) -> frozenset[str]:
        spellings = [*self.skips, *((*self.calls.spellings, *RESULT_MARKERS) if self.calls else ())]
        if thought := self.thought:
            spellings += [thought.opens, thought.closes, thought.answer, *thought.skips]
        return frozenset(notation.markers(spellings))

    def opening_in(self, prompt: str) -> str:
        """The markup with which a prompt has opened a thought, or has closed one, for the model."""
        if self.thought is None:
            return ""
        either = notation.source(self.thought.opens, self.thought.closes)
        found = regex.search(rf"{either}\s*\Z", prompt[-MAX_MARKUP_CHARS:])
        return found[0] if found else ""

    def may_think(self, opening: str) -> bool:
        return self.thought is not None and not notation.pattern(self.thought.closes).match(opening)

    def finished_thought(self, opening: str, written: str) -> str:
        """What the model wrote up to the end of its thought, which is closed here if it did not do so."""
        text = opening + written
        start = len(text) - len(text.lstrip())
        if not self.thought or not (opened := notation.pattern(self.thought.opens).match(text, start)):
            return ""
        closed = notation.pattern(self.thought.closes).search(text, opened.end())
        whole = text[: closed.end()] if closed else text + notation.plain(self.thought.closes)
        return whole[len(opening) :] + self.thought.after


class _Place(enum.Enum):
    """Where in a response the reader is."""

    START = enum.auto()
    """No answer text has come since the last markup."""
    ANSWER = enum.auto()
    THOUGHT_START = enum.auto()
    THOUGHT = enum.auto()
    CALLS = enum.auto()


@cache
def _rules(
    format: ResponseFormat, place: _Place, has_thought: bool, thinks_in_tokens: bool
) -> list[tuple[Pattern, _Place]]:
    """The markup that counts in a place, and where each leads. Of two that match, the earlier wins.

    What leads to `ANSWER` only looks like markup, and is shown.
    """
    thought, rules = format.thought, []
    starts = format.calls.starts if format.calls else ()
    if thought and place is not _Place.ANSWER:
        rules.append((notation.pattern(thought.closes), _Place.START))
    if thought and place is not _Place.THOUGHT and (place is not _Place.ANSWER or thinks_in_tokens):
        rules.append((notation.pattern(thought.opens), _Place.THOUGHT_START))
    if thought and place in (_Place.THOUGHT_START, _Place.THOUGHT):
        return [*rules, (notation.pattern(*starts), _Place.CALLS)] if thought.holds_calls else rules
    tags = [it for it in starts if isinstance(it, str) and regex.fullmatch(notation.TAG, it)]
    if tags and place is _Place.ANSWER:
        rules.append((regex.compile(notation.source(*tags) + _PROSE), _Place.ANSWER))
    skips = (*(thought.skips if thought else ()), *(thought.wrapper if thought and has_thought else ()))
    targets = [(starts, _Place.CALLS), *(((it,), _Place.START) for it in skips + format.skips)]
    for spellings, target in targets:
        if counting := [it for it in spellings if place is _Place.START or not notation.is_leading(it)]:
            rules.append((notation.pattern(*counting), target))
    return rules


class ResponseReader:
    """Reads one pass of a model, token by token, in time that is linear in its text.

    What it finds does not depend on how plain text is split into tokens. `opening` is the markup with which
    the prompt has begun the response.
    """

    def __init__(
        self,
        format: ResponseFormat,
        *,
        opening: str = "",
        tools: Sequence[ToolDefinition] = (),
        one_call: bool = False,
    ) -> None:
        self.calls: list[UncheckedCall] = []
        self.done = False
        """The model has made its calls, and whatever else it writes is of no use."""
        self.has_thought = False
        self._format = format
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._one_call = one_call
        self._held = ""
        """Text that may be the start of markup."""
        self._space: list[str] = []
        """White space that is shown only if text follows it."""
        self._follows_markup = False
        self._specials: set[str] = set()
        self._thinks_in_tokens = False
        """The model opens its thoughts with a special token, so text that spells a marker is only text."""
        self._call_text: list[str] = []
        self._call_chars = self._chars_at_next_reading = 0
        self._enter(_Place.START)
        self.feed(opening, special=False)

    @property
    def is_thinking(self) -> bool:
        return self._place in (_Place.THOUGHT_START, _Place.THOUGHT)

    @property
    def is_calling(self) -> bool:
        return self._place is _Place.CALLS

    def feed(self, text: str, *, special: bool) -> tuple[str, str]:
        """The answer and the reasoning that a token adds."""
        if self.done or (special and text not in self._format.markers):
            return "", ""
        if special:
            self._note_special(text)
        elif self._thinks_in_tokens and self._place is _Place.THOUGHT and not self._held:
            return "", self._thought_text(text)
        if len(text) <= _SLICE_CHARS:
            return self._advance(self._held + text)
        # Each search for markup covers all of the text, so a long text goes in slices.
        slices = range(0, len(text), _SLICE_CHARS)
        parts = [self._advance(self._held + text[start : start + _SLICE_CHARS]) for start in slices]
        return "".join(answer for answer, _ in parts), "".join(reasoning for _, reasoning in parts)

    def finish(self) -> tuple[str, str]:
        """The answer and the reasoning that were held back. Only now are `calls` complete."""
        answer, reasoning = self._advance(self._held, is_last=True)
        if self.is_calling:
            self.calls, _ = self._read_calls()
        elif self._place is _Place.START and not self._follows_markup:
            answer += "".join(self._space)
        return answer, reasoning

    def _enter(self, place: _Place) -> None:
        self._place = place
        self.has_thought |= place is _Place.THOUGHT_START
        self._rules = _rules(self._format, place, self.has_thought, self._thinks_in_tokens)

    def _note_special(self, spelling: str) -> None:
        self._specials.add(spelling)
        thought = self._format.thought
        if thought and not self.is_thinking and notation.plain(thought.opens).startswith(spelling):
            self._thinks_in_tokens = True
            self._enter(self._place)

    def _advance(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        answer = reasoning = self._held = ""
        while text and not self.is_calling:
            at_start = self._place in (_Place.START, _Place.THOUGHT_START)
            if at_start:
                text = self._without_leading_space(text)
            found, target = self._first_markup(text, at_start, is_last)
            if at_start and found is None:
                if text:
                    answer += self._begin_text()
                continue
            before, text = (text[: found.start()], text[found.start() :]) if found else (text, "")
            if self.is_thinking:
                reasoning += self._thought_text(before)
            else:
                answer += self._without_specials(before)
            if found is None:
                break
            if found.partial:
                self._held = "" if is_last else text
                return answer, reasoning
            if target is _Place.ANSWER:
                answer, text = answer + self._without_specials(found[0]), text[len(found[0]) :]
                continue
            self._space, self._follows_markup = [], True
            self._enter(target)
            text = text if self.is_calling else text[len(found[0]) :]
        if self.is_calling:
            self._add_to_calls(text)
        return answer, reasoning

    def _first_markup(
        self, text: str, at_start: bool, is_last: bool
    ) -> tuple["regex.Match[str] | None", _Place]:
        """The earliest markup in the text, or what may become that. With `at_start`, only at its start."""
        first, first_target = None, self._place
        for pattern, target in self._rules:
            found = (pattern.match if at_start else pattern.search)(text, partial=True)
            if found is None or not found[0] or (found.partial and len(found[0]) > MAX_MARKUP_CHARS):
                continue
            # At the end, markup that was cut short is text after all, unless it has a whole marker.
            is_cut_short = is_last and found.partial
            if is_cut_short and (
                target is _Place.ANSWER or not found[0].startswith(tuple(self._format.markers))
            ):
                continue
            if first is None or found.start() < first.start():
                first, first_target = found, target
        return first, first_target

    def _without_leading_space(self, text: str) -> str:
        rest = text.lstrip()
        self._space.append(text[: len(text) - len(rest)])
        return rest

    def _begin_text(self) -> str:
        """Text has begun where markup could have. Returns the white space that belongs to it."""
        space = "".join(self._space)
        if self._follows_markup:  # Blank lines part the text from the markup, but indentation is its own.
            space = space.rpartition("\n")[2] if "\n" in space and not self.is_thinking else ""
        self._space = []
        self._enter(_Place.THOUGHT if self.is_thinking else _Place.ANSWER)
        return space

    def _thought_text(self, text: str) -> str:
        """The text, with its trailing white space held back in case the thought ends there."""
        body = text.rstrip()
        space = "".join(self._space) if body else ""
        if body:
            self._space = []
        self._space.append(text[len(body) :])
        return space + self._without_specials(body)

    def _without_specials(self, text: str) -> str:
        """A special token that stands where the format does not expect it is still not for showing."""
        for spelling in self._specials:
            text = text.replace(spelling, "")
        return text

    def _add_to_calls(self, text: str) -> None:
        self._call_text.append(text)
        self._call_chars += len(text)
        # Reading again only once the text has grown by a quarter keeps the total work linear.
        if self._call_chars >= self._chars_at_next_reading:
            self._chars_at_next_reading = self._call_chars * 5 // 4
            calls, is_over = self._read_calls()
            self.done = is_over or (self._one_call and len(calls) > 1 and bool(calls[0].name))

    def _read_calls(self) -> tuple[list[UncheckedCall], bool]:
        assert self._format.calls is not None
        ends = [self._format.thought.opens] if self._format.thought else []
        return read_calls("".join(self._call_text), self._format.calls, self._schemas, ends)
