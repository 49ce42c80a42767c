"""From the text of a description to operations and requests, with no server."""

import json
from contextlib import suppress
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from tests.plugins.helpers import api, json_body
from tests.plugins.openapi.fuzzing import try_seed
from worker import ToolError
from worker.plugins.documents import parse
from worker.plugins.openapi.operations import MAX_SCHEMA_CHARS, OperationReader, Rules
from worker.plugins.openapi.requests import build_request
from worker.plugins.openapi.schemas import MissingDocument, References, SchemaNode

BASE = URL("https://a.test/docs/api.json")


def read(document, *, effort=200_000, **rules):
    node = SchemaNode(document, BASE)
    reader = OperationReader(node, References({BASE: node}, effort), Rules(**rules))
    return list(reader.operations()), reader.skipped


def with_schemas(schema, **schemas):
    return api("post", requestBody=json_body(schema), document={"s": schemas})


def properties(document, **rules):
    [operation], _ = read(document, **rules)
    return operation.definition.parameters["properties"]


def test_yaml_gives_only_what_json_can_hold():
    text = """
    base: &base {a: 1, b: 2}
    200: {<<: *base, b: 3}
    values: [NO, on, 2030-01-02, 1:30, "1", 1e3, -2, true, ~, .nan, 1e999, !!python/name:os.system x]
    """
    values = ["NO", "on", "2030-01-02", "1:30", "1", 1000.0, -2, True, None, ".nan", "1e999", "x"]
    assert parse(text) == {"base": {"a": 1, "b": 2}, "200": {"a": 1, "b": 3}, "values": values}


def laughs(opening, closing):
    levels = (f"l{n}: &l{n} {opening}{', '.join([f'*l{n - 1}'] * 9)}{closing}" for n in range(1, 30))
    return "l0: &l0 {a: b}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    "text",
    [
        laughs("[", "]"),
        laughs("{<<: [", "]}"),
        "a: &a [*a]",
        "[" * 10**5,
        '{"a":' * 10**5,
        "? [a]\n: b",
        "a: \0",
        "",
    ],
    ids=["aliases", "merges", "cycle", "deep list", "deep object", "list as key", "NUL", "empty"],
)
def test_a_bomb_or_junk_is_refused(text):
    with pytest.raises(ToolError):
        parse(text)


@pytest.mark.parametrize("before", ["", "\ufeff", "%YAML 1.1\n", "# a\r", "#\x85", "#\u2028", "a: 1\n...\n"])
def test_tag_directives_are_refused_because_many_would_stall_the_process(before):
    with pytest.raises(ToolError, match="%TAG"):
        parse(f"{before}%TAG\t!a! b\n---\na: 1")


def test_text_that_only_resembles_a_tag_directive_is_read():
    assert parse("a: |\n  %TAG is replaced") == {"a": "%TAG is replaced"}


def test_openapi_3_0_becomes_json_schema():
    schema = {
        "allOf": [{"$ref": "#/s/a~1b"}, {"properties": {"n": {"$ref": "#/s/alias"}}, "required": ["n"]}]
    }
    base = {
        "properties": {"id": {"readOnly": True}, "s": {"type": "string", "nullable": True}},
        "required": ["id"],
    }
    number = {"type": "integer", "format": "int32", "minimum": 0, "exclusiveMinimum": True, "example": 1}
    [operation], _ = read(with_schemas(schema, **{"a/b": base}, alias={"$ref": "#/s/n"}, n=number))
    assert operation.definition.parameters == {
        "type": "object",
        "properties": {
            "s": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "n": {"type": "integer", "exclusiveMinimum": 0},
        },
        "required": ["n"],
        "additionalProperties": False,
    }


def test_a_schema_that_contains_itself_is_cut_there():
    tree = {"type": "object", "properties": {"twigs": {"type": "array", "items": {"$ref": "#/s/tree"}}}}
    assert properties(with_schemas({"$ref": "#/s/tree"}, tree=tree)) == {
        "twigs": {"type": "array", "items": {"type": "object"}}
    }


def test_references_that_multiply_are_cut_to_size_and_their_cost_is_bounded():
    levels = {f"l{n}": {"properties": {c: {"$ref": f"#/s/l{n + 1}"} for c in "abcdefgh"}} for n in range(40)}
    document = with_schemas({"$ref": "#/s/l0"}, **levels, l40={})
    assert 100 < len(json.dumps(properties(document))) < 2 * MAX_SCHEMA_CHARS
    document["paths"] = {f"/{n}": document["paths"]["/ping"] for n in range(1000)}
    with pytest.raises(ToolError, match="too complex"):
        read(document)


def test_the_descriptions_of_parameters_count_towards_the_size():
    parameters = [{"in": "query", "name": f"p{n}", "description": "d" * 256} for n in range(300)]
    described = properties(api(parameters=parameters))
    assert (len(described), len(json.dumps(described)) < 2 * MAX_SCHEMA_CHARS) == (300, True)
    assert properties(api(parameters=parameters[:1])) == {"p0": {"description": "d" * 256}}


@pytest.mark.parametrize(
    "parameter", [{"name": "n" * 250}, {"name": "n", "schema": {"const": 10**250}}], ids=["names", "numbers"]
)
def test_long_names_and_numbers_count_towards_the_size(parameter):
    parameters = [{**parameter, "in": "query", "name": f"{parameter['name']}{n}"} for n in range(100)]
    operations, skipped = read(api(parameters=parameters))
    assert (operations, skipped["ping"].partition(".")[0]) == ([], "its schema is too large")


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#/s/loop"}, "only to itself"),
        ({"$ref": "#/s/absent"}, "points to nothing"),
        ({"pattern": "("}, "not valid"),
        ({"default": ["x" * 1000] * 1000}, "too large"),
    ],
)
def test_one_bad_operation_leaves_the_others(schema, reason):
    document = with_schemas(schema, loop={"$ref": "#/s/loop"})
    document["paths"]["/a/{b}"] = {"get": {}}
    [operation], skipped = read(document)
    assert (operation.definition.name, operation.definition.parameters["required"]) == ("get_a_b", ["b"])
    assert reason in skipped["ping"]


def test_a_strangers_patterns_are_dropped():
    document = with_schemas({"pattern": "(a+)+$"})
    assert (properties(document), properties(document, patterns=False)) == (
        {"body": {"pattern": "(a+)+$"}},
        {"body": {}},
    )


@pytest.mark.parametrize(
    ("servers", "url"),
    [
        ([], "https://a.test/ping"),
        ([{"url": "/v1/"}, {"url": "/v2"}], "https://a.test/v1/ping"),
        ([{"url": "v1"}], "https://a.test/docs/v1/ping"),
        (
            [{"url": "http://{h}:{p}", "variables": {"h": {"default": "b.test"}, "p": {"default": 81}}}],
            "http://b.test:81/ping",
        ),
    ],
)
@pytest.mark.parametrize("level", ["document", "operation"])
def test_the_server_is_the_nearest_first_one(servers, url, level):
    [operation], _ = read(api(document={"servers": servers}) if level == "document" else api(servers=servers))
    assert str(build_request(operation, {}, {}).url) == url


def test_a_server_with_a_broken_international_name_is_refused():
    with pytest.raises(ToolError, match="not valid"):
        read(api(servers=[{"url": "http://xn--"}]))


@pytest.mark.parametrize(
    ("declared", "value", "query"),
    [
        ({}, [1, 2.0, True], "q=1&q=2&q=true"),
        ({}, None, ""),
        ({}, {"a": "b c"}, "a=b%20c"),
        ({"explode": False}, ["a", "b"], "q=a%2Cb"),
        ({"style": "pipeDelimited"}, ["a", "b"], "q=a%7Cb"),
        ({"style": "deepObject"}, {"a": 1}, "q%5Ba%5D=1"),
        ({"content": {"application/json": {}}}, [1], "q=%5B1%5D"),
    ],
)
def test_a_query_is_written_in_its_style(declared, value, query):
    [operation], _ = read(api(parameters=[{"in": "query", "name": "q", **declared}]))
    assert build_request(operation, {"q": value}, {}).url.raw_query_string == query


def test_an_object_cannot_replace_a_query_that_the_path_fixes():
    [operation], _ = read(api(path="/a?action=read", parameters=[{"in": "query", "name": "q"}]))
    with pytest.raises(ToolError, match="Invalid q"):
        build_request(operation, {"q": {"action": "delete"}}, {})


def test_a_path_cannot_multiply_its_argument_without_bound():
    [operation], _ = read(api(path="/" + "{a}" * 300))
    with pytest.raises(ToolError, match="too long"):
        build_request(operation, {"a": "b/" * 500}, {})


def test_parameters_of_one_name_stay_apart_and_a_slash_is_escaped():
    document = api(path="/a/{id}", parameters=[{"in": "query", "name": "id"}])
    document["paths"]["/a/{id}"]["parameters"] = [{"in": "header", "name": "id"}]
    [operation], _ = read(document)
    request = build_request(operation, {"id": "x/y", "id_query": 2, "id_header": 3}, {"/a/{id}": ["GET"]})
    assert (request.url.raw_path_qs, request.headers) == ("/a/x%2Fy?id=2", {"id": "3"})


WHOLE = api(
    "post",
    "/a/{id}",
    summary="Ping",
    servers=[{"url": "/{v}", "variables": {"v": {"default": "1"}}}],
    parameters=[
        {"in": "path", "name": "id", "style": "simple", "schema": {"type": "string", "format": "date"}}
    ],
    requestBody=json_body(
        {
            "allOf": [{"$ref": "#/paths/~1a~1{id}/post/parameters/0/schema"}, {"required": ["a"]}],
            "properties": {"a": {"enum": [1], "minimum": 1, "items": {}, "oneOf": [{"minItems": 1}]}},
            "required": ["a"],
            "additionalProperties": False,
        }
    ),
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=400, derandomize=True)
@given(st.data())
def test_a_document_of_any_shape_fails_only_in_known_ways(data):
    document = deepcopy(WHOLE)
    junk = [None, True, -1, 10**30, 0.5, "", "#", "//[", "http://a:b", "{", [], [[]], [{}], {}, {"$ref": "#"}]
    for _ in range(2):
        holder, key = data.draw(st.sampled_from(list(places(document))))
        holder[key] = deepcopy(data.draw(st.sampled_from(junk)))
    with suppress(ToolError, MissingDocument):
        for operation in read(document)[0]:
            build_request(operation, dict.fromkeys(operation.parameters, "a"), {})


def test_a_damaged_document_is_refused_or_gives_sound_tools():
    assert {try_seed(seed) for seed in range(150)} == {"read", "refused", "no tools"}
