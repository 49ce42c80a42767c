"""The notation in which response formats spell their markup. No I/O.

A spelling is the text that a model writes, with these exceptions:

    white space        any white space, or none
    {name}, {key}      a tool's name, an argument's name
    {word}             any other word, such as a call's id
    ...                a short stretch of any text
    ^ at the start     the markup counts only where no answer text has come before it

Every spelling matches a bounded length, so a reader never has to hold back much text.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

import regex

Pattern: TypeAlias = "regex.Pattern[str]"
Spelling: TypeAlias = "str | Pattern"
"""In this notation, or a checkpoint's own regular expression."""

MAX_MARKUP_CHARS = 1024
TAG = r"<[^<>\s]{1,64}(?: [a-z_]{1,16})?>|\[/?[A-Z][A-Z_ ]{1,32}\]"
"""What a whole marker looks like, in any format."""
SPACE = r"\s{0,64}"

_WORD = r'[^\s<>\[\]{}()"]{1,256}'
_PLACEHOLDERS = {
    "{name}": f"(?P<name>{_WORD})",
    "{key}": r'(?P<key>[^<>"\n]{1,256})',
    "{word}": _WORD,
    "...": r"(?s:.{0,80}?)",
}
_PIECES = re.compile(f"({'|'.join(map(re.escape, _PLACEHOLDERS))}|\\s+)")


def source(*spellings: Spelling) -> str:
    """A regular expression for any of the spellings. With none, it matches nothing."""
    return f"(?:{'|'.join(map(_source, spellings)) or '(?!)'})"


@cache
def pattern(*spellings: Spelling) -> Pattern:
    return regex.compile(source(*spellings))


def is_leading(spelling: Spelling) -> bool:
    return isinstance(spelling, str) and spelling.startswith("^")


def plain(spelling: Spelling) -> str:
    """The spelling as text, near enough to look for a marker in it."""
    if isinstance(spelling, str):
        return spelling.removeprefix("^")
    return re.sub(r"\\[sn][*+?]?", " ", spelling.pattern).replace("\\", "").strip()


def markers(spellings: Iterable[Spelling]) -> set[str]:
    """The tags in the spellings, and the starts of those that hold a name, such as `<function=`."""
    texts = [re.sub(r"\(\?P?<\w+>|\{\w+\}", "\n", plain(spelling)) for spelling in spellings]
    return {marker for text in texts for marker in re.findall(f"{TAG}|<[^<>\\s]{{3,64}}", text)}


def _source(spelling: Spelling) -> str:
    if not isinstance(spelling, str):
        return f"(?s:{spelling.pattern})"
    pieces = _PIECES.split(spelling.removeprefix("^"))
    return "".join(
        SPACE if piece.isspace() else _PLACEHOLDERS.get(piece, re.escape(piece)) for piece in pieces
    )
