"""OpenAPI documents on disk, split over files, and in Swagger 2."""

import json
from urllib.parse import parse_qs

import pytest
import yaml

from tests.plugins.helpers import api, json_body, loaded, redirect, request_for, use
from tests.plugins.openapi.test_documents import properties, read, with_schemas
from worker import ToolError
from worker.errors import ConfigError
from worker.net.policy import Policy
from worker.plugins.documents import parse
from worker.plugins.loading import open_toolbox
from worker.plugins.openapi.requests import build_request

LOOPBACK = Policy(["*"], ["127.0.0.1"])


def write(folder, files):
    """Write documents as YAML, and return the path of the first."""
    for name, document in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(yaml.safe_dump(document, sort_keys=False))
    return folder / next(iter(files))


def at(host, **paths):
    return {"openapi": "3.0.3", "servers": [{"url": host.url + "/v1"}], "paths": paths}


@pytest.mark.parametrize("place", ["disk", "web"])
async def test_operations_in_other_files_load_and_a_broken_one_costs_no_other(tmp_path, host, logs, place):
    paths = {f"/tides/{n}": {"get": {"$ref": f"ops/{n}.yml"}} for n in range(140)}
    paths |= {"/ports": {"$ref": "my ports.yml"}, "/lost": {"get": {"$ref": "ops/lost.yml"}}}
    files = {
        "api.yaml": at(host, **paths),
        "my ports.yml": {
            "post": {"operationId": "add", "requestBody": json_body({"$ref": "shared.yml#/port"})}
        },
        "shared.yml": {"day": {"in": "query", "name": "day"}, "port": {"properties": {"name": {}}}},
        **{
            f"ops/{n}.yml": {"operationId": f"tide{n}", "parameters": [{"$ref": "../shared.yml#/day"}]}
            for n in range(140)
        },
    }
    target = write(tmp_path, files)
    if place == "web":
        host.pages |= {f"/{name}": document for name, document in files.items()}
        host.pages["/ops/lost.yml"] = redirect("/ops/lost.yml", 404)
        target = host.url + "/api.yaml"
    async with loaded(target, {"key": "operators-key"}) as toolbox:
        assert list(toolbox.tools) == [*(f"tide{n}" for n in range(140)), "add"]
        await use(toolbox, "tide139", day="mon")
        await use(toolbox, "add", name="Hull")
    get, post = host.requests[-2:]
    assert (get.raw_path, get.headers["Authorization"]) == ("/v1/tides/139?day=mon", "Bearer operators-key")
    assert (post.path, await post.json()) == ("/v1/ports", {"name": "Hull"})
    [warning] = logs
    assert "leaves out get_lost: the target of the $ref 'ops/lost.yml'" in warning


@pytest.mark.parametrize("way", ["$ref", "loaded $ref", "manifest", "redirect"])
async def test_a_remote_document_never_reads_the_disk(tmp_path, host, way):
    private = write(tmp_path, {"private.yaml": at(host, **{"/a": {"get": {"operationId": "private"}}})})
    target = private.as_uri()
    host.pages["/remote"] = {
        "manifest": {"api": {"url": target}},
        "redirect": redirect(target),
    }.get(way, {"paths": {"/a": {"$ref": f"{target}#/paths/~1a"}}})
    async with open_toolbox([], LOOPBACK) as toolbox:
        assert not (await toolbox.select(request_for({"url": host.url + "/remote"}))).tools

    paths = {"/a": {"$ref": f"{host.url}/remote#/paths/~1a"}}
    if way == "loaded $ref":
        paths = {"/own": {"$ref": "private.yaml#/info"}} | paths
    for source in (host.url + "/remote", write(tmp_path, {"api.yaml": at(host, **paths)})):
        with pytest.raises(ConfigError):
            async with loaded(source, policy=LOOPBACK):
                pass


async def test_a_files_server_is_trusted_and_no_other_address_in_it(tmp_path, host, other, logs):
    elsewhere = {"get": {"operationId": "elsewhere", "servers": [{"url": other.url}]}}
    path = write(tmp_path, {"api.yaml": at(host, **{"/a": {"get": {}}, "/b": elsewhere})})
    async with loaded(path) as toolbox:
        assert await use(toolbox, "get_a") == "ok"
        with pytest.raises(ToolError, match="private"):
            await use(toolbox, "elsewhere")
    async with loaded(path, {"key": "operators-key"}, LOOPBACK) as toolbox:
        assert list(toolbox.tools) == ["get_a"]
    assert "leaves out elsewhere: its description names another server" in logs[-1]

    with pytest.raises(ConfigError, match="--allow-plugin-network"):
        async with loaded(write(tmp_path, {"api.yaml": at(host, **{"/a": {"$ref": other.url}})})):
            pass
    assert other.requests == []


async def test_a_file_without_a_server_needs_the_option(tmp_path, host):
    path = write(tmp_path, {"api.yaml": api()})
    with pytest.raises(ConfigError, match=r"--tool-option it\.server=URL"):
        async with loaded(path):
            pass
    async with loaded(path, {"server": host.url}) as toolbox:
        assert await use(toolbox, "ping") == "ok"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("paths:\n  /a:\n\tget: {}", "line 3 is indented with a tab. Use spaces"),
        ("info:\n  title: Tides: hourly", "at line 2 column 15"),
        ("a: é\nb: \x07", "line 2 has a control character"),
        ('{"paths":\n {"/a": }', "not valid JSON: .* line 2"),
    ],
)
def test_a_syntax_error_names_its_line(text, message):
    with pytest.raises(ToolError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            {"maximum": "14", "minimum": "0.5", "maxItems": "3"},
            {"maximum": 14, "minimum": 0.5, "maxItems": 3},
        ),
        ({"type": "string", "enum": [1, True, "a"]}, {"type": "string", "enum": ["1", "true", "a"]}),
        ({"type": "integer", "enum": ["1", 2]}, {"type": "integer", "enum": [1, 2]}),
    ],
)
def test_quotes_in_the_wrong_place_change_nothing(written, meant):
    assert properties(with_schemas(written)) == {"body": meant}


async def test_what_is_dropped_is_warned_of(tmp_path, host, logs):
    upload = {"post": {"requestBody": {"content": {"application/octet-stream": {}}}}}
    days = {"get": {"parameters": [{"in": "query", "name": "days", "schema": {"maximum": "a fortnight"}}]}}
    path = write(tmp_path, {"api.yaml": at(host, **{"/photo": upload, "/days": days, "tides": days})})
    async with loaded(path) as toolbox:
        assert list(toolbox.tools) == ["get_days"]
    warnings = "\n".join(logs)
    assert "leaves out post_photo: its body is neither JSON nor a form without files. Write a" in warnings
    assert "leaves out tides: its path does not start with a slash" in warnings
    assert "ignores a maximum of get_days that JSON Schema does not allow" in warnings


def test_capitals_in_a_keyword_change_nothing():
    parameter = {"in": "Query", "name": "q", "schema": {"type": "String"}}
    assert properties(api("GET", parameters=[parameter])) == {"q": {"type": "string"}}


def test_operations_without_a_usable_id_get_names_of_their_own():
    ids = ["list", "list", "潮汐", ""]
    operations, _ = read({"paths": {f"/p{n}": {"get": {"operationId": id}} for n, id in enumerate(ids)}})
    assert [operation.definition.name for operation in operations] == ["list", "list_2", "get_p2", "get_p3"]


def field(name, place="formData", **fields):
    return {"name": name, "in": place, "type": "string", **fields}


async def test_swagger_2_is_called_as_it_describes(tmp_path, host, logs):
    listed = {"type": "array", "items": {"type": "string"}}
    paths = {
        "/pets/{id}": {
            "parameters": [{"$ref": "#/parameters/id"}],
            "put": {
                "parameters": [{"in": "body", "name": "pet", "required": True, "schema": {"$ref": "#/pet"}}]
            },
            "post": {"parameters": [field("name", required=True), field("tags", **listed)]},
            "patch": {"parameters": [field("photo", type="file")]},
        }
    }
    document = {
        "swagger": "2.0",
        "host": f"127.0.0.1:{host.port}",
        "basePath": "/v2",
        "schemes": ["http"],
        "securityDefinitions": {"login": {"type": "basic"}},
        "parameters": {"id": field("id", "path", type="integer", minimum=1, required=True)},
        "pet": {"properties": {"name": {"type": "string", "x-nullable": True}}, "required": ["name"]},
        "paths": paths,
    }
    async with loaded(write(tmp_path, {"pets.yml": document}), {"key": "ada:pass"}) as toolbox:
        schema = toolbox.tools["put_pets_id"].spec.parameters
        await use(toolbox, "put_pets_id", id=1, name="Rex")
        await use(toolbox, "post_pets_id", id=1, name="a&b", tags=["x", "y"])
    assert (schema["required"], schema["properties"]) == (
        ["id", "name"],
        {"id": {"type": "integer", "minimum": 1}, "name": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
    )
    put, post = host.requests
    assert (put.path, put.headers["Authorization"]) == ("/v2/pets/1", "Basic YWRhOnBhc3M=")
    assert json.loads(await put.read()) == {"name": "Rex"}
    assert parse_qs(await post.text()) == {"name": ["a&b"], "tags": ["x,y"]}
    assert "leaves out patch_pets_id" in logs[-1]


@pytest.mark.parametrize(
    ("collection", "query"),
    [(None, "q=a%2Cb"), ("ssv", "q=a%20b"), ("tsv", "q=a%09b"), ("pipes", "q=a%7Cb"), ("multi", "q=a&q=b")],
)
def test_a_swagger_list_is_joined_by_its_format(collection, query):
    parameter = field("q", "query", type="array", collectionFormat=collection)
    document = {"swagger": "2.0", "host": "b.test", "schemes": ["http", "https"]}
    [operation], _ = read(api(parameters=[parameter], document=document))
    assert str(build_request(operation, {"q": ["a", "b"]}, {}).url) == f"https://b.test/ping?{query}"
