"""Checks a call's arguments at a bounded cost. No I/O.

Schemas come from callers, and a small one can make a validator work for hours. So arguments are checked
against a relaxed copy, without references and with few patterns. It never refuses what the schema allows.
"""

from functools import cached_property
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from worker.protocol import JsonObject

MAX_NODES = 2000
MAX_PATTERNS = 8
_MAX_DEPTH = 32
_PATTERNS = jsonschema_rs.RegexOptions(size_limit=2**17)
_PLAIN = {
    *("type", "enum", "const", "required", "minimum", "maximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_EXCLUSIVE_BOUNDS = ("exclusiveMinimum", "exclusiveMaximum")
_LISTS = {"allOf": "allOf", "anyOf": "anyOf", "oneOf": "anyOf"}


class ArgumentCheck:
    """Checks calls against one tool's schema.

    Making one raises `ValueError` for something that is no JSON schema, or that refers to another document.
    """

    def __init__(self, schema: JsonObject) -> None:
        self._schema = schema
        self._without_patterns = jsonschema_rs.Draft202012Validator(_Relaxer(schema, 0).relax(schema))

    def problem(self, arguments: JsonObject) -> str | None:
        try:
            self._validator.validate(arguments)
        except jsonschema_rs.ValidationError as error:
            return f"Invalid {'.'.join(map(str, error.instance_path)) or 'arguments'}: {error.message}"
        return None

    @cached_property
    def _validator(self) -> jsonschema_rs.Draft202012Validator:
        """The validator with patterns. It is made late: they are costly, and most tools are never called."""
        try:
            relaxed = _Relaxer(self._schema, MAX_PATTERNS).relax(self._schema)
            return jsonschema_rs.Draft202012Validator(relaxed, pattern_options=_PATTERNS)
        except ValueError:  # A pattern is too large, or needs backtracking.
            return self._without_patterns


class _Relaxer:
    """Makes a schema's relaxed copy, within a budget of nodes and patterns."""

    def __init__(self, root: JsonObject, patterns: int) -> None:
        self._root = root
        self._nodes = MAX_NODES
        self._patterns = patterns

    def relax(self, schema: Any, depth: int = 0) -> Any:
        self._nodes -= 1
        if self._nodes < 0 or depth > _MAX_DEPTH:
            return True
        if not isinstance(schema, dict):
            return schema
        relaxed = {key: schema[key] for key in _PLAIN if key in schema}
        for key in ("enum", "required"):
            self._nodes -= len(relaxed[key]) // 16 if isinstance(relaxed.get(key), list) else 0
        # Older drafts have these as switches.
        relaxed |= {key: schema[key] for key in _EXCLUSIVE_BOUNDS if type(schema.get(key)) in (int, float)}
        if "pattern" in schema and self._patterns:
            relaxed["pattern"], self._patterns = schema["pattern"], self._patterns - 1

        depth += 1
        if isinstance(properties := schema.get("properties"), dict):
            if len(properties) > self._nodes:
                return relaxed
            relaxed["properties"] = {name: self.relax(inner, depth) for name, inner in properties.items()}
        for key, narrowed_by in (("additionalProperties", "patternProperties"), ("items", "prefixItems")):
            if isinstance(schema.get(key), dict | bool) and narrowed_by not in schema:
                relaxed[key] = self.relax(schema[key], depth)
        parts = [
            {kind: [self.relax(inner, depth) for inner in schema[key]]}
            for key, kind in _LISTS.items()
            if isinstance(schema.get(key), list) and len(schema[key]) < self._nodes
        ]
        if isinstance(reference := schema.get("$ref"), str):
            parts.append(self.relax(self._target(reference), depth))
        return relaxed | {"allOf": parts} if parts else relaxed

    def _target(self, reference: str) -> Any:
        if not reference.startswith("#"):
            raise ValueError("a schema may refer only to itself")
        if reference != "#" and not reference.startswith("#/"):
            return True
        found: Any = self._root
        for step in reference.split("/")[1:]:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(name) if isinstance(found, list) else name]
            except (LookupError, TypeError, ValueError):
                raise ValueError(f"{reference} leads nowhere") from None
        return found
