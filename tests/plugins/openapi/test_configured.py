"""An operator's OpenAPI plugins, mostly against a real FastAPI app and the document that it generates."""

import json
from typing import Annotated

import pytest
import yaml
from aiohttp import web
from fastapi import Depends, FastAPI, Form, Header, HTTPException, Query, Request, UploadFile
from fastapi.responses import PlainTextResponse
from fastapi.security import APIKeyCookie, APIKeyHeader, APIKeyQuery, HTTPBasic, HTTPBearer
from pydantic import BaseModel, Field

from tests.plugins.helpers import api, json_body, loaded, redirect, responding, serving, use
from worker import ToolError
from worker.errors import ConfigError
from worker.net.policy import Policy
from worker.plugins.loading import open_toolbox
from worker.plugins.sources import read_sources
from worker.testing.scripted import call, run_reply

KEY = "k3y/of+ours"
LOOPBACK = Policy(networks=["127.0.0.1"])


class Part(BaseModel):
    name: str
    parts: list["Part"] = []


class Item(BaseModel):
    name: str = Field(description="What it is called.")
    price: float = Field(gt=0)
    part: Part | None = None


def shop():
    app = FastAPI()

    @app.get("/items/export", operation_id="export", summary="List all items")
    def export():
        return "internal"

    @app.post("/items/search", operation_id="search")
    def search(): ...

    @app.get("/items/{name}", operation_id="get_item", summary="Look an item up")
    def get_item(
        name: str,
        tags: Annotated[list[str] | None, Query()] = None,
        fresh: bool = False,
        x_note: Annotated[str | None, Header()] = None,
    ):
        if name == "nothing":
            raise HTTPException(404, "No such item")
        return {"name": name, "tags": tags, "fresh": fresh, "note": x_note}

    @app.get("/items/{name}/cost", operation_id="get_cost")
    def get_cost(name: str):
        return "internal"

    @app.post("/items", operation_id="add_item", status_code=201)
    def add_item(item: Item, request: Request):
        return {"item": item, "once": request.headers["Idempotency-Key"]}

    for method in ("PUT", "PATCH"):

        @app.api_route("/items/{name}", methods=[method], operation_id=f"{method.lower()}_item")
        def change_item(name: str, item: Item, request: Request):
            return [request.method, name, item.name]

    for method in ("DELETE", "HEAD", "OPTIONS", "TRACE"):
        app.add_api_route(
            "/items", lambda: None, methods=[method], operation_id=method.lower(), status_code=204
        )

    @app.post("/login", operation_id="login")
    def login(user: Annotated[str, Form()]):
        return user

    @app.post("/photos", operation_id="upload")
    def upload(photo: UploadFile): ...

    @app.get("/openapi.yaml", include_in_schema=False)
    def as_yaml():
        return PlainTextResponse(yaml.safe_dump(app.openapi(), sort_keys=False))

    @app.get("/.well-known/ai-plugin.json", include_in_schema=False)
    def manifest():
        return {"description_for_model": "A small shop.", "api": {"type": "openapi", "url": "/openapi.yaml"}}

    return app


@pytest.fixture
async def url():
    async with serving(shop()) as url:
        yield url


@pytest.mark.parametrize("path", ["/openapi.json", "/openapi.yaml", "/.well-known/ai-plugin.json"])
async def test_a_model_uses_every_method_and_kind_of_parameter(url, path, logs):
    item = {"name": "bolt", "price": 2.5, "part": {"name": "a", "parts": [{"name": "b", "parts": []}]}}
    calls = [
        call("get_item", name="nut", tags=["a", "b"], fresh=True, **{"x-note": "hi"}),
        call("add_item", **item),
        call("put_item", name="nut", body=item),
        call("patch_item", name="nut", body=item),
        call("login", user="a&b=c"),
        *(call(name) for name in ("delete", "head", "options", "trace")),
        call("get_item", name="nothing"),
        call("add_item", name="bolt", price=0),
    ]
    reply = await run_reply(url + path, calls, "Done.")
    assert list(map(json.loads, reply.results[:5])) == [
        {"name": "nut", "tags": ["a", "b"], "fresh": True, "note": "hi"},
        {"item": item, "once": reply.final.steps[0].tool_calls[1].id},
        ["PUT", "nut", "bolt"],
        ["PATCH", "nut", "bolt"],
        "a&b=c",
    ]
    assert reply.results[5:10] == ["Done (HTTP 204)."] * 4 + ['Error: HTTP 404: {"detail":"No such item"}']
    assert reply.results[10].startswith("Error: Invalid price")
    assert any("leaves out upload: its body is not JSON, text or a form" in line for line in logs)


async def test_the_model_is_told_what_the_documents_say(url):
    async with loaded(url + "/.well-known/ai-plugin.json") as toolbox:
        get, add = toolbox.tools["export"].spec, toolbox.tools["add_item"].spec
    assert (get.description, get.idempotent, add.idempotent) == (
        "List all items\nA small shop.",
        True,
        False,
    )
    assert add.parameters["required"] == ["name", "price"]
    assert add.parameters["properties"]["name"] == {"type": "string", "description": "What it is called."}


@pytest.mark.parametrize(
    "text", ["a?fresh=true#b", "a&tags=b", "%2e%2e", "%2Fcost", "{name}", "é 🙂+;", "@b.test", "search"]
)
async def test_arguments_stay_text(url, text):
    async with loaded(url + "/openapi.json") as toolbox:
        answer = json.loads(await use(toolbox, "get_item", name=text, tags=[text]))
    assert answer == {"name": text, "tags": [text], "fresh": False, "note": None}


@pytest.mark.parametrize(
    "arguments",
    [
        *({"name": name} for name in ("", ".", "..", "../login", "a\\..", "..;", "nut/cost", "export")),
        {"x-note": "a\r\nB: c"},
        {"tags": {"fresh": True}},
        {"unheard_of": 1},
    ],
)
async def test_an_argument_that_would_be_more_than_text_is_refused(url, arguments):
    async with loaded(url + "/openapi.json") as toolbox:
        with pytest.raises(ToolError, match=r"^Invalid "):
            await use(toolbox, "get_item", **{"name": "nut"} | arguments)


async def test_several_plugins_are_narrowed_and_told_apart_by_options(url):
    options = {"a.only": "get_item, put_item", "b.only": '["get_item"]', "b.prefix": "b_", "b.timeout": "2"}
    sources = read_sources(
        [f"a={url}/openapi.json", f"b={url}/openapi.yaml"], options | {"a.idempotent": "put_item"}
    )
    async with open_toolbox(sources) as toolbox:
        specs = {name: (tool.spec.timeout, tool.spec.idempotent) for name, tool in toolbox.tools.items()}
        assert specs == {"get_item": (30, False), "put_item": (30, True), "b_get_item": (2, True)}
        assert "nut" in await use(toolbox, "b_get_item", name="nut")


@pytest.mark.parametrize(
    ("scheme", "key"),
    [
        (HTTPBearer(), KEY),
        (HTTPBasic(), f"ada:{KEY}"),
        (APIKeyHeader(name="X-Key"), KEY),
        (APIKeyQuery(name="key"), KEY),
        (APIKeyCookie(name="session"), KEY),
    ],
)
async def test_the_key_goes_where_the_document_asks_for_it(scheme, key):
    app = FastAPI()

    @app.get("/me", operation_id="me")
    def me(given: Annotated[object, Depends(scheme)]):
        return getattr(given, "credentials", getattr(given, "password", given)) == KEY

    async with serving(app) as url, loaded(url + "/openapi.json", {"key": key}) as toolbox:
        assert await use(toolbox, "me") == "true"


async def test_the_model_can_neither_set_nor_read_credentials(host):
    names = [("header", name) for name in ("x-token", "Host", "Authorization", "X-Own")] + [("query", "sig")]
    host.pages["/api"] = api(parameters=[{"in": place, "name": name} for place, name in names])
    host.pages["/ping"] = responding(status=401, text=f"Bad {KEY} in ?sig=k3y%2Fof%2Bours")
    async with loaded(host.url + "/api", {"header.X-Token": KEY, "query.sig": KEY}) as toolbox:
        assert list(toolbox.tools["ping"].spec.parameters["properties"]) == ["X-Own"]
        with pytest.raises(ToolError, match=r"^HTTP 401: Bad \[hidden\] in \?sig=\[hidden\]$"):
            await use(toolbox, "ping")
    assert (host.requests[-1].headers["X-Token"], host.requests[-1].query["sig"]) == (KEY, KEY)


async def test_a_key_is_hidden_however_a_server_quotes_it(host):
    async def quoting(request):
        return web.Response(text=rf"{request.raw_path} k3y\/of+ours open-sesame")

    host.pages |= {"/api": api(document={"components": {"securitySchemes": {"a": {"scheme": "basic"}}}})}
    host.pages["/ping"] = quoting
    async with loaded(host.url + "/api", {"query.sig": KEY, "key": "ada:open-sesame"}) as toolbox:
        assert await use(toolbox, "ping") == "/ping?sig=[hidden] [hidden] [hidden]"


def has_credentials(request):
    return KEY in [
        *request.query.values(),
        *(value.removeprefix("Bearer ") for value in request.headers.values()),
    ]


async def test_credentials_follow_a_redirect_only_until_it_leaves_their_origin(host, other):
    host.pages |= {"/api": api(), "/ping": redirect("/moved")}
    host.pages["/moved"] = redirect(f"{other.url}/away?sig=k3y%2Fof%2Bours")
    other.pages["/away"] = redirect(f"{host.url}/back")
    async with loaded(
        host.url + "/api", {"key": KEY, "header.X-Token": KEY, "query.sig": KEY}, LOOPBACK
    ) as toolbox:
        assert await use(toolbox, "ping") == "ok"
    carried = {request.path: has_credentials(request) for request in host.requests + other.requests}
    assert carried == {"/api": True, "/ping": True, "/moved": True, "/away": False, "/back": False}


async def test_a_document_cannot_send_credentials_elsewhere(host, other):
    body = json_body({"$ref": f"{other.url}/schema"})
    host.pages["/api"] = api("post", requestBody=body, document={"servers": [{"url": other.url + "/v1"}]})
    other.pages["/schema"] = {"type": "string"}
    with pytest.raises(ConfigError, match=r"names another server.*it\.server=URL"):
        async with loaded(host.url + "/api", {"key": KEY}, LOOPBACK):
            pass
    assert [has_credentials(request) for request in other.requests] == [False]

    async with loaded(host.url + "/api", {"key": KEY, "server": other.url + "/v2"}) as toolbox:
        await use(toolbox, "ping", body="a")
    assert (other.paths[-1], has_credentials(other.requests[-1])) == ("/v2/ping", True)
    assert not has_credentials(host.requests[-1])


async def test_no_cookie_passes_from_one_call_to_the_next(host):
    host.pages |= {"/api": api(), "/ping": responding(headers={"Set-Cookie": "user=ada"})}
    async with loaded(f"http://localhost:{host.port}/api") as toolbox:
        await use(toolbox, "ping")
        await use(toolbox, "ping")
    assert "Cookie" not in host.requests[-1].headers


@pytest.mark.parametrize("method", ["post", "put", "delete"])
async def test_a_change_is_never_sent_twice(host, method):
    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    host.pages |= {"/api": api(method), "/ping": hang_up}
    async with loaded(host.url + "/api") as toolbox:
        with pytest.raises(ToolError, match="may have taken effect"):
            await use(toolbox, "ping")
    assert host.paths == ["/api", "/ping"]


@pytest.mark.parametrize(("status", "method", "body"), [(303, "GET", b""), (307, "POST", b'"a"')])
async def test_a_redirected_post_goes_on_as_http_says(host, status, method, body):
    host.pages |= {"/api": api("post", requestBody=json_body({})), "/ping": redirect("/next", status)}
    async with loaded(host.url + "/api") as toolbox:
        await use(toolbox, "ping", body="a")
    last = host.requests[-1]
    assert (last.path, last.method, await last.read()) == ("/next", method, body)


async def test_a_change_whose_redirect_fails_is_not_reported_as_unmade(host, other):
    host.pages |= {"/api": api("post"), "/ping": redirect(other.url, 303)}
    async with loaded(host.url + "/api") as toolbox:
        with pytest.raises(ToolError, match="may have taken effect"):
            await use(toolbox, "ping")


@pytest.mark.parametrize(
    ("response", "text"),
    [
        (
            {"body": b"\x89PNG\0", "content_type": "image/png"},
            "[image/png, 5 bytes, which cannot be shown as text]",
        ),
        ({"body": b"caf\xe9", "content_type": "text/plain", "charset": "ISO-8859-1"}, "café"),
        ({"body": b"plain", "content_type": "text/plain", "charset": "zlib"}, "plain"),
    ],
)
async def test_any_response_becomes_text(host, response, text):
    host.pages |= {"/api": api(), "/ping": responding(**response)}
    async with loaded(host.url + "/api") as toolbox:
        assert await use(toolbox, "ping") == text


@pytest.mark.parametrize(
    ("page", "options", "message"),
    [
        (responding(status=404), {}, r"cannot be fetched \(HTTP 404\)"),
        ("<html>Swagger UI</html>", {}, "not a JSON or YAML object"),
        ({"hello": 1}, {}, "neither an OpenAPI document"),
        (api(document={"servers": [{"url": "ftp://a.test"}]}), {}, "no http URL"),
        (api(), {"only": "pong"}, "no tool called pong"),
        (api(), {"timeout": "soon"}, "positive number"),
        (api(), {"token": KEY}, "token is not one of its options. It has approval, header.NAME, idem"),
        (api(), {"header.X": "a\nb"}, "HTTP cannot carry"),
    ],
)
async def test_a_plugin_that_cannot_load_stops_the_worker_with_the_reason(host, page, options, message):
    host.pages["/api"] = page
    with pytest.raises(ConfigError, match=message):
        async with loaded(host.url + "/api", options):
            pass
