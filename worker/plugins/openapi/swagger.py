"""The parts of Swagger 2 that OpenAPI 3 changed, in their newer form. No I/O.

Parameters are recognised by their shape, not by the document's version, since documents that were
converted by hand mix the two.
"""

from itertools import islice
from typing import Any

from worker.plugins.openapi.schemas import SchemaNode

BODY_PLACES = ("body", "formdata")
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"

_STYLES = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}


def parameter(node: SchemaNode) -> SchemaNode:
    """A parameter with a `schema` and a `style`. In Swagger 2 a parameter is its own schema."""
    if node["schema"].keys or not (node["type"].text or node["enum"].value):
        return node
    style = _list_style(node)
    converted = {
        "schema": node.value,
        "required": node["required"].value,
        "style": style or "form",
        "explode": not style,
    }
    return SchemaNode(converted, node.base)


def request_body(
    parameters: list[SchemaNode], operation: SchemaNode, document: SchemaNode
) -> tuple[SchemaNode, dict[str, str]]:
    """The `requestBody` that some `body` or `formData` parameters stand for.

    Also returns the style of each field of a form whose list is sent as one value.
    """
    consumes = operation["consumes"] if operation["consumes"].value else document["consumes"]
    media_types = [kind.text for kind in islice(consumes.items, 32)]
    required = any(node["required"].is_true for node in parameters)
    joined_fields = {}
    if whole := next((node for node in parameters if node["in"].text.lower() == "body"), None):
        schema, media_types = whole["schema"], media_types or ["application/json"]
    else:
        fields = {node["name"].text: node for node in parameters}
        form: dict[str, Any] = {
            "properties": {name: node.value for name, node in fields.items()},
            "required": [name for name, node in fields.items() if node["required"].is_true],
        }
        schema = SchemaNode(form, parameters[0].base)
        joined_fields = {name: style for name, node in fields.items() if (style := _list_style(node))}
        has_file = any(node["type"].text == "file" for node in parameters)
        is_multipart = MULTIPART in media_types and FORM not in media_types
        media_types = [MULTIPART if has_file or is_multipart else FORM]
    content = {kind: {"schema": schema.value} for kind in media_types}
    return SchemaNode({"required": required, "content": content}, schema.base), joined_fields


def server(document: SchemaNode, *inner: SchemaNode) -> str:
    """The API's base URL, relative to the document's. `inner` may have `schemes` of their own."""
    path = "/" + document["basePath"].text.lstrip("/")
    if not (host := document["host"].text.rstrip("/")):
        return path
    if "://" in host:
        return host + path
    nearest = next((level["schemes"] for level in (*inner, document) if level["schemes"].value), None)
    schemes = [scheme.text for scheme in islice(nearest.items, 8)] if nearest else [document.base.scheme]
    return f"{'http' if 'http' in schemes and 'https' not in schemes else 'https'}://{host}{path}"


def _list_style(node: SchemaNode) -> str:
    """How a list is joined into one value. Empty if it is none, or if each item is sent by itself."""
    written = node["collectionFormat"].text
    if node["type"].text != "array" or written == "multi":
        return ""
    return _STYLES.get(written, "form")
