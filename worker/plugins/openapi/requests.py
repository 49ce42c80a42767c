"""A call's arguments as an HTTP request, in which each stays the text that it is. No I/O."""

import json
import uuid
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlencode

from yarl import URL

from worker.errors import ToolError
from worker.net.policy import leaves_its_place
from worker.net.web import WebRequest
from worker.plugins.openapi.operations import (
    JSON_TYPE,
    METHODS,
    PLACEHOLDER,
    Operation,
    Parameter,
    methods_of,
)
from worker.plugins.openapi.schemas import SchemaNode
from worker.plugins.openapi.swagger import FORM, MULTIPART

MAX_FILLED_PATH_CHARS = 8192
_SEPARATORS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}
_ESCAPED_IN_A_FIELD_NAME = str.maketrans({'"': "%22", "\\": "%5C", "\r": "%0D", "\n": "%0A"})


def build_request(
    operation: Operation, arguments: Mapping[str, Any], paths: Mapping[str, Collection[str]]
) -> WebRequest:
    """The request for a call. Raises `ToolError` for a value that would change more than its own place.

    `paths` is what `methods_by_path` gave for the document.
    """
    template, _, fixed_query = operation.path.partition("?")
    in_query = {other.name for other in operation.parameters.values() if other.place == "query"}
    in_query |= parse_qs(fixed_query, keep_blank_values=True).keys()
    in_path: dict[str, str] = {}
    query: list[tuple[str, str]] = []
    headers: dict[str, str] = {}
    body: Any = {} if operation.needs_body else None
    for name, value in arguments.items():
        if (parameter := operation.parameters.get(name)) is None:
            raise ToolError(f"Invalid arguments: there is none called {name[:64]}.")
        if parameter.place == "body":
            body = value
        elif parameter.place == "field":
            if isinstance(value, list) and not parameter.explode:
                value = _joined(parameter, value)
            body = {**(body or {}), parameter.name: value}
        elif value is None:
            continue
        elif parameter.place == "query":
            pairs = _pairs(parameter, value)
            if any(key != parameter.name and key in in_query for key, _ in pairs):
                raise ToolError(f"Invalid {name}: one of its keys is the name of another parameter.")
            query += pairs
        elif parameter.place == "path":
            in_path[parameter.name] = _joined(parameter, value)
        elif (text := _joined(parameter, value)).isprintable():
            headers[parameter.name] = text
        else:
            raise ToolError(f"Invalid {name}: it must be one line of text.")

    server = operation.server
    query_parts = [quote(fixed_query, safe="=&%"), urlencode(query, quote_via=quote)]
    url = URL.build(
        scheme=server.scheme,
        authority=server.with_user(None).raw_authority if server.host else "",
        path=server.raw_path.rstrip("/") + _filled(template, in_path, operation.method, paths),
        query_string="&".join(part for part in query_parts if part),
        encoded=True,
    )
    if body is None or operation.media_type is None:
        return WebRequest(method=operation.method, url=url, headers=headers)
    headers["Content-Type"], encoded = _encoded(body, operation.media_type)
    return WebRequest(method=operation.method, url=url, headers=headers, body=encoded.encode())


def methods_by_path(document: SchemaNode) -> dict[str, list[str]]:
    """The methods of each path, whether or not they are tools. A path that is a `$ref` may have any."""
    paths, methods_at = document["paths"], {}
    for path in paths.keys:
        methods = METHODS if "$ref" in paths[path].keys else [method for method, _ in methods_of(paths[path])]
        if methods:
            methods_at[path] = [method.upper() for method in methods]
    return methods_at


def _filled(
    template: str, values: Mapping[str, str], method: str, paths: Mapping[str, Collection[str]]
) -> str:
    """A path with its placeholders filled in. Raises `ToolError` if it would then lead elsewhere."""
    pieces = PLACEHOLDER.split(template)  # Its own text and the names of placeholders alternate.
    for name in pieces[1::2]:
        if not values.get(name):
            raise ToolError(f"Invalid {name}: it must not be empty.")
    if sum(len(values[name]) for name in pieces[1::2]) > MAX_FILLED_PATH_CHARS:
        raise ToolError(f"Invalid {' or '.join(values)}: it is too long.")
    path = "".join(
        quote(values[piece], safe="") if index % 2 else quote(piece, safe="/%:@!$&'()*+,;=")
        for index, piece in enumerate(pieces)
    )
    # Many servers decode %2F before they route, so escaping a slash is not enough.
    decoded = unquote(path)
    segments, open_segments = decoded.rstrip("/").split("/"), _open_segments(template)
    has_slash = any("/" in value for value in values.values())
    if leaves_its_place(decoded) or any(
        # Even without a slash: of /items/export and /items/{name}, a server picks the first.
        has_slash or (method in paths[other] and _open_segments(other) < open_segments)
        for other in paths
        if _could_match(other, segments)
    ):
        raise ToolError(f"Invalid {' or '.join(values)}: it would lead to another path.")
    return path


def _open_segments(template: str) -> int:
    return sum("{" in segment for segment in template.split("/"))


def _could_match(template: str, segments: list[str]) -> bool:
    template = template.rstrip("/")
    return template.count("/") + 1 == len(segments) and all(
        "{" in theirs or theirs == ours for theirs, ours in zip(template.split("/"), segments, strict=True)
    )


def _pairs(parameter: Parameter, value: Any) -> list[tuple[str, str]]:
    if isinstance(value, dict) and parameter.style == "deepObject":
        return [(f"{parameter.name}[{key}]", _text(item)) for key, item in value.items()]
    if parameter.explode and not parameter.as_json:
        if isinstance(value, list):
            return [(parameter.name, _text(item)) for item in value]
        if isinstance(value, dict):
            return [(key, _text(item)) for key, item in value.items()]
    return [(parameter.name, _joined(parameter, value))]


def _joined(parameter: Parameter, value: Any) -> str:
    if parameter.as_json:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        value = [f"{key}{'=' if parameter.explode else ','}{_text(item)}" for key, item in value.items()]
    if isinstance(value, list):
        return _SEPARATORS.get(parameter.style, ",").join(map(_text, value))
    return _text(value)


def _encoded(body: Any, media_type: str) -> tuple[str, str]:
    """A body's `Content-Type`, and its text."""
    if JSON_TYPE.fullmatch(media_type):
        return media_type, json.dumps(body, ensure_ascii=False)
    if media_type == FORM:
        return media_type, urlencode([(name, _text(value)) for name, value in _fields(body)])
    if media_type == MULTIPART:
        boundary = uuid.uuid4().hex
        parts = [f"--{boundary}\r\n{_part(name, value)}\r\n" for name, value in _fields(body)]
        return f"{media_type}; boundary={boundary}", "".join(parts) + f"--{boundary}--\r\n"
    return f"{media_type}; charset=utf-8", _text(body)


def _part(name: str, value: Any) -> str:
    """One field of a multipart form, with its headers."""
    headers = f'Content-Disposition: form-data; name="{name.translate(_ESCAPED_IN_A_FIELD_NAME)}"\r\n'
    if isinstance(value, dict):
        headers += "Content-Type: application/json\r\n"
    return f"{headers}\r\n{_text(value)}"


def _fields(body: Any) -> list[tuple[str, Any]]:
    """The names and values of a form. Each item of a list is a field of its own."""
    if not isinstance(body, dict):
        raise ToolError("Invalid body: it must be an object.")
    given = {name: value if isinstance(value, list) else [value] for name, value in body.items()}
    return [(name, item) for name, items in given.items() for item in items if item is not None]


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)  # A schema takes 3.0 for an integer, and a server does not.
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
