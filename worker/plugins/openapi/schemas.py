"""OpenAPI's references and schemas, as plain JSON schemas of bounded size. No I/O."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from yarl import URL

from worker.errors import ToolError
from worker.net.web import join
from worker.plugins.documents import plain_value

MAX_CHAINED_REFS = 32
MAX_NOTE_CHARS = 256
MAX_CHOICES = 512

_TYPES = ("null", "boolean", "object", "array", "number", "integer", "string")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
# Grammars refuse a format that they do not know.
_FORMATS = ("date", "date-time", "time", "duration", "email", "uuid", "uri", "hostname", "ipv4", "ipv6")


class MissingDocument(Exception):
    """A `$ref` points into a document that is not loaded. Fetch each of `urls`, and read again."""

    def __init__(self, *urls: URL) -> None:
        self.urls = urls


class Unusable(Exception):
    """One operation cannot be a tool, and the others are not affected. The message ends with the remedy."""


class TooLarge(Unusable):
    """A schema does not fit at this level of detail."""


@dataclass(frozen=True)
class SchemaNode:
    """A part of a document, of any shape, and that document's URL. No accessor copies a large part.

    A value in a mapping may be a node itself, for a section that came from another document.
    """

    value: Any
    base: URL

    def __getitem__(self, key: str) -> "SchemaNode":
        inner = self.value.get(key) if isinstance(self.value, dict) else None
        return inner if isinstance(inner, SchemaNode) else SchemaNode(inner, self.base)

    def child(self, step: str) -> "SchemaNode":
        """The part that one step of a JSON pointer leads to."""
        if isinstance(self.value, list) and step.isdecimal() and len(step) < 9:
            return SchemaNode(self.value[int(step)] if int(step) < len(self.value) else None, self.base)
        return self[step]

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def is_true(self) -> bool:
        return self.value is True or self.value == "true"

    @property
    def items(self) -> Iterator["SchemaNode"]:
        return (SchemaNode(item, self.base) for item in (self.value if isinstance(self.value, list) else ()))

    @property
    def keys(self) -> Collection[str]:
        return self.value.keys() if isinstance(self.value, dict) else ()


class References:
    """Follows `$ref`s among `documents`, which are keyed by the URL that was asked for.

    `effort` is a budget of steps for all work on them. Raises `ToolError` once it is spent.
    """

    def __init__(self, documents: Mapping[URL, SchemaNode], effort: int) -> None:
        self.unreadable: dict[URL, str] = {}
        """What is wrong with each document that was asked for in vain."""
        self._documents = documents
        self._effort = effort

    def spend(self, effort: int) -> None:
        self._effort -= effort
        if self._effort < 0:
            raise ToolError("Its description is too complex.")

    def follow(self, node: SchemaNode) -> SchemaNode:
        """What a node refers to, or else the node itself. Raises `MissingDocument` or `Unusable`."""
        steps = deque[str]()
        for _ in range(MAX_CHAINED_REFS):
            reference = node["$ref"].text
            self.spend(1 + len(reference) // 64)
            if not reference:
                return node
            place, _, pointer = reference.partition("#")
            url = join(node.base, place) if place else node.base
            shown = f"the $ref {reference.partition('?')[0][:MAX_NOTE_CHARS]!r}"
            if url.scheme == "file" and (node.base.scheme != "file" or url.host):
                raise Unusable(f"{shown} is to a file, which only a document on the same disk may name")
            if url in self.unreadable:
                raise Unusable(f"the target of {shown} {self.unreadable[url]}. Correct one of the two")
            if url not in self._documents:
                raise MissingDocument(url)
            node = self._documents[url]
            written = unquote(pointer).split("/")[1:]
            steps.extendleft(step.replace("~1", "/").replace("~0", "~") for step in reversed(written))
            # The way may lead through another `$ref`, as where all of `components` is in a file of its own.
            while steps and (steps[0] in node.keys or not node["$ref"].text):
                node = node.child(steps.popleft())
            if node.value is None or pointer[:1] not in ("", "/"):
                raise Unusable(f"{shown} points to nothing. Correct it")
        raise Unusable("a $ref leads only to itself. Point it at a schema")


class SchemaWriter:
    """Writes out references, keeping only what a model and a validator need.

    Where a schema contains itself, or lies below `depth`, only its type is kept. The result then accepts
    more than the original, never less. Raises `TooLarge` after about `room` characters. Descriptions
    are cut to `notes` characters.
    """

    def __init__(self, references: References, depth: int, notes: int, *, room: int, patterns: bool) -> None:
        self.dropped: set[str] = set()
        """The keywords that were left out because their values make no sense."""
        self.files = 0
        """How many of the schemas so far stood for a file's content."""
        self._references = references
        self._depth = depth
        self._room = room
        self._notes = notes
        self._patterns = patterns

    def write(self, node: SchemaNode, within: tuple[int, ...] = ()) -> dict[str, Any]:
        target = self._references.follow(node)
        schema = self._own_keywords(target)
        self.describe(schema, node["description"].text or target["description"].text)
        self.use_room(16)
        if id(target.value) in within or len(within) >= self._depth:
            return schema
        within = (*within, id(target.value))

        if target["items"].keys:
            schema["items"] = self.write(target["items"], within)
        self._add_properties(schema, target, within)
        # Two branches of a `oneOf` may look alike once they are cut, and then neither would do.
        for keyword in ("oneOf", "anyOf"):
            if choices := [self.write(choice, within) for choice in target[keyword].items]:
                schema["anyOf"] = choices
        for part in target["allOf"].items:
            schema = _merged(self.write(part, within), schema)
        is_nullable = target["nullable"].is_true or target["x-nullable"].is_true
        return {"anyOf": [schema, {"type": "null"}]} if is_nullable else schema

    def describe(self, schema: dict[str, Any], text: str) -> None:
        if note := text[: self._notes]:
            self.use_room(len(note))
            schema["description"] = note

    def _add_properties(self, schema: dict[str, Any], target: SchemaNode, within: tuple[int, ...]) -> None:
        properties, hidden = target["properties"], set()
        for name in properties.keys:
            self.use_room(len(name) + 4)
            if self._references.follow(properties[name])["readOnly"].is_true:
                hidden.add(name)
            else:
                schema.setdefault("properties", {})[name] = self.write(properties[name], within)
        required = dict.fromkeys(self._literal(name.text) for name in target["required"].items)
        if names := [name for name in required if name and name not in hidden]:
            schema["required"] = names
        if (others := target["additionalProperties"]).keys:
            schema["additionalProperties"] = self.write(others, within)
        elif isinstance(others.value, bool) and not target["patternProperties"].keys:
            schema["additionalProperties"] = others.value

    def _own_keywords(self, target: SchemaNode) -> dict[str, Any]:
        given = target.value if isinstance(target.value, dict) else {}
        schema: dict[str, Any] = {}
        kinds = given["type"][:8] if isinstance(given.get("type"), list) else [given.get("type")]
        written = [kind.lower() for kind in kinds if isinstance(kind, str) and len(kind) <= MAX_NOTE_CHARS]
        if any(kind not in _TYPES for kind in written):
            self.dropped.add("type")
        if kinds := [kind for kind in _TYPES if kind in written]:
            schema["type"] = kinds[0] if len(kinds) == 1 else kinds
        if "file" in written or given.get("format") in ("binary", "base64") or "contentMediaType" in given:
            self.files += 1
        schema |= self._limits(given)
        for bound in ("minimum", "maximum"):  # OpenAPI 3.0 has a flag where JSON Schema has a number.
            exclusive = f"exclusive{bound.title()}"
            if given.get(exclusive) is True and bound in schema:
                schema[exclusive] = schema.pop(bound)
        if given.get("format") in _FORMATS:
            schema["format"] = given["format"]
        if self._patterns and target["pattern"].text:
            schema["pattern"] = given["pattern"]
        if isinstance(given.get("enum"), list) and 0 < len(given["enum"]) <= MAX_CHOICES:
            schema["enum"] = [_as_type(choice, kinds) for choice in given["enum"]]
        for key in ("const", "default"):
            if given.get(key) is not None:
                schema[key] = _as_type(given[key], kinds)
        return {key: self._literal(value) for key, value in schema.items()}

    def _limits(self, given: dict[str, Any]) -> dict[str, int | float]:
        """A schema's bounds and counts. A number in quotes is read as that number."""
        limits = {}
        for key in (key for key in (*_BOUNDS, *_COUNTS) if given.get(key) is not None):
            value = _as_type(given[key], ["number"])
            if key in _COUNTS and type(value) is float and value.is_integer():
                value = int(value)
            if (type(value) is int and value >= 0) if key in _COUNTS else type(value) in (int, float):
                limits[key] = value
            elif not (key.startswith("exclusive") and isinstance(value, bool)):
                self.dropped.add(key)
        return limits

    def _literal(self, value: Any, depth: int = 0) -> Any:
        """Copy a value and measure it on the way, since YAML aliases can make a small text huge."""
        self.use_room(4 + (len(str(value)) if isinstance(value, str | int | float) else 0))
        if depth > 8:
            raise Unusable("a value in its schema is nested too deeply. Simplify its default or enum")
        if isinstance(value, list):
            return [self._literal(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {self._literal(key): self._literal(item, depth + 1) for key, item in value.items()}
        return value

    def use_room(self, characters: int) -> None:
        self._references.spend(1)
        self._room -= characters
        if self._room < 0:
            raise TooLarge("its schema is too large")


def _as_type(value: Any, kinds: list[Any]) -> Any:
    """A scalar as its schema's type has it, where the author left quotes out or put them in by mistake."""
    if kinds == ["string"] and isinstance(value, int | float):
        return str(value).lower()
    if kinds in (["integer"], ["number"], ["boolean"]) and isinstance(value, str) and value:
        return plain_value(value[:MAX_NOTE_CHARS])
    return value


def _merged(part: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """Two parts of an `allOf` as one object, which models and grammars take better than inheritance."""
    merged = part | whole
    if "properties" in part and "properties" in whole:
        merged["properties"] = whole["properties"] | part["properties"]
    if "required" in part and "required" in whole:
        merged["required"] = list(dict.fromkeys(whole["required"] + part["required"]))
    return merged
