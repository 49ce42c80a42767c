"""Reads the values of a call's arguments, where a model does not write them as JSON. No I/O."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

MAX_DEPTH = 64
_MAX_SCHEMA_NODES = 64

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[^\s=:,<>\[\]{}()'\"][^=:,<>\[\]{}()'\"\n]{0,255}")
_NUMBER = re.compile(r"-?\d{1,400}(\.\d*)?([eE][-+]?\d{1,3})?")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_CONSTANT = re.compile("|".join(_CONSTANTS))
_QUOTE = re.compile(r"""<\|"\|>|<escape>|'''|\"\"\"|'|\"""")
_ESCAPE = re.compile(r"\\(?:[\\'\"abfnrtv0\n]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
# Templates write an apostrophe in a string unescaped, so a quote ends one only before punctuation.
_ESCAPE_OR_END = {
    quote: re.compile(rf"\\.|({quote})(?=\s{{0,64}}(?:[,:)\]}}]|\Z))", re.DOTALL)
    for quote in ("'''", '"""', "'", '"')
}
_JSON = json.JSONDecoder(strict=False)  # Models do write a line break inside a string.


def read_json(text: str, start: int) -> tuple[Any, int]:
    """The JSON value that follows `start`, and where it ends. Raises `ValueError`."""
    try:
        return _JSON.raw_decode(text, skip_space(text, start))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def skip_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


class LiteralReader:
    """Reads values as Python or Gemma writes them, from `position` on. Methods raise `ValueError`."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.position = position
        self._text = text

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("nested too deeply")
        if quote := self._match(_QUOTE):
            return self._string(quote[0])
        if self.take("{"):
            return dict(self.items("}", lambda: self.pair(":", depth + 1)))
        for opening, closing in ("[]", "()"):
            if self.take(opening):
                return self.items(closing, lambda: self.value(depth + 1))
        if number := self._match(_NUMBER):
            return float(number[0]) if number[1] or number[2] else int(number[0])
        if constant := self._match(_CONSTANT):
            return _CONSTANTS[constant[0]]
        raise ValueError("expected a value")

    def pair(self, separator: str, depth: int = 0) -> tuple[str, Any]:
        quote = self._match(_QUOTE)
        key = self._string(quote[0]) if quote else self.name()
        self.expect(separator)
        return key, self.value(depth)

    def items(self, closing: str, read: Callable[[], T]) -> list[T]:
        """Whatever `read` finds between commas, up to the closing bracket."""
        found = []
        while not self.take(closing):
            found.append(read())
            if not self.take(","):
                self.expect(closing)
                break
        return found

    def name(self) -> str:
        if not (name := self._match(_NAME)):
            raise ValueError("expected a name")
        return name[0].strip()

    def take(self, symbol: str) -> bool:
        """Move past the symbol, if it comes next."""
        start = skip_space(self._text, self.position)
        if found := self._text.startswith(symbol, start):
            self.position = start + len(symbol)
        return found

    def expect(self, symbol: str) -> None:
        if not self.take(symbol):
            raise ValueError(f"expected {symbol}")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, skip_space(self._text, self.position)):
            self.position = found.end()
        return found

    def _string(self, quote: str) -> str:
        start = self.position
        if quote not in _ESCAPE_OR_END:  # A token for a quote needs no escapes.
            end = self._text.index(quote, start)
            self.position = end + len(quote)
            return self._text[start:end]
        for found in _ESCAPE_OR_END[quote].finditer(self._text, start):
            if found[1]:
                self.position = found.end()
                body = self._text[start : found.start()]
                return _ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), body)
        raise ValueError("a string does not end")


def typed(text: str, key: str, schema: dict[str, Any]) -> Any:
    """An argument that was written as bare text, as the type that its tool's schema gives it.

    Text that is no value of that type stays text, and the check of the call then says what is wrong.
    """
    properties = [part.get("properties") for part in _alternatives(schema, schema)]
    own = [listed[key] for listed in properties if isinstance(listed, dict) and key in listed]
    types = {name for it in own for part in _alternatives(it, schema) for name in _types_of(part)}
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        value, end = read_json(text, 0)
    except ValueError:
        reader = LiteralReader(text)
        try:
            value, end = reader.value(), reader.position
        except ValueError:
            return text
    return text if text[end:].strip() or isinstance(value, str) else value


def _alternatives(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, and those that it refers to or combines."""
    waiting = [schema]
    for _ in range(_MAX_SCHEMA_NODES):
        if not waiting:
            return
        if isinstance(part := waiting.pop(), dict):
            yield part
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += part[key][:_MAX_SCHEMA_NODES] if isinstance(part.get(key), list) else []
            if isinstance(reference := part.get("$ref"), str):
                target: Any = root
                for step in reference.split("/", MAX_DEPTH)[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                waiting.append(target)


def _types_of(schema: dict[str, Any]) -> list[str]:
    declared = schema.get("type")
    types = [str(name) for name in declared] if isinstance(declared, list) else [str(declared)]
    allowed = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    if any(isinstance(value, str) for value in allowed):
        types.append("string")
    return [*types, "null"] if schema.get("nullable") else types
