"""Checks a call's arguments at a bounded cost. No I/O.

Schemas come from callers, and a small one can make a validator work for hours, or fill the memory. So
arguments are checked against a relaxed copy, which has no references, few patterns and a bounded size. The
copy never refuses what the schema allows.
"""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

import jsonschema_rs
from pydantic_core import to_json

from worker.protocol import JsonObject
from worker.protocol.schema_size import follow_pointer

MAX_COPY_BYTES = 2**20
"""The size of a relaxed copy, in which a slow keyword counts as large. What does not fit is left out."""
MAX_PATTERNS = 8
MAX_PATTERN_CHARS = 512
_MAX_DEPTH = 32
_SUBSCHEMA_BYTES = 256
_DIVISION_BYTES = 4096
_MAX_COMPILED_PATTERN_BYTES = 2**17
# Each part of a copy may meet each part of the arguments, so larger arguments than these get a smaller copy,
# and only smaller patterns. That has a floor, so that padding cannot turn an ordinary schema's check off.
_SMALL_ARGUMENT_VALUES = 128
_SMALL_ARGUMENT_BYTES = 4096
_MAX_SHRINKING = 16
# Folding the case of a large class takes milliseconds, before any limit on the pattern's size applies.
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z-]*i")
# A number beyond 64 bits, or with an exponent, is compared by arithmetic of arbitrary precision.
_LONG_NUMBER = re.compile(rb"[:,\[]-?(\d{19,}|[\d.]+e[+-]?\d+)")
_PLAIN = (
    *("type", "required", "minimum", "maximum", "enum", "const"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_EXCLUSIVE_BOUNDS = ("exclusiveMinimum", "exclusiveMaximum")


class _Allowance(NamedTuple):
    """How large a relaxed copy may be, and each of its patterns once compiled. With 0 it has no patterns."""

    size: int = MAX_COPY_BYTES
    pattern_size: int = 0


class ArgumentCheck:
    """Checks calls against one tool's schema.

    Making one takes time in proportion to the schema's text. It raises `ValueError` for something that is
    no JSON schema, or that refers to another document.
    """

    def __init__(self, schema: JsonObject) -> None:
        self._schema = schema
        self._compiled: tuple[_Allowance, jsonschema_rs.Draft202012Validator] | None = None
        self._compile(_Allowance(), expand=False)

    def problem(self, arguments: JsonObject) -> str | None:
        """What is wrong with the arguments, in a sentence for the model."""
        try:
            self._validator(_allowance_for(arguments)).validate(arguments)
        except jsonschema_rs.ValidationError as error:
            fits_none = error.schema_path[-1:] == ["else"] and error.schema_path[-3:-2] == ["allOf"]
            message = "it fits none of the schemas that are allowed there" if fits_none else error.message
            return f"Invalid {'.'.join(map(str, error.instance_path)) or 'arguments'}: {message}"
        return None

    def _validator(self, allowance: _Allowance) -> jsonschema_rs.Draft202012Validator:
        """A validator with the references expanded. It is made late, as most tools are never called."""
        if self._compiled is None or self._compiled[0] != allowance:
            self._compiled = allowance, self._strictest(allowance)
        return self._compiled[1]

    def _strictest(self, allowance: _Allowance) -> jsonschema_rs.Draft202012Validator:
        # A pattern may be too large, or need backtracking. And a long schema may be wrong only far down.
        for attempt in (allowance, allowance._replace(pattern_size=0)):
            try:
                return self._compile(attempt, expand=True)
            except ValueError:
                continue
        return self._compile(_Allowance(), expand=False)

    def _compile(self, allowance: _Allowance, *, expand: bool) -> jsonschema_rs.Draft202012Validator:
        relaxed = _Relaxer(self._schema, allowance, expand=expand).relax(self._schema)
        patterns = jsonschema_rs.RegexOptions(size_limit=allowance.pattern_size, dfa_size_limit=2**17)
        return jsonschema_rs.Draft202012Validator(relaxed, pattern_options=patterns)


def _allowance_for(arguments: JsonObject) -> _Allowance:
    text = to_json(arguments)
    values = text.count(b",") + text.count(b"[") + text.count(b"{") + len(text) // 256 + _long_digits(text)
    return _Allowance(
        size=MAX_COPY_BYTES // min(1 + values // _SMALL_ARGUMENT_VALUES, _MAX_SHRINKING),
        pattern_size=_MAX_COMPILED_PATTERN_BYTES
        // min(1 + len(text) // _SMALL_ARGUMENT_BYTES, _MAX_SHRINKING),
    )


def _long_digits(text: bytes) -> int:
    """How many digits the long numbers in a JSON array or object stand for, roughly."""
    return sum(300 if b"e" in number else len(number) for number in _LONG_NUMBER.findall(text))


class _Relaxer:
    """Makes one relaxed copy. Unless `expand` is set, a subschema is copied only at its first use."""

    def __init__(self, root: JsonObject, allowance: _Allowance, *, expand: bool) -> None:
        self._root = root
        self._room = allowance.size
        self._patterns = MAX_PATTERNS if allowance.pattern_size else 0
        self._expand = expand
        # By the `id` of a part of the schema, so that each is read once however often it is used.
        self._seen: set[int] = set()
        self._sizes: dict[int, int] = {}
        self._targets: dict[int, Any] = {}

    def relax(self, schema: Any, depth: int = 0) -> Any:
        if not self._spend(_SUBSCHEMA_BYTES) or depth > _MAX_DEPTH:
            return True
        if not isinstance(schema, dict):
            return schema if self._fits(schema) else True
        if id(schema) in self._seen and not self._expand:
            return True
        self._seen.add(id(schema))
        relaxed = self._assertions(schema)
        depth += 1
        if isinstance(properties := schema.get("properties"), dict):
            relaxed["properties"] = self._properties(properties, depth)
        has_all_properties = not isinstance(properties, dict) or len(relaxed["properties"]) == len(properties)
        for key, is_understood in (
            ("additionalProperties", has_all_properties and "patternProperties" not in schema),
            ("items", "prefixItems" not in schema),
        ):
            if is_understood and isinstance(schema.get(key), dict | bool):
                relaxed[key] = self.relax(schema[key], depth)
        parts = self._combinations(schema, depth)
        if isinstance(reference := schema.get("$ref"), str):
            parts.append(self.relax(self._target(reference), depth))
        return relaxed | {"allOf": parts} if parts else relaxed

    def _assertions(self, schema: JsonObject) -> dict[str, Any]:
        """The keywords that have no subschemas."""
        keys = [key for key in _PLAIN if key in schema]
        # Older drafts have these as switches.
        keys += [key for key in _EXCLUSIVE_BOUNDS if type(schema.get(key)) in (int, float)]
        if "multipleOf" in schema and self._spend(_DIVISION_BYTES):
            keys.append("multipleOf")
        pattern = schema.get("pattern")
        is_short = isinstance(pattern, str) and len(pattern) <= MAX_PATTERN_CHARS
        if self._patterns and is_short and not _IGNORES_CASE.search(str(pattern)):
            self._patterns -= 1
            keys.append("pattern")
        return {key: schema[key] for key in keys if self._fits(schema[key])}

    def _properties(self, properties: dict[str, Any], depth: int) -> dict[str, Any]:
        relaxed = {}
        for name, inner in properties.items():
            if self._room < _SUBSCHEMA_BYTES or not self._spend(len(name)):
                break
            relaxed[name] = self.relax(inner, depth)
        return relaxed

    def _combinations(self, schema: JsonObject, depth: int) -> list[Any]:
        parts: list[Any] = []
        for key in ("allOf", "anyOf", "oneOf"):
            listed = schema.get(key)
            if not isinstance(listed, list) or len(listed) * _SUBSCHEMA_BYTES > self._room:
                continue
            relaxed = [self.relax(inner, depth) for inner in listed]
            if key == "allOf":
                parts += [inner for inner in relaxed if inner is not True]
            elif not any(inner is True for inner in relaxed):
                # Under `if`, the validator does not collect every error of every alternative.
                parts.append({"if": {"anyOf": relaxed}, "else": False})
        return parts

    def _fits(self, value: Any) -> bool:
        """Spends the room for a copy of a JSON value, if there is enough."""
        if id(value) not in self._sizes:
            text = to_json([value])
            # Only strings are quick to compare. Any other item of a list costs as much as a subschema.
            is_words = isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {str})
            items = 0 if is_words else text.count(b",") + text.count(b"{") + text.count(b"[") - 1
            self._sizes[id(value)] = 4 * len(text) + _SUBSCHEMA_BYTES * (items + _long_digits(text))
        return self._spend(self._sizes[id(value)])

    def _spend(self, size: int) -> bool:
        if size > self._room:
            return False
        self._room -= size
        return True

    def _target(self, reference: str) -> Any:
        if id(reference) not in self._targets:
            if not reference.startswith("#"):
                raise ValueError("a schema may refer only to itself")
            is_anchor = reference != "#" and not reference.startswith("#/")
            found = True if is_anchor else follow_pointer(self._root, unquote(reference))
            if found is None:
                raise ValueError(f"{reference[:200]} leads nowhere")
            self._targets[id(reference)] = found
        return self._targets[id(reference)]
