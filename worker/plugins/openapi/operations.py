"""The operations of an OpenAPI document. No I/O."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from yarl import URL

from worker.net.endpoint import HEADER_NAME
from worker.net.web import join
from worker.plugins.decorators import as_tool_name, unused_name
from worker.plugins.openapi import swagger
from worker.plugins.openapi.schemas import (
    MAX_NOTE_CHARS,
    MissingDocument,
    References,
    SchemaNode,
    SchemaWriter,
    TooLarge,
    Unusable,
)
from worker.plugins.openapi.swagger import FORM, MULTIPART
from worker.plugins.remote import check_schema
from worker.protocol import ToolDefinition

MAX_DESCRIPTION_CHARS = 512
MAX_PATH_CHARS = 1024
MAX_SCHEMA_CHARS = 12_000
"""A rough limit. A larger schema loses its deepest levels, and then its descriptions."""
PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")

METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace")
_SEND = ("put", "post", "patch")
"""The methods that are of no use without their body, even if it is not `required`."""
_DETAIL_LEVELS = [(depth, MAX_NOTE_CHARS) for depth in (12, 6, 4, 2, 1)] + [(1, 64), (1, 0)]
"""The depth of a schema and the length of its descriptions, from the fullest to the barest."""
JSON_TYPE = re.compile(r"application/([\w.-]+\+)?json|text/json", re.ASCII)
_TEXT_TYPE = re.compile(r"text/[\w.+-]+|application/([\w.-]+\+|x-)?(xml|yaml|ndjson|graphql|sql)", re.ASCII)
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
    own_name: str
    """Its `operationId`, which may be no name for a tool, or the same as another's."""
    method: str
    server: URL
    path: str
    parameters: dict[str, Parameter]
    """Where each of the tool's arguments goes, by its name."""
    media_type: str | None
    needs_body: bool
    dropped: frozenset[str] = frozenset()
    """The keywords of its schemas that were left out because their values make no sense."""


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


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """Where a document describes an operation, with the references followed."""

    method: str
    path: str
    item: SchemaNode
    given: SchemaNode


class OperationReader:
    """Reads a document's operations. Raises `ToolError` if the document is of no use."""

    def __init__(self, document: SchemaNode, references: References, rules: Rules) -> None:
        self.skipped: dict[str, str] = {}
        """Why each operation that is no tool was left out, by its name."""
        self._document = document
        self._references = references
        self._rules = rules
        self._entries: dict[str, _Entry] | None = None
        self._read: dict[str, Operation] = {}

    def operations(self) -> Iterator[Operation]:
        """The operations, in the document's order.

        Raises `MissingDocument` for `$ref`s to documents that are not loaded. Call again once they are:
        what was read already is kept.
        """
        if self._entries is None:
            self._entries = self._named(self._list())
        missing: list[URL] = []
        for name, entry in self._entries.items():
            if name not in self._read and name not in self.skipped:
                with self._attempt(name, missing):
                    self._read[name] = self._fitted_operation(name, entry)
            if name in self._read:
                yield self._read[name]
        if missing:
            raise MissingDocument(*missing)

    @contextmanager
    def _attempt(self, name: str, missing: list[URL]) -> Iterator[None]:
        """Note what stops one operation from being read, so that the others can go on."""
        try:
            yield
        except Unusable as problem:
            self.skipped[name] = str(problem)
        except MissingDocument as problem:
            missing += problem.urls

    def _list(self) -> list[_Entry]:
        paths, entries, missing = self._document["paths"], [], list[URL]()
        for path in paths.keys:
            item = SchemaNode(None, paths.base)
            with self._attempt(as_tool_name(path), missing):
                if path.startswith("/"):
                    item = self._references.follow(paths[path])
                elif not path.startswith("x-"):
                    raise Unusable("its path does not start with a slash. Add one")
            for method, written in methods_of(item):
                with self._attempt(as_tool_name(f"{method}{path}"), missing):
                    given = self._references.follow(written)
                    entries.append(_Entry(method=method, path=path, item=item, given=given))
        if missing:
            raise MissingDocument(*missing)
        return entries

    def _named(self, entries: list[_Entry]) -> dict[str, _Entry]:
        """The operations that are wanted, each under a name of its own."""
        names, wanted = set(self.skipped), {}
        for entry in entries:
            own_name = entry.given["operationId"].text[:MAX_PATH_CHARS]
            is_spellable = re.search("[A-Za-z0-9]", own_name)
            name = as_tool_name(own_name if is_spellable else f"{entry.method}{entry.path}"[:MAX_PATH_CHARS])
            self._references.spend(len(names) if name in names else 1)
            name = unused_name(name, names.__contains__)
            names.add(name)
            if self._rules.wanted(name) or self._rules.wanted(own_name):
                wanted[name] = entry
        return wanted

    def _fitted_operation(self, name: str, entry: _Entry) -> Operation:
        """The operation in as much detail as fits the limit on a schema's size."""
        for depth, notes in _DETAIL_LEVELS:
            writer = SchemaWriter(
                self._references, depth, notes, room=MAX_SCHEMA_CHARS, patterns=self._rules.patterns
            )
            try:
                return self._operation(name, entry, writer)
            except TooLarge:
                continue
        raise Unusable("its schema is too large. Describe it with fewer parameters or choices")

    def _operation(self, name: str, entry: _Entry, writer: SchemaWriter) -> Operation:
        path, given, arguments = entry.path, entry.given, _Arguments()
        if len(path) > MAX_PATH_CHARS:
            raise Unusable(f"its path is too long. The limit is {MAX_PATH_CHARS} characters")
        declared = self._declared(path, entry.item, given)
        body = self._references.follow(given["requestBody"])
        joined_fields: dict[str, str] = {}
        in_body = [declared.pop(key) for key in list(declared) if key[0] in swagger.BODY_PLACES]
        if in_body and not body.keys:
            body, joined_fields = swagger.request_body(in_body, given, self._document)
        for (place, parameter_name), node in declared.items():
            self._add_parameter(arguments, place, parameter_name, swagger.parameter(node), writer)
        media_type = _add_body(arguments, body, writer, joined_fields)
        if (
            media_type is None
            and body["content"].keys
            and (body["required"].is_true or entry.method in _SEND)
        ):
            raise Unusable("its body is not JSON, text or a form without files. Write a Python tool for it")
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
            raise Unusable("its schema is not valid. Check its patterns and bounds") from None
        return Operation(
            definition=definition,
            own_name=given["operationId"].text[:MAX_PATH_CHARS] or name,
            method=entry.method.upper(),
            server=server_of(self._document, given, entry.item),
            path=path.partition("#")[0],
            parameters=arguments.parameters,
            media_type=media_type,
            needs_body=body["required"].is_true,
            dropped=frozenset(writer.dropped),
        )

    def _declared(self, path: str, item: SchemaNode, given: SchemaNode) -> dict[tuple[str, str], SchemaNode]:
        """The parameters by place and name: the path's placeholders, the path's, then the operation's."""
        in_path = PLACEHOLDER.findall(path)
        declared = {("path", name): SchemaNode({"schema": {"type": "string"}}, item.base) for name in in_path}
        follow = self._references.follow
        for node in map(follow, chain(follow(item["parameters"]).items, follow(given["parameters"]).items)):
            place, name = node["in"].text[:16].lower(), node["name"].text
            name = name or ("body" if place == "body" else "")
            if 0 < len(name) <= MAX_NOTE_CHARS and (place != "path" or name in in_path):
                declared[place, name] = node
        return declared

    def _add_parameter(
        self, arguments: _Arguments, place: str, name: str, node: SchemaNode, writer: SchemaWriter
    ) -> None:
        required = place == "path" or node["required"].is_true
        if (place, name.lower()) in self._rules.supplied:
            return
        if place == "header" and (_NOT_FOR_A_MODEL.fullmatch(name) or not HEADER_NAME.fullmatch(name)):
            return
        if place not in ("path", "query", "header"):
            if required and ("header", "cookie") not in self._rules.supplied:
                remedy = "Give the option header.Cookie" if place == "cookie" else "Correct its `in`"
                raise Unusable(
                    f"it needs {name!r}, which is not in the path, the query or a header. {remedy}"
                )
            return
        content = [node["content"][kind]["schema"] for kind in islice(node["content"].keys, 1)]
        schema = writer.write(content[0] if content else node["schema"])
        writer.use_room(len(name))
        writer.describe(schema, node["description"].text)
        style = node["style"].text or ("form" if place == "query" else "simple")
        explode = style == "form" if node["explode"].value is None else node["explode"].is_true
        parameter = Parameter(name=name, place=place, style=style, explode=explode, as_json=bool(content))
        arguments.add(parameter, schema, required)


def methods_of(item: SchemaNode) -> Iterator[tuple[str, SchemaNode]]:
    """The operations of one path, each after its method. Documents written by hand have capitals too."""
    for method in METHODS:
        for key in (method, method.upper(), method.title()):
            if isinstance(item[key].value, dict):
                yield method, item[key]


def server_of(document: SchemaNode, *inner: SchemaNode) -> URL:
    """The first of the nearest `servers`, or else the document's origin. `inner` has the nearest first."""
    server = next((server for level in (*inner, document) for server in level["servers"].items), None)
    if server is None:
        return join(document.base, swagger.server(document, *inner)[:MAX_PATH_CHARS]).with_query(None)
    url = PLACEHOLDER.sub(
        lambda found: str(_scalar(server["variables"][found[1]]["default"]))[:MAX_NOTE_CHARS],
        server["url"].text[:MAX_PATH_CHARS],
    )
    return join(server.base, url or "/").with_query(None).with_fragment(None)


def _scalar(node: SchemaNode) -> object:
    return node.value if isinstance(node.value, str | int) else ""


def _add_body(
    arguments: _Arguments, body: SchemaNode, writer: SchemaWriter, joined_fields: dict[str, str]
) -> str | None:
    """Add the request body to the arguments, and return its media type. `None` means that none is usable.

    `joined_fields` has the style of each field of a form whose list is sent as one value.
    """
    offered = {
        kind[:MAX_NOTE_CHARS].partition(";")[0].strip().lower(): kind
        for kind in islice(body["content"].keys, 32)
    }
    usable = [
        *filter(JSON_TYPE.fullmatch, offered),
        *(kind for kind in ("*/*", FORM, MULTIPART) if kind in offered),
        *filter(_TEXT_TYPE.fullmatch, offered),
    ]
    if not usable:
        return None
    media_type, required, files_before = usable[0], body["required"].is_true, writer.files
    schema = writer.write(body["content"][offered[media_type]]["schema"])
    fields, needed = schema.get("properties", {}), schema.get("required", [])
    if media_type == MULTIPART and (writer.files > files_before or not fields):
        return None
    if _TEXT_TYPE.fullmatch(media_type) and not JSON_TYPE.fullmatch(media_type):
        if fields or schema.get("type", "string") != "string":
            return None  # Such as XML, whose elements a JSON schema cannot tell the model.
        schema = {"type": "string", "description": f"Sent as {media_type}"} | schema
    is_plain = fields and not schema.get("additionalProperties") and "anyOf" not in schema
    clashes = fields.keys() & arguments.parameters.keys()
    if joined_fields or (is_plain and not clashes and (required or not needed)):
        for name, described in fields.items():
            style = joined_fields.get(name, "")
            parameter = Parameter(name=name, place="field", style=style, explode=not style)
            arguments.add(parameter, described, name in needed)
    else:
        arguments.add(Parameter(name="body", place="body"), schema, required)
    return "application/json" if media_type == "*/*" else media_type
