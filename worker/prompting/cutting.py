"""Cuts a tool's result to a length. JSON stays valid, and every cut is marked for the model. No I/O."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from worker.protocol import storable

_CUT_MARK = "\n[The rest was cut.]"
_MIN_STRING_CHARS = 200
"""Lists lose items before strings get shorter than this, so that ids and URLs stay whole."""


class _Number(str):
    """A number as it was written. As a float, a long one would change."""


class _Limits(NamedTuple):
    """How much is kept of each string, list and object."""

    characters: int
    items: int
    fields: int


def cut(text: str, characters: int) -> str:
    """The text, within so many characters.

    Plain text loses its end. JSON loses the ends of its longest strings, then of its lists, and last of its
    objects, so that the model still reads the start of every passage and the fields that follow them.
    """
    if len(text) <= characters:
        return text
    if shorter := _cut_if_json(text, characters):
        return shorter
    # An MCP result may be a summary, and then a line with its structured content.
    start = text.rfind("\n") + 1
    if 0 < start <= characters // 2 and (shorter := _cut_if_json(text[start:], characters - start)):
        return text[:start] + shorter
    return _cut_text(text, characters)


def _cut_if_json(text: str, characters: int) -> str | None:
    if text.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            value = json.loads(text, parse_int=_Number, parse_float=_Number, strict=False)
            return storable(_cut_json(value, characters) or _cut_json(text, characters) or '""')
    return None


def _cut_text(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - len(_CUT_MARK)] + _CUT_MARK


def _cut_json(value: Any, room: int) -> str | None:
    """As much of a value as fits, or `None` if not even its first path does."""
    least, mark = min(_MIN_STRING_CHARS, room), len(_CUT_MARK)
    return (
        _most_that_fits(value, room, range(least, room + 1), lambda kept: _Limits(kept, room, room))
        or _most_that_fits(value, room, range(1, room), lambda kept: _Limits(least, kept, room))
        or _most_that_fits(value, room, range(1, room), lambda kept: _Limits(least, 1, kept))
        or _most_that_fits(value, room, range(mark, least), lambda kept: _Limits(kept, 1, 1))
    )


def _most_that_fits(value: Any, room: int, amounts: range, limits: Callable[[int], _Limits]) -> str | None:
    too_much = bisect_left(amounts, True, key=lambda kept: _written(value, limits(kept), room) is None)
    return _written(value, limits(amounts[too_much - 1]), room) if too_much else None


def _written(value: Any, limits: _Limits, room: int) -> str | None:
    """The value as JSON, or `None` as soon as that passes `room`. So a try costs little for any value."""
    pieces = []
    for piece in _pieces(value, limits):
        room -= len(piece)
        if room < 0:
            return None
        pieces.append(piece)
    return "".join(pieces)


def _pieces(value: Any, limits: _Limits) -> Iterator[str]:
    if isinstance(value, _Number):
        yield value
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value[: limits.items]):
            yield "," if index else ""
            yield from _pieces(item, limits)
        left = len(value) - limits.items
        yield f',"[{left} more were cut.]"]' if left > 0 else "]"
    elif isinstance(value, dict):
        yield "{"
        for index, (name, item) in enumerate(islice(value.items(), limits.fields)):
            yield "," if index else ""
            yield from _pieces(name, limits)
            yield ":"
            yield from _pieces(item, limits)
        left = len(value) - limits.fields
        yield f',"...":"[{left} more were cut.]"}}' if left > 0 else "}"
    else:
        shown = _cut_text(value, limits.characters) if isinstance(value, str) else value
        yield json.dumps(shown, ensure_ascii=False)
