"""Reads untrusted JSON or YAML within bounds. No I/O."""

import math
import re
from dataclasses import dataclass, field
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


def parse(text: str) -> dict[str, Any]:
    """A document as the values that JSON can hold. Raises `ToolError`."""
    try:
        document = from_json(text, allow_inf_nan=False)
    except ValueError:
        try:
            document = _from_yaml(text)
        except (yaml.YAMLError, ValueError):
            document = None
    if not isinstance(document, dict):
        raise ToolError("Its description is not a JSON or YAML object.")
    return document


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
        raise ToolError("Its description has a YAML %TAG directive. Remove that.")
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
            value = _plain(event.value) if event.implicit[0] and not is_key else event.value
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
            raise ToolError("Its description is too large or too deeply nested.")
    return stack[0].items[0] if len(stack[0].items) == 1 else None


def _plain(text: str) -> Any:
    """The value of an unquoted scalar, by YAML 1.2's rules."""
    if len(text) <= 5 and text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) and math.isfinite(float(text)) else text
