"""The OpenAPI document, generated from the routes and their models. No I/O."""

import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from worker.gateway.api import Api, Route
from worker.gateway.bodies import Json, Options
from worker.protocol import SamplingParameters, WorkParameters

_PARAMETER = re.compile(r"\{(\w+)(?::[^}]*)?\}")
_PASSED_ON = "x-passed-on"
_DESCRIPTION = (
    "Chats with a fleet of workers whose replies outlive them. In a body, a null counts as absent. "
    "A gateway that was started without keys needs none."
)


class _Schemas(GenerateJsonSchema):
    """Names schemas without a leading underscore, and notes the options that a body takes undeclared."""

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name.lstrip("_"))

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """`oneOf` would refuse a value that fits several branches, among which our own code chooses."""
        described = super().tagged_union_schema(schema)
        return {"anyOf": described.pop("oneOf"), **described}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        if issubclass(model, Options):
            described[_PASSED_ON] = sorted({*model.passed_on} - {*model.model_fields, *model.unsupported})
        return described


def document(routes: Mapping[str, Mapping[str, Api]]) -> Json:
    """The document for these routes, which are the API that serves each path and method."""
    operations = [
        (path, method, api, api.routes[path][method])
        for path, apis in routes.items()
        for method, api in apis.items()
    ]
    types = [SamplingParameters, WorkParameters]
    for *_, api, route in operations:
        given = (route.body, route.response, route.events, api.error_body)
        types += [it for it in given if it is not None and not isinstance(it, str)]
    by_type, shared = TypeAdapter.json_schemas(
        [(it, "validation", TypeAdapter(it)) for it in dict.fromkeys(types)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    schemas = {it: schema for (it, _), schema in by_type.items()}
    paths: dict[str, Json] = {}
    for path, method, api, route in operations:
        plain = plain_path(path)
        paths.setdefault(plain, {})[method.lower()] = _operation(plain, method, api, route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "chat-worker", "version": version("chat-worker"), "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": _with_options(shared["$defs"]),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def plain_path(path: str) -> str:
    """A route's path without the patterns of its parameters."""
    return _PARAMETER.sub(r"{\1}", path)


def _with_options(schemas: dict[str, Json]) -> dict[str, Json]:
    """The schemas, in which each body has the options that it passes on to the workers."""
    options = schemas.pop("SamplingParameters")["properties"] | schemas.pop("WorkParameters")["properties"]
    for schema in schemas.values():
        for name in schema.pop(_PASSED_ON, ()):
            # The defaults that apply are the route's, and not always the workers'.
            schema["properties"][name] = {key: it for key, it in options[name].items() if key != "default"}
    return schemas


def _operation(path: str, method: str, api: Api, route: Route, schemas: Mapping[Any, Json]) -> Json:
    content: Json = {}
    if isinstance(route.response, str):
        content[route.response] = {"schema": {"type": "string"}}
    elif route.response is not None:
        content["application/json"] = {"schema": schemas[route.response]}
    if route.events is not None:
        content["text/event-stream"] = {"schema": schemas[route.events]}
    success = (
        "Success." if route.events is None else "Success. A stream's schema is that of each event's data."
    )
    error = {"application/json": {"schema": schemas[api.error_body]}}
    operation: Json = {
        "operationId": "_".join([method.lower(), *re.findall(r"\w+", path)]),
        "summary": route.summary,
        "parameters": list(_parameters(path, route)),
        "responses": {"default": {"description": "An error.", "content": error}},
        "security": [{"key": []}] if route.needs_key else [],
    }
    if route.status < 400:  # Some routes are there only to say that they are not supported.
        operation["responses"][str(route.status)] = {"description": success, "content": content}
    if route.body is not None:
        body = {"application/json": {"schema": schemas[route.body]}}
        operation["requestBody"] = {"required": True, "content": body}
    return operation


def _parameters(path: str, route: Route) -> Iterator[Json]:
    for name in _PARAMETER.findall(path):
        yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
    for place, meanings in (("query", route.query), ("header", route.headers)):
        for name, meaning in meanings.items():
            yield {"name": name, "in": place, "description": meaning, "schema": {"type": "string"}}
