"""Reads untrusted JSON or YAML within bounds."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import from_json

from worker.errors import ToolError

MAX_DEPTH = 100
MAX_VALUES = 1_000_000
"""Counted as if every YAML alias were written out."""

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]{1,30}|[0-9]{1,30}(\.[0-9]{0,30})?)([eE][-+]?[0-9]{1,3})?")
_TAG_DIRECTIVE = re.compile(r"(?:^|[\n\r\x85\u2028\u2029])\ufeff?%TAG[ \t]")
_STARTS_LIKE_JSON = re.compile(r"\s*(\{|//|/\*)")
# Each also matches a whole string, so that nothing inside one is changed.
_STRING = r'("(?:\\.|[^"\\])*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[}\]])", re.DOTALL)


class Unreadable(ToolError):
    """A document is absent or malformed, so a second try would not help. `reason` follows its name."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Its description {reason}.")
        self.reason = reason


def read(path: Path, max_bytes: int) -> tuple[dict[str, Any], int]:
    """The document in a file, and its size. Raises `Unreadable`. Reading blocks."""
    try:
        if not path.is_file():
            raise Unreadable("is not a file" if path.exists() else "does not exist")
        if path.stat().st_size > max_bytes:
            raise Unreadable("is too large")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise Unreadable("is not in UTF-8. Save it in that encoding") from None
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from None
    # YAML would find a meaning in some broken JSON, such as a Windows path with single backslashes.
    return parse(text, allow_yaml=not path.suffix.lower().startswith(".json")), len(data)


def parse(text: str, *, allow_yaml: bool = True) -> dict[str, Any]:
    """A document as the values that JSON can hold. Raises `Unreadable`."""
    document, problem = None, None
    is_like_json = _STARTS_LIKE_JSON.match(text)
    if is_like_json:
        try:
            return _from_json(text)
        except ValueError as error:
            problem = f"is not valid JSON: {error}"
    if allow_yaml or not is_like_json:
        try:
            document = _from_yaml(text)
        except (yaml.YAMLError, ValueError) as error:
            problem = problem or f"is not valid YAML: {_yaml_problem(error, text)}"
    if not isinstance(document, dict):
        raise Unreadable(problem or "is not a JSON or YAML object")
    return document


def _from_json(text: str) -> dict[str, Any]:
    """Read a JSON object, with the comments and trailing commas that editors allow in their settings."""
    try:
        return dict(from_json(text, allow_inf_nan=False))
    except ValueError:
        for extra in (_COMMENT, _TRAILING_COMMA):
            text = extra.sub(_string_or_blank, text)
        return dict(from_json(text, allow_inf_nan=False))


def _string_or_blank(found: re.Match[str]) -> str:
    """Keep a string, and make anything else spaces, so that an error still names the right place."""
    return found[1] or re.sub(r"[^\n]", " ", found[0])


def _yaml_problem(error: Exception, text: str) -> str:
    """What is wrong and where, without the parser's quotation of a line that may hold a secret."""
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, max(text.find(chr(int(error.character))), 0)) + 1
        return f"line {line} has a control character"
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return str(error)[:200]
    mark = error.problem_mark
    line_text = "".join(text.splitlines()[mark.line : mark.line + 1])
    if "\t" in line_text[: len(line_text) - len(line_text.lstrip())]:
        return f"line {mark.line + 1} is indented with a tab. Use spaces"
    return f"{error.problem} at line {mark.line + 1} column {mark.column + 1}"


@dataclass
class _OpenCollection:
    """A list or mapping whose end has not come yet. A mapping's keys and values alternate."""

    anchor: str | None
    is_mapping: bool
    values_before: int
    items: list[Any] = field(default_factory=list)

    def close(self) -> Any:
        if not self.is_mapping:
            return self.items
        keys = self.items[::2]
        if not all(isinstance(key, str) for key in keys):
            raise ValueError("a key is not text")
        own = dict(zip(keys, self.items[1::2], strict=True))
        inherited = own.pop("<<", [])
        merged: dict[str, Any] = {}
        for parent in reversed(inherited) if isinstance(inherited, list) else [inherited]:
            merged |= parent if isinstance(parent, dict) else {}
        return merged | own


def _from_yaml(text: str) -> Any:
    """Build a value from YAML events. `safe_load` has no bounds, and reads YAML 1.1, where NO is false."""
    # The parser's time grows with the square of their number, and no other thread can run meanwhile.
    if _TAG_DIRECTIVE.search(text):
        raise Unreadable("has a YAML %TAG directive. Remove that")
    stack = [_OpenCollection(None, False, 0)]
    anchors: dict[str | None, tuple[Any, int]] = {}
    values = 0
    for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        top = stack[-1]
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_OpenCollection(event.anchor, isinstance(event, yaml.MappingStartEvent), values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            stack.pop()
            value = top.close()
            stack[-1].items.append(value)
            anchors[top.anchor] = value, values - top.values_before
        elif isinstance(event, yaml.ScalarEvent):
            is_key = top.is_mapping and len(top.items) % 2 == 0
            value = plain_value(event.value) if event.implicit[0] and not is_key else event.value
            top.items.append(value)
            anchors[event.anchor] = value, 1
            values += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError("an alias of nothing, or of what it is a part of")
            value, size = anchors[event.anchor]
            top.items.append(value)
            values += size
        if values > MAX_VALUES or len(stack) > MAX_DEPTH:
            raise Unreadable("is too large or too deeply nested")
    return stack[0].items[0] if len(stack[0].items) == 1 else None


def plain_value(text: str) -> Any:
    """The value of an unquoted scalar, by YAML 1.2's rules."""
    if len(text) <= 5 and text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) and math.isfinite(float(text)) else text
