"""The operations of an OpenAPI document. No I/O."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from yarl import URL

from worker.errors import ToolError
from worker.net.endpoint import HEADER_NAME
from worker.net.web import join
from worker.plugins.decorators import as_tool_name, unused_name
from worker.plugins.openapi.schemas import (
    MAX_NOTE_CHARS,
    References,
    SchemaNode,
    SchemaWriter,
    TooLarge,
    Unusable,
)
from worker.plugins.remote import check_schema
from worker.protocol import ToolDefinition

FORM = "application/x-www-form-urlencoded"
MAX_DESCRIPTION_CHARS = 512
MAX_PATH_CHARS = 1024
MAX_SCHEMA_CHARS = 12_000
"""A rough limit. A larger schema loses its deepest levels, and then its descriptions."""
PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")

METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace")
_DETAIL_LEVELS = [(depth, MAX_NOTE_CHARS) for depth in (12, 6, 4, 2, 1)] + [(1, 64), (1, 0)]
"""The depth of a schema and the length of its descriptions, from the fullest to the barest."""
_JSON = re.compile(r"application/([\w.-]+\+)?json", re.ASCII)
_NOT_FOR_A_MODEL = re.compile(
    r"accept(-encoding)?|authorization|connection|content-(encoding|length|type)|cookie|expect|forwarded|host"
    r"|idempotency-key|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|x-forwarded-.*"
    r"|x-(http-)?method(-override)?",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Parameter:
    """Where one of a tool's arguments goes in the HTTP request, and how it is written there."""

    name: str
    place: str
    """`path`, `query`, `header`, `field` for one property of the body, or `body` for all of it."""
    style: str = ""
    explode: bool = True
    as_json: bool = False


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One method of one path: the tool that the model sees, and how to make its request."""

    definition: ToolDefinition
    method: str
    server: URL
    path: str
    parameters: dict[str, Parameter]
    """Where each of the tool's arguments goes, by its name."""
    media_type: str | None
    needs_body: bool


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Which operations and parameters of a document to read."""

    patterns: bool = True
    """Whether to keep regular expressions, which a stranger could make slow."""
    supplied: frozenset[tuple[str, str]] = frozenset()
    """The place and lower-case name of each parameter that the operator fills in."""
    wanted: Callable[[str], bool] = lambda name: True


@dataclass
class _Arguments:
    """A tool's arguments as one flat object, which small models get right more often than a nested one."""

    parameters: dict[str, Parameter] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)

    def add(self, parameter: Parameter, schema: dict[str, Any], required: bool) -> None:
        name = parameter.name
        if name in self.parameters:
            name = unused_name(f"{name}_{parameter.place}", self.parameters.__contains__)
        self.parameters[name], self.properties[name] = parameter, schema
        if required:
            self.required.append(name)


class OperationReader:
    """Reads a document's operations.

    Raises `MissingDocument` for a `$ref` to one that is not loaded, and `ToolError` if the document is of no
    use.
    """

    def __init__(self, document: SchemaNode, references: References, rules: Rules) -> None:
        self.skipped: dict[str, str] = {}
        """Why each operation that is no tool was left out, by its name."""
        self._document = document
        self._references = references
        self._rules = rules

    def operations(self) -> Iterator[Operation]:
        if self._document["swagger"].value is not None:
            raise ToolError("Its description is Swagger 2. Convert it to OpenAPI 3.")
        paths, names = self._document["paths"], set[str]()
        for path in (path for path in paths.keys if path.startswith("/")):
            try:
                item = self._references.follow(paths[path])
            except Unusable as problem:
                self.skipped[as_tool_name(path)] = str(problem)
                continue
            for method in (method for method in METHODS if isinstance(item[method].value, dict)):
                name = as_tool_name((item[method]["operationId"].text or f"{method}{path}")[:MAX_PATH_CHARS])
                self._references.spend(len(names) if name in names else 1)
                name = unused_name(name, names.__contains__)
                names.add(name)
                if self._rules.wanted(name):
                    try:
                        yield self._fitted_operation(name, method, path, item)
                    except Unusable as problem:
                        self.skipped[name] = str(problem)

    def _fitted_operation(self, name: str, method: str, path: str, item: SchemaNode) -> Operation:
        """The operation in as much detail as fits the limit on a schema's size."""
        for depth, notes in _DETAIL_LEVELS:
            writer = SchemaWriter(
                self._references, depth, notes, room=MAX_SCHEMA_CHARS, patterns=self._rules.patterns
            )
            try:
                return self._operation(name, method, path, item, writer)
            except TooLarge:
                continue
        raise Unusable("its schema is too large")

    def _operation(
        self, name: str, method: str, path: str, item: SchemaNode, writer: SchemaWriter
    ) -> Operation:
        if len(path) > MAX_PATH_CHARS:
            raise Unusable("its path is too long")
        given, arguments = item[method], _Arguments()
        for (place, parameter_name), node in self._declared(path, item, given).items():
            self._add_parameter(arguments, place, parameter_name, node, writer)
        body = self._references.follow(given["requestBody"])
        media_type = _add_body(arguments, body, writer)
        schema: dict[str, Any] = {"type": "object", "properties": arguments.properties}
        schema |= {"required": arguments.required} if arguments.required else {}
        notes = dict.fromkeys(
            given[key].text[:MAX_DESCRIPTION_CHARS].strip() for key in ("summary", "description")
        )
        try:
            definition = ToolDefinition(
                name=name,
                description="\n".join(filter(None, notes))[:MAX_DESCRIPTION_CHARS],
                parameters=schema | {"additionalProperties": False},
            )
            check_schema(definition.parameters)
        except ValueError:
            raise Unusable("its schema is not valid") from None
        return Operation(
            definition=definition,
            method=method.upper(),
            server=self._server(given, item, self._document),
            path=path.partition("#")[0],
            parameters=arguments.parameters,
            media_type=media_type,
            needs_body=body["required"].value is True,
        )

    def _declared(self, path: str, item: SchemaNode, given: SchemaNode) -> dict[tuple[str, str], SchemaNode]:
        """The parameters by place and name: the path's placeholders, the path's, then the operation's."""
        in_path = PLACEHOLDER.findall(path)
        declared = {("path", name): SchemaNode({"schema": {"type": "string"}}, item.base) for name in in_path}
        for node in map(self._references.follow, chain(item["parameters"].items, given["parameters"].items)):
            place, name = node["in"].text, node["name"].text
            if 0 < len(name) <= MAX_NOTE_CHARS and (place != "path" or name in in_path):
                declared[place, name] = node
        return declared

    def _add_parameter(
        self, arguments: _Arguments, place: str, name: str, node: SchemaNode, writer: SchemaWriter
    ) -> None:
        required = place == "path" or node["required"].value is True
        if (place, name.lower()) in self._rules.supplied:
            return
        if place == "header" and (_NOT_FOR_A_MODEL.fullmatch(name) or not HEADER_NAME.fullmatch(name)):
            return
        if place not in ("path", "query", "header"):
            if required and ("header", "cookie") not in self._rules.supplied:
                raise Unusable("it needs a parameter that is not in the path, the query or a header")
            return
        content = [node["content"][kind]["schema"] for kind in islice(node["content"].keys, 1)]
        schema = writer.write(content[0] if content else node["schema"])
        writer.use_room(len(name))
        writer.describe(schema, node["description"].text)
        style = node["style"].text or ("form" if place == "query" else "simple")
        explode = style == "form" if node["explode"].value is None else node["explode"].value is True
        parameter = Parameter(name=name, place=place, style=style, explode=explode, as_json=bool(content))
        arguments.add(parameter, schema, required)

    def _server(self, *levels: SchemaNode) -> URL:
        """The first of the nearest `servers`, or else the document's origin."""
        server = next((server for level in levels for server in level["servers"].items), None)
        if server is None:
            return self._document.base.origin()
        url = PLACEHOLDER.sub(
            lambda found: str(_scalar(server["variables"][found[1]]["default"]))[:MAX_NOTE_CHARS],
            server["url"].text[:MAX_PATH_CHARS],
        )
        return join(server.base, url or "/").with_query(None).with_fragment(None)


def _scalar(node: SchemaNode) -> object:
    return node.value if isinstance(node.value, str | int) else ""


def _add_body(arguments: _Arguments, body: SchemaNode, writer: SchemaWriter) -> str | None:
    """Add the request body to the arguments, and return its media type."""
    offered = {
        kind[:MAX_NOTE_CHARS].partition(";")[0].strip().lower(): kind
        for kind in islice(body["content"].keys, 32)
    }
    usable = [*filter(_JSON.fullmatch, offered), *(kind for kind in ("*/*", FORM) if kind in offered)]
    required = body["required"].value is True
    if not usable:
        if offered and required:
            raise Unusable("its body is neither JSON nor a form")
        return None
    schema = writer.write(body["content"][offered[usable[0]]]["schema"])
    fields, needed = schema.get("properties", {}), schema.get("required", [])
    is_plain = fields and not schema.get("additionalProperties") and "anyOf" not in schema
    if is_plain and not fields.keys() & arguments.parameters.keys() and (required or not needed):
        for name, described in fields.items():
            arguments.add(Parameter(name=name, place="field"), described, name in needed)
    else:
        arguments.add(Parameter(name="body", place="body"), schema, required)
    return "application/json" if usable[0] == "*/*" else usable[0]
