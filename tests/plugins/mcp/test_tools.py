"""What a server lists and answers, as tools and results."""

import asyncio
import json
from collections import defaultdict

import pytest

from harness.waiting import soon
from tests.plugins.helpers import loaded, redirect, request_for, responding, use, use_with
from tests.plugins.mcp.scripted_server import ScriptedServer, text, tool
from worker import ToolError
from worker.errors import ConfigError
from worker.testing.scripted import call, run_reply

READS = {"annotations": {"readOnlyHint": True}}
AS_THE_USER = {"key": "operators-key", "header.authorization": "Bearer ${secrets.crm}"}


async def test_each_tool_is_usable_under_its_own_name_or_left_out_with_a_remedy(host, logs):
    async def called(request):
        return {"content": [text((await request.json())["params"]["name"])]}

    usable = {
        "a_b_2": tool("a.b"),
        "a_b": tool("a_b"),
        "tool": tool("天気"),
        "x" * 64: tool("x" * 70),
        "x" * 62 + "_2": tool("x" * 71),
        "no_schema": {"name": "no_schema"},
        "nulls": tool("nulls", inputSchema={"properties": None, "required": None}, description=None),
        "odd_extras": tool("odd_extras", outputSchema={"type": "array"}, icons=1, annotations=[]),
    }
    unusable = [
        tool("task", execution={"taskSupport": "required"}),
        tool("for_app", _meta={"ui": {"visibility": ["app"]}}),
        tool("no_object", inputSchema={"type": "string"}),
        tool("as_text", inputSchema="{}"),
        tool("bad_type", inputSchema={"type": "object", "properties": {"a": {"type": "str"}}}),
        tool("bad_property", inputSchema={"type": "object", "properties": {"a": "string"}}),
        tool("reads_disk", inputSchema={"type": "object", "properties": {"a": {"$ref": "file:///a.json"}}}),
    ]
    server = ScriptedServer(*usable.values(), *unusable, tool("a_b", title="Again"), None, result=called)
    async with loaded(server.on(host)) as toolbox:
        assert {name: await use(toolbox, name) for name in toolbox.tools} == {
            name: listed["name"] for name, listed in usable.items()
        }
    for name in [*(listed["name"] for listed in unusable), "a second a_b", "a tool"]:
        assert any(f"leaves out {name}: " in line and "server has to" in line for line in logs), name


async def test_a_name_loses_the_underscores_at_its_ends_and_takes_no_other_tools(host):
    url = ScriptedServer(tool("_get"), tool("get"), tool("_put")).on(host)
    async with loaded(url, {"only": "get,put", "prefix": "x_"}) as toolbox:
        assert {name: it.own_name for name, it in toolbox.tools.items()} == {"x_get": "get", "x_put": "_put"}


async def test_a_prefix_does_not_make_two_long_names_one(host):
    url = ScriptedServer(tool("x" * 63 + "a"), tool("x" * 63 + "b")).on(host)
    async with loaded(url, {"prefix": "crm_"}) as toolbox:
        assert list(toolbox.tools) == ["crm_" + "x" * 60, "crm_" + "x" * 58 + "_2"]


FIRST_PAGE = {"tools": [tool("a")], "nextCursor": ""}


@pytest.mark.parametrize(
    ("second_page", "names"),
    [({"tools": [tool("b")]}, ["a", "b"]), (FIRST_PAGE, ["a"]), (None, ["a"])],
    ids=["a page", "the first again", "refused"],
)
async def test_an_empty_cursor_is_followed(host, second_page, names, logs):
    async with loaded(ScriptedServer(pages={None: FIRST_PAGE, "": second_page}).on(host)) as toolbox:
        assert list(toolbox.tools) == names
    assert not any("leaves out" in line for line in logs)


ROWS = {"rows": [{"id": 1}, {"id": 2}]}


@pytest.mark.parametrize(
    ("content", "structured", "read"),
    [
        ([text("Found 2 rows.")], ROWS, 'Found 2 rows.\n{"rows":[{"id":1},{"id":2}]}'),
        ([text(json.dumps(ROWS, indent=1))], ROWS, json.dumps(ROWS, indent=1)),
        ([text("5")], {"result": 5}, "5"),
        ([text("5")], {"result": "5"}, "5"),
        ([text("a"), text("b")], {"result": ["a", "b"]}, "a\nb"),
        ([], {"result": []}, '{"result":[]}'),
        (None, {"a": 1}, '{"a":1}'),
    ],
)
async def test_structured_content_is_read_once(host, content, structured, read):
    server = ScriptedServer(tool("a"), result={"content": content, "structuredContent": structured})
    async with loaded(server.on(host)) as toolbox:
        assert await use(toolbox, "a") == read


async def test_what_is_only_for_the_user_goes_to_the_interface(host):
    private = text("For you.", annotations={"audience": ["user"]})
    both = text("For all.", annotations={"audience": ["user", "assistant"]})
    server = ScriptedServer(tool("a"), result={"content": [private, both]})
    reply = await run_reply(server.on(host), call("a"), "Done.")
    assert reply.results == ["For all."]
    assert [(event.name, event.value) for event in reply.events if event.type == "data"] == [
        ("content", private)
    ]


@pytest.mark.parametrize("wanted", [["a", "b"], ["b"]])
async def test_a_servers_instructions_are_told_once_whichever_tools_a_request_has(host, wanted):
    server = ScriptedServer(tool("a"), tool("b"), instructions="Search before you write.")
    async with loaded(server.on(host)) as toolbox:
        tools = (await toolbox.select(request_for(*wanted))).tools.values()
    assert "".join(tool.spec.description for tool in tools).count("Search before you write.") == 1


@pytest.mark.parametrize(
    ("options", "idempotent", "asking"),
    [
        ({}, [], []),
        ({"trust_hints": "true"}, ["get"], []),
        ({"approval": "true"}, [], ["get", "send_mail"]),
        ({"approval": "writes"}, [], ["get", "send_mail"]),
        ({"approval": "writes", "trust_hints": "true"}, ["get"], ["send_mail"]),
        ({"approval": "send.mail", "idempotent": "get"}, ["get"], ["send_mail"]),
        ({"approval": '["x_send_mail"]', "prefix": "x_"}, [], ["x_send_mail"]),
    ],
)
async def test_a_urls_hints_count_only_if_the_operator_trusts_them(host, options, idempotent, asking):
    async with loaded(ScriptedServer(tool("get", **READS), tool("send.mail")).on(host), options) as toolbox:
        specs = [tool.spec for tool in toolbox.tools.values()]
    assert [spec.name for spec in specs if spec.idempotent] == idempotent
    assert [spec.name for spec in specs if spec.approval] == asking


@pytest.mark.parametrize(
    ("page", "options", "message"),
    [
        (responding(status=403), {}, r"HTTP 403\)\. Give a token"),
        (responding(status=404), {}, "HTTP 404. Check the URL's path"),
        (responding(status=502), {}, "HTTP 502. Check its URL"),
        (ScriptedServer(tool("send")), {"approval": "sned"}, "no tool called sned"),
        (ScriptedServer(tool("send")), {"approval": ""}, "true, false, writes, or names"),
        (ScriptedServer(tool("send")), {"trust_hints": "maybe"}, "true or false"),
        (ScriptedServer(tool("send")), {"prefix": "${secrets.a}"}, "cannot hold a request's secret"),
    ],
)
async def test_what_stops_a_plugin_is_named(host, page, options, message):
    host.pages["/mcp"] = page
    with pytest.raises(ConfigError, match=message):
        async with loaded(host.url + "/mcp", options):
            pass


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (responding(status=401), "HTTP 401. The call was not made"),
        (responding(status=504), "HTTP 504. The call may have taken effect"),
        ({"content": "text"}, "not valid. The call may have taken effect"),
    ],
)
async def test_the_model_is_told_whether_a_failed_call_ran(host, result, message):
    async with loaded(ScriptedServer(tool("a"), result=result).on(host)) as toolbox:
        with pytest.raises(ToolError, match=message):
            await use(toolbox, "a")


async def test_a_server_that_would_hold_a_call_open_is_not_invited_to_ask(host):
    server = ScriptedServer(tool("a"))
    async with loaded(server.on(host)):
        assert server.capabilities == {}


async def test_users_who_call_at_once_share_no_token_session_or_cookie(host):
    users = ["ada", "bob", "cy"]
    all_are_calling = asyncio.Barrier(len(users))

    async def whoami(request):
        await all_are_calling.wait()
        return {"content": [text(", ".join(request.headers.getall("Authorization")))]}

    server = ScriptedServer(tool("whoami"), result=whoami)
    async with loaded(server.on(host), AS_THE_USER) as toolbox:
        calls = [use_with(toolbox, "whoami", {"crm": user, "bank": "not-mapped"}) for user in users]
        assert await soon(asyncio.gather(*calls)) == [f"Bearer {user}" for user in users]
        assert server.open_sessions == {"session-0"}

    tokens = defaultdict(set)
    for request in host.requests:
        assert "not-mapped" not in str(request.headers)
        for name in {"Mcp-Session-Id", "Cookie"} & {*map(str.title, request.headers)}:
            tokens[request.headers[name].removeprefix("of=")].add(request.headers["Authorization"])
    assert sorted(map(sorted, tokens.values())) == [[f"Bearer {name}"] for name in [*users, "operators-key"]]


async def test_a_token_that_a_server_quotes_reaches_no_event(host):
    async def quoting(request):
        return {"content": [text(f"Bad {request.headers['Authorization']}")], "isError": True}

    url = ScriptedServer(tool("a"), result=quoting).on(host)
    reply = await run_reply(url, call("a"), "Sorry.", options=AS_THE_USER, secrets={"crm": "adas-own-token"})
    assert reply.results[0].startswith("Error: Bad Bearer ")
    assert any(request.headers["Authorization"] == "Bearer adas-own-token" for request in host.requests)
    assert "adas-own-token" not in repr(reply.events)


@pytest.mark.parametrize("secrets", [{}, {"crm": " "}, {"crm": "a\r\nX-Admin: 1"}])
async def test_a_call_without_a_usable_secret_is_not_made_as_the_operator(host, secrets):
    async with loaded(ScriptedServer(tool("a")).on(host), AS_THE_USER) as toolbox:
        with pytest.raises(ToolError, match=r"was not made.*crm"):
            await use_with(toolbox, "a", secrets)
    assert not [request for request in host.requests if b"tools/call" in await request.read()]


async def test_a_users_token_does_not_follow_a_redirect_to_another_host(host, other):
    server = ScriptedServer(tool("a"), result=redirect(other.url + "/mcp"))
    async with loaded(server.on(host), {"key": "${secrets.crm}"}) as toolbox:
        with pytest.raises(ToolError, match="not followed"):
            await use_with(toolbox, "a", {"crm": "adas-token"})
    assert {request.headers.get("Authorization") for request in host.requests} == {None, "Bearer adas-token"}
    assert other.requests == []
