"""OpenAPI documents on disk, split over files, and in Swagger 2."""

import json
from email import message_from_bytes
from urllib.parse import parse_qs

import pytest
import yaml
from aiohttp import web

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


async def test_whole_sections_can_be_in_other_files(tmp_path, host, logs):
    operation = {
        "operationId": "add",
        "parameters": {"$ref": "../shared.yml#/paging"},
        "requestBody": json_body({"$ref": "../api.yaml#/components/schemas/Port"}),
    }
    files = {
        "api.yaml": {
            "servers": {"$ref": "shared.yml#/servers"},
            "paths": {"$ref": "paths/index.yml"},
            "components": {
                "schemas": {"$ref": "schemas/index.yml"},
                "securitySchemes": {"key": {"$ref": "shared.yml#/key"}},
            },
        },
        "paths/index.yml": {"/ports/{id}": {"post": {"$ref": "add.yml"}}, "/ports/all": {"post": {}}},
        "paths/add.yml": operation,
        "schemas/index.yml": {"Port": {"$ref": "port.yml"}},
        "schemas/port.yml": {"properties": {"name": {"type": "string"}}},
        "shared.yml": {
            "servers": [{"url": host.url + "/v1"}],
            "paging": [{"in": "query", "name": "page"}],
            "key": {"type": "apiKey", "in": "header", "name": "X-Key"},
        },
    }
    async with loaded(write(tmp_path, files), {"key": "operators-key"}) as toolbox:
        await use(toolbox, "add", id="7", page=2, name="Hull")
        with pytest.raises(ToolError, match="another path"):
            await use(toolbox, "add", id="all")
    [post] = host.requests
    assert (post.raw_path, await post.json()) == ("/v1/ports/7?page=2", {"name": "Hull"})
    assert (post.headers["X-Key"], logs) == ("operators-key", [])

    (tmp_path / "paths/index.yml").unlink()
    with pytest.raises(ConfigError, match=r"'paths/index\.yml' does not exist"):
        async with loaded(tmp_path / "api.yaml"):
            pass


def posting(media_type, schema):
    return {"post": {"requestBody": {"content": {media_type: {"schema": schema}}}}}


async def test_text_and_multipart_bodies_are_sent_unless_they_are_uploads(tmp_path, host, logs):
    binary = {"type": "string", "format": "binary"}
    fields = {"to": {"type": "array"}, 'a"b': {"type": "string"}, "headers": {"type": "object"}}
    left_out = {
        "/photo": posting("multipart/form-data", {"properties": {"title": {}, "photo": binary}}),
        "/album": posting("multipart/form-data", {"properties": {"all": {"items": binary}}}),
        "/scan": posting("multipart/form-data", {"properties": {"a": {"contentMediaType": "image/png"}}}),
        "/xml": posting("application/xml", {"properties": {"name": {}}}),
    }
    usable = {
        "/note": posting("text/plain; charset=utf-8", {}),
        "/mail": posting("multipart/form-data", {"properties": fields}),
        "/swagger": {"post": {"consumes": ["multipart/form-data"], "parameters": [field("name")]}},
    }
    parts = []

    async def read_parts(request):
        head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
        for part in message_from_bytes(head + await request.read()).get_payload():
            name = part.get_param("name", header="Content-Disposition")
            parts.append((name, part.get_content_type(), part.get_payload(decode=True).decode()))
        return web.Response()

    host.pages["/v1/mail"] = host.pages["/v1/swagger"] = read_parts
    async with loaded(write(tmp_path, {"api.yaml": at(host, **usable, **left_out)})) as toolbox:
        assert list(toolbox.tools) == ["post_note", "post_mail", "post_swagger"]
        assert toolbox.tools["post_note"].spec.parameters["properties"]["body"]["type"] == "string"
        await use(toolbox, "post_note")
        await use(toolbox, "post_note", body='Café "au lait"')
        await use(toolbox, "post_mail", to=["a", "b"], headers={"x": 1}, **{'a"b': "é\r\n--"})
        await use(toolbox, "post_swagger", name="Rex")
    empty, note, *_ = host.requests
    assert (await empty.text(), await note.text()) == ("", 'Café "au lait"')
    assert (note.content_type, note.charset) == ("text/plain", "utf-8")
    assert parts == [
        ("to", "text/plain", "a"),
        ("to", "text/plain", "b"),
        ("headers", "application/json", '{"x": 1}'),
        ("a%22b", "text/plain", "é\r\n--"),
        ("name", "text/plain", "Rex"),
    ]
    assert [line.partition("leaves out post_")[2].partition(":")[0] for line in logs] == [
        path[1:] for path in left_out
    ]


@pytest.mark.parametrize(
    ("policy", "tools", "warning"),
    [
        (Policy(["https://elsewhere.test/"]), [], "--allow-plugin-url would allow it"),
        (Policy(["*"]), [], "--allow-plugin-network would allow it"),
        (LOOPBACK, ["get_a"], "leaves out 1 of its operations, such as post_b: its body is"),
    ],
)
async def test_what_a_requests_plugin_loses_is_logged_with_the_remedy(host, logs, policy, tools, warning):
    host.pages["/api"] = at(host, **{"/a": {"get": {}}, "/b": posting("image/png", {})})
    async with open_toolbox([], policy) as toolbox:
        assert list((await toolbox.select(request_for({"url": host.url + "/api"}))).tools) == tools
    [line] = logs
    assert warning in line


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


@pytest.mark.parametrize("is_named_remotely", [False, True])
async def test_a_file_without_a_server_needs_the_option(tmp_path, host, is_named_remotely):
    host.pages["/remote"] = at(host)
    servers = {"servers": {"$ref": f"{host.url}/remote#/servers"}} if is_named_remotely else {}
    path = write(tmp_path, {"api.yaml": api(document=servers)})
    with pytest.raises(ConfigError, match=r"--tool-option it\.server=URL"):
        async with loaded(path, policy=LOOPBACK):
            pass
    async with loaded(path, {"server": host.url}, LOOPBACK) as toolbox:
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
        ({"type": "integer", "default": "3"}, {"type": "integer", "default": 3}),
        ({"type": "string", "const": 2}, {"type": "string", "const": "2"}),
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
    assert "leaves out post_photo: its body is not JSON, text or a form without files. Write a" in warnings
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
