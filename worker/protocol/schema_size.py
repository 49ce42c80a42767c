"""Bounds the size and depth that a request's JSON schemas have once their references are written out. No I/O.

Whatever compiles a schema, here or in a model server, pays for each use of a definition. So a few kilobytes
of `$ref`s can stand for gigabytes, or overflow a stack. The measure takes time linear in the schemas' text.

Every JSON value counts, under any keyword. A recursive definition cannot be written out, so it counts once,
and is as deep as one trip through all the definitions that it is recursive with.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from worker.errors import InvalidRequest
from worker.protocol.options import WorkParameters
from worker.protocol.values import JsonObject

MAX_EXPANDED_VALUES = 1_000_000
"""For all of a request's schemas together."""
MAX_EXPANDED_DEPTH = 1024
MAX_WRITTEN_CONTAINERS = 200_000
"""How many objects and arrays a request's schemas may have as they are sent. It keeps measuring quick."""
CHARS_PER_VALUE = 32
"""A string, or a key, counts as one more value for each so many characters."""

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ANCHORS = ("$anchor", "$dynamicAnchor")
_SPECIAL = frozenset({"$id", "id", *_REFERENCES, *_ANCHORS})
_DEFINITIONS = ("#/$defs", "#/definitions", "#/components/schemas")
_ROOT_URI = "https://schema.invalid/"


class Extent(NamedTuple):
    """A schema's expanded size, in JSON values, and how deeply its objects and arrays then nest."""

    values: int
    depth: int


def check_schemas(parameters: WorkParameters) -> None:
    """Raises `InvalidRequest` if the schemas of the tools and of the grammar are over a limit."""
    schemas = [("tools", tool.parameters) for tool in parameters.tools]
    if parameters.grammar is not None and not isinstance(parameters.grammar.value, str):
        schemas.append(("grammar", parameters.grammar.value))
    meter = SchemaMeter()
    for name, schema in schemas:
        try:
            meter.add(schema)
        except OverLimit as limit:
            raise InvalidRequest(str(limit), field=name) from None


class OverLimit(ValueError):
    """Schemas are too large or too deep. The message names the limit."""


class SchemaMeter:
    """Measures the schemas of one request, and stops as soon as they pass a limit."""

    def __init__(self) -> None:
        self.values = 0
        self._containers = 0

    def add(self, schema: JsonObject) -> Extent:
        """Counts a schema, and returns its extent. Raises `OverLimit`."""
        before = self.values
        extent = _expand(_Document(schema, self).pieces())
        # The schema has been counted as it is written, which is more if it has unused definitions.
        self.count(max(before + extent.values - self.values, 0))
        if extent.depth > MAX_EXPANDED_DEPTH:
            raise OverLimit(
                f"with every $ref written out, a schema may be {MAX_EXPANDED_DEPTH:,} levels deep"
            )
        return Extent(self.values - before, extent.depth)

    def count(self, values: int, containers: int = 0) -> None:
        self.values += values
        self._containers += containers
        if self.values > MAX_EXPANDED_VALUES:
            limit = f"{MAX_EXPANDED_VALUES:,} JSON values"
            raise OverLimit(f"with every $ref written out, a request's schemas may have {limit} together")
        if self._containers > MAX_WRITTEN_CONTAINERS:
            raise OverLimit(
                f"a request's schemas may have {MAX_WRITTEN_CONTAINERS:,} objects and arrays together"
            )


def _expand(pieces: list["_Piece"]) -> Extent:
    """The extent of a schema with these pieces. Far past the limit, its values are understated."""
    expanded: dict[_Piece, Extent] = {}
    recursive_values = 0
    for group in _components(pieces):
        used = [inner for piece in group for inner in piece.uses]
        outside = [expanded[inner] for inner in used if inner in expanded]
        values = sum(piece.values for piece in group) + sum(extent.values for extent in outside)
        depth = sum(piece.depth for piece in group) + max((extent.depth for extent in outside), default=0)
        if values > MAX_EXPANDED_VALUES:
            return Extent(values, depth)
        if len(outside) < len(used):
            recursive_values += values
            values = 0
        expanded.update(dict.fromkeys(group, Extent(values, depth)))
    largest = max(extent.values for extent in expanded.values())
    return Extent(largest + recursive_values, max(extent.depth for extent in expanded.values()))


@dataclass(slots=True, eq=False)
class _Piece:
    """A part of a schema that something refers to, without the other such parts inside it."""

    values: int = 0
    depth: int = 0
    uses: list["_Piece"] = field(default_factory=list)
    """The pieces that it contains or refers to, once for each use."""


class _Document:
    """An index of one schema's objects and arrays, and of its references. Raises `OverLimit`."""

    def __init__(self, root: JsonObject, meter: SchemaMeter) -> None:
        self._count = meter.count
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema"))[:64] else "$id"
        self._references: list[tuple[int, str, str]] = []
        self._named: dict[tuple[str, str], Any] = {(_ROOT_URI, ""): root}
        """Embedded schemas by URI and anchor."""
        self._resolved: dict[tuple[str, str], Any] = {}
        # Each container, its parent's number and its base URI. The list grows as it is read.
        self._nodes: list[tuple[Any, int, str]] = [(root, 0, _ROOT_URI)]
        self._sizes: list[int] = []
        for number, (node, _, base) in enumerate(self._nodes):
            self._read(node, number, base)

    def pieces(self) -> list[_Piece]:
        """The schema, cut at whatever is referred to. The root comes first."""
        targets = [
            (number, id(self._target(base, reference))) for number, base, reference in self._references
        ]
        # A definition is expanded where it is used, and not where it stands.
        tables = [self._target(_ROOT_URI, place) for place in _DEFINITIONS]
        definitions = {id(each) for table in tables if isinstance(table, dict) for each in table.values()}
        cuts = definitions | {target for _, target in targets}

        pieces: dict[int, _Piece] = {}
        owners: list[_Piece] = []
        depths: list[int] = []
        for (node, parent, _), size in zip(self._nodes, self._sizes, strict=True):
            if owners and id(node) not in cuts:
                piece, depth = owners[parent], depths[parent] + 1
            else:
                piece, depth = pieces.setdefault(id(node), _Piece()), 1
                if owners and id(node) not in definitions:
                    owners[parent].uses.append(piece)
            piece.values += size
            if depth > piece.depth:
                piece.depth = depth
            owners.append(piece)
            depths.append(depth)
        for number, target in targets:
            if target in pieces:
                owners[number].uses.append(pieces[target])
        return list(pieces.values())

    def _read(self, node: Any, number: int, base: str) -> None:
        nodes, values, chars = self._nodes, node, 0
        known = len(nodes)
        if isinstance(node, dict):
            values, chars = node.values(), sum(map(len, node))
            if special := _SPECIAL.intersection(node):
                base = self._note_names(node, special, number, base)
        for value in values:
            if isinstance(value, str):
                chars += len(value)
            elif isinstance(value, (dict, list)):
                nodes.append((value, number, base))
        size = len(node) + chars // CHARS_PER_VALUE
        self._count(size, len(nodes) - known)
        self._sizes.append(size)

    def _note_names(self, node: JsonObject, keywords: frozenset[str], number: int, base: str) -> str:
        """Records an object's id, anchors and references. Returns the base URI inside it."""
        if isinstance(identifier := node.get(self._id_keyword), str):
            base, anchor = self._locate(base, identifier)
            self._named.setdefault((base, anchor), node)
        for keyword in keywords:
            if not isinstance(value := node[keyword], str):
                continue
            if keyword in _REFERENCES:
                self._references.append((number, base, value))
            elif keyword in _ANCHORS:
                self._named.setdefault((base, value), node)
        return base

    def _locate(self, base: str, reference: str) -> tuple[str, str]:
        """The URI and the fragment that a reference stands for."""
        uri, _, fragment = reference.partition("#")
        if uri:
            # Joining is slow, and reads the base again each time, so it counts towards the limit.
            self._count(32 + (len(base) + len(uri)) // 4)
        try:
            return urljoin(base, uri), unquote(fragment)
        except ValueError:
            return uri, unquote(fragment)

    def _target(self, base: str, reference: str) -> Any:
        """What a reference leads to. `None` if that is nothing in this schema, which others will report."""
        if (base, reference) not in self._resolved:
            uri, fragment = self._locate(base, reference)
            found = self._named.get((uri, fragment))
            if found is None and fragment.startswith("/"):
                # Some compilers know nothing of ids, and follow every pointer from the root.
                starts = self._named.get((uri, "")), self._named[_ROOT_URI, ""]
                found = follow_pointer(starts[0], fragment) or follow_pointer(starts[1], fragment)
            self._resolved[base, reference] = found
        return self._resolved[base, reference]


def follow_pointer(root: Any, pointer: str) -> Any:
    """The value at a JSON pointer, or `None` if there is none."""
    found = root
    for step in pointer.split("/")[1:]:
        try:
            found = found[
                int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        except (LookupError, TypeError, ValueError):
            return None
    return found


def _components(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """The groups of pieces that lead to each other, each after all the groups that it uses.

    This is the path-based algorithm for strongly connected components, without recursion.
    """
    # Pieces that have been reached and are in no group yet, their places in that list, and the places at
    # which a group may begin.
    pending: list[_Piece] = []
    places: dict[_Piece, int | None] = {}
    starts: list[int] = []
    path: list[tuple[int | None, Iterator[_Piece]]] = [(None, iter(pieces))]
    while path:
        place, uses = path[-1]
        for piece in uses:
            if piece not in places:
                places[piece] = len(pending)
                starts.append(len(pending))
                path.append((len(pending), iter(piece.uses)))
                pending.append(piece)
                break
            if (earlier := places[piece]) is not None:
                while starts[-1] > earlier:
                    starts.pop()
        else:
            path.pop()
            if starts and starts[-1] == place:
                group = pending[starts.pop() :]
                del pending[place:]
                places.update(dict.fromkeys(group))
                yield group
