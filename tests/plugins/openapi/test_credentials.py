"""An operator's OpenAPI plugin that acts as the user, and asks first."""

import asyncio
import json

import pytest

from tests.plugins.helpers import api, loaded, redirect, responding, use, use_with
from worker import ToolError
from worker.net.policy import Policy
from worker.plugins.openapi import api as api_module

AS_THE_USER = {"key": "operators-key", "header.authorization": "Bearer ${secrets.crm}"}


async def test_each_call_carries_its_own_users_token_and_the_description_the_operators(host):
    host.pages["/api"] = api()
    async with loaded(host.url + "/api", AS_THE_USER) as toolbox:
        await asyncio.gather(*(use_with(toolbox, "ping", {"crm": user}) for user in ("ada", "bob")))
        with pytest.raises(ToolError, match=r"was not made.*crm"):
            await use_with(toolbox, "ping", {"bank": "cy"})
    assert sorted((request.path, request.headers.getall("Authorization")) for request in host.requests) == [
        ("/api", ["Bearer operators-key"]),
        ("/ping", ["Bearer ada"]),
        ("/ping", ["Bearer bob"]),
    ]


async def test_a_users_key_goes_where_the_document_asks_and_the_model_cannot_set_it(host):
    schemes = {"securityDefinitions": {"a": {"type": "apiKey", "in": "query", "name": "token"}}}
    host.pages["/api"] = api(parameters=[{"in": "query", "name": "token"}], document=schemes)
    async with loaded(host.url + "/api", {"key": "${secrets.crm}"}) as toolbox:
        assert toolbox.tools["ping"].spec.parameters["properties"] == {}
        await use_with(toolbox, "ping", {"crm": "a&b"})
    assert host.paths == ["/api", "/ping?token=a%26b"]
    assert not any("Authorization" in request.headers for request in host.requests)


async def test_a_users_token_does_not_follow_a_redirect_to_another_host(host, other):
    host.pages |= {"/api": api(), "/ping": redirect(other.url)}
    options = {"header.X-User": "${secrets.crm}"}
    async with loaded(host.url + "/api", options, Policy(networks=["127.0.0.1"])) as toolbox:
        await use_with(toolbox, "ping", {"crm": "adas-token"})
    carried = [request.headers.get("X-User") for request in host.requests + other.requests]
    assert carried == [None, "adas-token", None]


@pytest.mark.parametrize(
    ("approval", "asking"),
    [("false", []), ("writes", ["remove", "remove_2"]), ("remove", ["remove", "remove_2"]), ("get", ["get"])],
)
async def test_approval_covers_every_operation_that_its_name_could_mean(host, approval, asking):
    remove = {"delete": {"operationId": "remove"}}
    host.pages["/api"] = {"paths": {"/a": {"get": {"operationId": "get"}, **remove}, "/b": remove}}
    async with loaded(host.url + "/api", {"approval": approval}) as toolbox:
        assert [name for name, tool in toolbox.tools.items() if tool.spec.approval] == asking


async def test_json_that_is_too_long_to_read_stays_json(host, monkeypatch):
    monkeypatch.setattr(api_module, "MAX_OPERATOR_RESPONSE_BYTES", 22)
    host.pages |= {"/api": api(), "/ping": responding(text='{"rows": ["one", "two", "three"]}')}
    async with loaded(host.url + "/api") as toolbox:
        assert json.loads(await use(toolbox, "ping"))["start"] == {"rows": ["one", "two"]}
