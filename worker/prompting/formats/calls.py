"""How a model spells its tool calls, as data, and the reading of them. No I/O.

A call's body is parsed, not searched for its closing marker, so a string in it may hold any marker.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import regex

from worker.prompting.formats import notation
from worker.prompting.formats.notation import Pattern, Spelling
from worker.prompting.formats.values import LiteralReader, read_json, skip_space, typed
from worker.protocol import JsonObject, UncheckedCall

EXAMPLE_NAME, EXAMPLE_KEY, EXAMPLE_VALUE = "tool_name", "argument_name", "value"
UNREADABLE = UncheckedCall(name="", arguments="")
MAX_GAP_CHARS = 256
"""The most text between two calls. A model that writes more has made its calls, and is rambling."""
_MAX_CALLS = 512
"""More than a turn may make, so that the model is told of that limit. Past this it is in a loop."""
_MAX_UNREADABLE_CALLS = 16
# A model that writes one of these after a call is making up its result.
RESULT_MARKERS = (
    *("<tool_response>", "<|tool_response>", "<|observation|>", "[TOOL_RESULTS]"),
    *("<|START_TOOL_RESULT|>", "<\uff5ctool\u2581output\u2581begin\uff5c>"),
)

Call = tuple[str, Any]
"""A tool's name and its arguments."""


class BareText(str):
    """An argument whose type the model did not write down, so that its tool's schema has to say."""


class Body(Protocol):
    """The part of a call that follows its opening."""

    def read(self, text: str, opening: "regex.Match[str]", closes: Pattern) -> tuple[list[Call], int]:
        """The calls, and where their text ends. Raises `ValueError`."""


@dataclass(frozen=True)
class JsonCalls:
    """JSON objects that each hold a name and arguments, alone or in a list."""

    def read(self, text: str, opening: "regex.Match[str]", closes: Pattern) -> tuple[list[Call], int]:
        value, end = read_json(text, opening.end())
        calls = calls_in(value)
        while another := _ANOTHER_OBJECT.match(text, end):
            value, end = read_json(text, another.end())
            calls += calls_in(value)
        return calls, end


_ANOTHER_OBJECT = re.compile(r'[\s,;]*(?=\{\s*")')


@dataclass(frozen=True)
class Arguments:
    """An object of arguments, after an opening that holds the name."""

    is_json: bool = True

    def read(self, text: str, opening: "regex.Match[str]", closes: Pattern) -> tuple[list[Call], int]:
        start = skip_space(text, opening.end())
        if closes.match(text, start):
            return [(opening["name"], {})], start
        if self.is_json:
            arguments, end = read_json(text, start)
        else:
            reader = LiteralReader(text, start)
            arguments, end = reader.value(), reader.position
        return [(opening["name"], arguments)], end


@dataclass(frozen=True)
class Tags:
    """Each argument as bare text between tags, after an opening that holds the name."""

    key: str
    """All that comes before a value."""
    value_end: str
    is_padded: bool = False
    """A value stands on lines of its own."""

    def read(self, text: str, opening: "regex.Match[str]", closes: Pattern) -> tuple[list[Call], int]:
        key, space = notation.pattern(self.key), notation.SPACE
        # A value may hold its own closing tag, so that counts only before the next key or the call's end.
        value_end = regex.compile(
            rf"{notation.source(self.value_end)}(?={space}(?:{key.pattern}|{closes.pattern}|\Z))"
        )
        arguments, position = {}, skip_space(text, opening.end())
        while found := key.match(text, position):
            if not (end := value_end.search(text, found.end())):
                raise ValueError("a value does not end")
            value = text[found.end() : end.start()]
            if self._holds_a_key(value.rpartition(self.value_end)[2]):
                raise ValueError("a closing tag is missing, so this value runs into the next")
            value = value.removeprefix("\n").removesuffix("\n") if self.is_padded else value
            arguments[found["key"].strip()] = BareText(value)
            position = skip_space(text, end.end())
        if not (closes.match(text, position) or (arguments and position == len(text))):
            raise ValueError("expected an argument")
        return [(opening["name"], arguments)], position

    def _holds_a_key(self, text: str) -> bool:
        """Whether an argument begins in the text. Where each has a line, one inside a line is only quoted."""
        keys = notation.pattern(self.key).finditer(text)
        return any(not self.is_padded or text.endswith("\n", 0, key.start()) for key in keys)


@dataclass(frozen=True)
class PythonCalls:
    """Function calls with keyword arguments, in a list or one on a line."""

    def read(self, text: str, opening: "regex.Match[str]", closes: Pattern) -> tuple[list[Call], int]:
        reader = LiteralReader(text, opening.end())

        def call() -> Call:
            name = reader.name()
            reader.expect("(")
            return name, dict(reader.items(")", lambda: reader.pair("=")))

        if reader.take("["):
            return reader.items("]", call), reader.position
        calls = [call()]
        while another := _ANOTHER_FUNCTION.match(text, reader.position):
            reader.position = another.end()
            calls.append(call())
        return calls, reader.position


_ANOTHER_FUNCTION = re.compile(r"[\s,;]*(?=[\w.-]{1,256}\()")


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """One way to spell tool calls. Its markup is in the notation of `notation`."""

    name: str
    body: Body
    opens: tuple[Spelling, ...] = ()
    """All that comes before a call's body."""
    closes: tuple[Spelling, ...] = ()
    section: tuple[Spelling, ...] = ()
    """What may come before that. Once the model has written it, a call is due."""
    bare: tuple[str, ...] = ()
    """The start of a body, where a call has no marker and is known by that alone."""
    example: str = ""
    """A call of `EXAMPLE_NAME`, for telling a model how to write one."""
    telltales: tuple[str, ...] = ()
    """Text that only a template with this syntax has, where that may have none of the markup."""
    call_id: str = ""
    """The form that a call's id must have in a prompt, where the model reads meaning into it."""

    @property
    def starts(self) -> tuple[Spelling, ...]:
        return (*self.section, *self.opens, *self.bare)

    @property
    def in_body(self) -> tuple[Spelling, ...]:
        return (self.body.key, self.body.value_end) if isinstance(self.body, Tags) else ()

    @property
    def spellings(self) -> tuple[Spelling, ...]:
        return (*self.section, *self.opens, *self.closes, *self.in_body, self.example)

    @property
    def lead(self) -> str:
        """The start of a call. A model whose prompt ends in it goes on to write one."""
        lead = self.example.partition(EXAMPLE_NAME)[0]
        return lead.partition("{")[0] or lead if isinstance(self.body, JsonCalls) else lead

    @cached_property
    def opening(self) -> Pattern:
        opens, bare = notation.source(*self.opens), notation.source(*self.bare)
        return regex.compile(f"{opens}|{notation.source(*self.section)}{notation.SPACE}{opens}|(?={bare})")


def read_calls(
    text: str, syntax: CallSyntax, schemas: Mapping[str, JsonObject], ends: Sequence[Spelling] = ()
) -> tuple[list[UncheckedCall], bool]:
    """The calls in a text that starts with one, and whether no more text could add to them.

    A call that cannot be read is there as `UNREADABLE`. No call counts after one of `ends`.
    """
    calls: list[UncheckedCall] = []
    start_or_end = notation.pattern(*syntax.starts, *ends, *RESULT_MARKERS)
    starts, closes = notation.pattern(*syntax.starts), notation.pattern(*syntax.closes)
    position, gap, unreadable = 0, MAX_GAP_CHARS, 0
    while unreadable < _MAX_UNREADABLE_CALLS:
        if len(calls) >= _MAX_CALLS:
            return calls, not unreadable and position < len(text)
        horizon = position + gap + notation.MAX_MARKUP_CHARS
        if not (start := start_or_end.search(text, position, horizon)) or start.start() > position + gap:
            return calls, not unreadable and len(text) > horizon
        if not starts.match(text, start.start()):
            return calls, not unreadable
        opening = syntax.opening.match(text, start.start())
        try:
            if opening is None:
                raise ValueError("no call begins here")
            found, end = syntax.body.read(text, opening, closes)
            if not found:
                raise ValueError("the list of calls is empty")
            calls += [_unchecked(name, arguments, schemas.get(name, {})) for name, arguments in found]
            position, gap = max(end, start.end()), MAX_GAP_CHARS
        except (ValueError, RecursionError):
            calls.append(UNREADABLE)
            closing = closes.search(text, start.end())
            if closing is None and syntax.closes:
                break  # All the rest is this call's.
            position = closing.end() if closing else (opening or start).end() + 1
            gap, unreadable = len(text), unreadable + 1
    return calls, False


def calls_in(value: Any) -> list[Call]:
    """The calls in a JSON value, under any of the keys that models use. A name is empty if there is none."""
    match value:
        case list(items) | {"tool_calls": list(items)}:
            return [call for item in items for call in calls_in(item)]
        case {"function": dict(function)}:
            return calls_in(function)
        case {"name": str(name)} | {"tool_name": str(name)}:
            keys = [key for key in value if key not in ("name", "tool_name", "type", "id", "tool_call_id")]
            own = next((key for key in ("arguments", "parameters", "args") if key in value), None)
            # Arguments beside the name would be lost in silence.
            return [(name, value[own])] if own else [("" if keys else name, {})]
        case dict() if len(value) == 1 and "arguments" not in value:
            [(name, arguments)] = value.items()
            return [(name if isinstance(arguments, dict) else "", arguments)]
    return [("", {})]


def _unchecked(name: str, arguments: Any, schema: JsonObject) -> UncheckedCall:
    if not name:
        return UNREADABLE
    if isinstance(arguments, dict):
        arguments = {
            key: typed(str(value), key, schema) if isinstance(value, BareText) else value
            for key, value in arguments.items()
        }
    if not isinstance(arguments, str):
        arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    return UncheckedCall(name=name, arguments=arguments)
