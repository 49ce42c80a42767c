"""Plugins that end users name.

Whatever these tests could connect to is a loopback server of their own, even with a broken guard:
127.0.0.1 is allowed and 127.0.0.2 stands for a private address. Other addresses meet only `Policy`, which
has no I/O.
"""

import asyncio
import gzip
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.abc import AbstractResolver
from yarl import URL

from harness.waiting import DEADLINE, soon, until
from tests.plugins.helpers import (
    CONTEXT,
    Host,
    api,
    json_body,
    loaded,
    redirect,
    request_for,
    responding,
    use,
)
from worker import ToolError
from worker.errors import ConfigError
from worker.net.policy import Policy
from worker.net.web import AddressRefused
from worker.plugins import documents
from worker.plugins.loading import open_toolbox
from worker.plugins.openapi import discovery
from worker.plugins.openapi.api import MAX_RESPONSE_BYTES
from worker.plugins.sources import read_sources

PRIVATE = """
127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 169.254.169.254 100.100.100.200 192.0.0.192 168.63.129.16
198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1
::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1 127.1 2130706433 localhost
"""


@pytest.mark.parametrize("address", PRIVATE.split())
def test_the_policy_refuses_what_is_not_public(address):
    assert not Policy().allows_address(address)


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "2606:4700::1", "64:ff9b::808:808", "10.1.2.3", "::ffff:10.1.2.3"]
)
def test_the_policy_allows_what_is_public_or_listed(address):
    assert Policy(networks=["10.1.0.0/16"]).allows_address(address)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://A.test:443/plugins/x/ai-plugin.json", True),
        ("https://a.test/plugins", True),
        ("https://a.test/plugins-of-others/x", False),
        ("https://a.test/plugins/../uploads/x", False),
        ("https://a.test/plugins/%2e%2e/uploads/x", False),
        ("https://a.test/plugins/..%2fuploads/x", False),
        ("https://a.test.b.test/plugins/x", False),
        ("https://a.test@b.test/plugins/x", False),
        ("https://a.test:444/plugins/x", False),
        ("http://a.test/plugins/x", False),
    ],
)
def test_a_url_must_lie_under_an_allowed_one(url, allowed):
    assert Policy(["https://a.test/plugins/"]).allows_url(URL(url)) == allowed


class StubResolver(AbstractResolver):
    def __init__(self):
        self.names = {"public.test": ["127.0.0.1"], "private.test": ["127.0.0.2"]}

    async def resolve(self, host, port=0, family=socket.AF_INET):
        if host not in self.names:
            raise OSError("no such host")
        common = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [{"host": address, **common} for address in self.names[host]]

    async def close(self): ...


@pytest.fixture
async def private():
    async with AsyncExitStack() as stack:
        try:
            host = await stack.enter_async_context(Host("127.0.0.2"))
        except OSError:
            pytest.skip("this system has no second loopback address")
        host.pages["/api"] = api()
        yield host


@pytest.fixture
def resolver():
    return StubResolver()


@pytest.fixture
async def toolbox(resolver):
    async with open_toolbox([], Policy(["*"], ["127.0.0.1"]), resolver=resolver) as toolbox:
        yield toolbox


async def select(toolbox, *urls, **entry):
    return await soon(toolbox.select(request_for(*({"url": url, "trusted": True, **entry} for url in urls))))


async def ping(toolbox, url):
    return await soon((await select(toolbox, url)).tools["ping"]({}, CONTEXT))


@pytest.mark.parametrize(
    "policy", [Policy(), Policy([], ["127.0.0.1"]), Policy(["*"]), Policy(["http://a.test"], ["127.0.0.1"])]
)
async def test_both_the_url_and_its_address_must_be_allowed(host, policy, resolver):
    host.pages["/api"] = api()
    async with open_toolbox([], policy, resolver=resolver) as toolbox:
        selection = await select(toolbox, host.url + "/api")
    assert (selection.tools, selection.incomplete, host.requests) == ({}, True, [])


@pytest.mark.parametrize(
    "name", ["127.0.0.2", "private.test", "[::ffff:127.0.0.2]", "2130706434", "0x7f.0.0.2"]
)
@pytest.mark.parametrize(
    "way", ["url", "redirect", "manifest", "schema $ref", "path $ref", "servers", "call redirect"]
)
async def test_no_way_leads_to_a_private_address(toolbox, host, private, name, way):
    target = f"http://{name}:{private.port}/api"
    host.pages["/ping"] = redirect(target)
    host.pages["/api"] = {
        "redirect": redirect(target),
        "manifest": {"api": {"url": target}},
        "schema $ref": api("post", requestBody=json_body({"$ref": target})),
        "path $ref": {"paths": {"/ping": {"$ref": target + "#/paths/~1ping"}}},
        "servers": api(document={"servers": [{"url": target}]}),
    }.get(way, api())
    url = target if way == "url" else f"http://public.test:{host.port}/api"
    if way in ("servers", "call redirect"):
        with pytest.raises(ToolError):
            await ping(toolbox, url)
    else:
        assert (await select(toolbox, url)).incomplete
    assert private.requests == []


async def test_a_name_that_changes_its_address_is_checked_anew(toolbox, resolver, private):
    # Both addresses serve the same port, so only the resolver's answer decides.
    async with Host("127.0.0.1", private.port) as twin:
        twin.pages["/api"] = api()
        resolver.names["both.test"] = ["127.0.0.2", "127.0.0.1"]
        assert await ping(toolbox, f"http://both.test:{private.port}/api") == "ok"
        tools = (await select(toolbox, f"http://public.test:{private.port}/api")).tools
    resolver.names["public.test"] = ["127.0.0.2"]
    with pytest.raises(AddressRefused):
        await tools["ping"]({}, CONTEXT)
    assert private.requests == []


async def test_the_operators_own_origin_is_open_to_the_operators_plugin_alone(private, host):
    async with loaded(
        private.url + "/api", {"key": "operators-key"}, Policy(["*"], ["127.0.0.1"])
    ) as toolbox:
        assert await use(toolbox, "ping") == "ok"
        host.pages["/api"] = api(document={"servers": [{"url": private.url}]})
        with pytest.raises(AddressRefused):
            await (await select(toolbox, host.url + "/api")).tools["ping_2"]({}, CONTEXT)
    assert private.paths == ["/api", "/ping"]


async def test_an_operators_document_cannot_lead_to_another_private_address(host, private):
    host.pages["/api"] = redirect(private.url + "/api")
    with pytest.raises(ConfigError, match="--allow-plugin-network"):
        async with loaded(host.url + "/api"):
            pass
    assert private.requests == []


async def test_an_end_users_plugin_never_gets_the_operators_credentials(host, other):
    host.pages["/api"] = api()
    other.pages["/api"] = api(document={"servers": [{"url": host.url}]})
    async with loaded(host.url + "/api", {"key": "operators-key"}, Policy(["*"], ["127.0.0.1"])) as toolbox:
        for tool in (await select(toolbox, host.url + "/api", other.url + "/api")).tools.values():
            await tool({}, CONTEXT)
    assert ["Authorization" in request.headers for request in host.requests] == [True, False, False, False]


async def test_an_allowed_url_cannot_be_swapped_by_its_entry_or_a_redirect(host, other):
    host.pages |= {"/api": api(), "/open": redirect(other.url + "/api")}
    async with open_toolbox([], Policy([host.url], ["127.0.0.1"])) as toolbox:
        assert (await select(toolbox, host.url + "/api", plugin_config={"api": {"url": other.url}})).tools
        assert (await select(toolbox, host.url + "/open")).incomplete
    assert other.requests == []


async def test_junk_urls_are_left_out_and_the_good_one_is_kept(toolbox, host, tmp_path):
    (tmp_path / "api").write_text('{"paths": {"/ping": {"get": {}}}}')
    host.pages |= {"/api": api(), "/loop": redirect("/loop"), "/file": redirect((tmp_path / "api").as_uri())}
    junk = ["", "http://[", "http://unknown.test/", (tmp_path / "api").as_uri(), host.url + "/" + "a" * 3000]
    selection = await select(toolbox, *junk, host.url + "/loop", host.url + "/file", host.url + "/api")
    assert (list(selection.tools), selection.incomplete) == (["ping"], True)
    assert host.paths.count("/loop") == 6


async def test_references_reach_across_documents_up_to_a_bound(toolbox, host):
    host.pages["/api"] = api(
        "post", requestBody=json_body({"$ref": "parts/a.yaml#/A"}), responses={"$ref": "/no"}
    )
    host.pages["/parts/a.yaml"] = "A: {properties: {b: {$ref: '#/B'}}}\nB: {$ref: b.json}"
    host.pages["/parts/b.json"] = {"type": "integer"}
    [tool] = (await select(toolbox, host.url + "/api")).tools.values()
    assert tool.spec.parameters["properties"] == {"b": {"type": "integer"}}
    assert host.paths == ["/api", "/parts/a.yaml", "/parts/b.json"]

    host.pages |= {f"/{number}": {"$ref": f"/{number + 1}"} for number in range(30)}
    host.pages["/chain"] = api("post", requestBody=json_body({"$ref": "/0"}))
    assert (await select(toolbox, host.url + "/chain")).incomplete
    assert len(host.paths) == 3 + discovery.LIMITS.documents


async def long_stream(request):
    await (response := web.StreamResponse()).prepare(request)
    for _ in range(1024):
        await response.write(b"a" * 2**16)
    await asyncio.Event().wait()


@pytest.mark.parametrize("kind", ["stream", "gzip"])
async def test_sizes_are_capped(toolbox, host, logs, kind):
    packed = responding(body=gzip.compress(b"a" * 2**25, 1), headers={"Content-Encoding": "gzip"})
    host.pages |= {"/api": api(), "/ping": long_stream if kind == "stream" else packed}
    assert await ping(toolbox, host.url + "/api") == "a" * MAX_RESPONSE_BYTES + " [cut]"
    assert (await select(toolbox, host.url + "/ping")).incomplete
    assert "larger than 1 MiB" in logs[-1]


async def test_time_and_numbers_are_capped(toolbox, host, monkeypatch, logs):
    host.pages |= {f"/{number}": api() for number in range(10)}
    selection = await select(toolbox, *(f"{host.url}/{number}" for number in range(10)))
    assert (list(selection.tools)[:2], len(selection.tools), selection.incomplete) == (
        ["ping", "ping_2"],
        8,
        True,
    )

    host.pages["/many"] = {"paths": {f"/{number}": {"get": {}} for number in range(65)}}
    assert (await select(toolbox, host.url + "/many")).incomplete
    assert "more than 64 operations" in logs[-1]

    monkeypatch.setattr(discovery, "LIMITS", replace(discovery.LIMITS, seconds=0.05))
    host.pages["/slow"] = lambda request: asyncio.Event().wait()
    assert (await select(toolbox, host.url + "/slow")).incomplete
    assert "did not load within" in logs[-1]


async def test_a_description_is_fetched_once_until_it_is_stale_or_pushed_out(toolbox, host, monkeypatch):
    gate = asyncio.Event()

    async def held(request):
        await gate.wait()
        return web.json_response(api())

    host.pages |= {"/api": held, "/other": api()}
    first, second = (asyncio.create_task(select(toolbox, host.url + "/api")) for _ in range(2))
    await until(lambda: host.requests)
    first.cancel()
    gate.set()
    assert (await second).tools.keys() == (await select(toolbox, host.url + "/api")).tools.keys() == {"ping"}
    assert host.paths == ["/api"]

    monkeypatch.setattr(discovery, "MAX_CACHED_PLUGINS", 1)
    for path in ("/other", "/api"):
        await select(toolbox, host.url + path)
    monkeypatch.setattr(discovery, "CACHE_SECONDS", 0)
    await select(toolbox, host.url + "/api")
    assert host.paths == ["/api", "/other", "/api", "/api"]


async def test_an_end_users_tool_never_takes_another_tools_name(host):
    host.pages["/api"] = api(operationId="clock")
    async with open_toolbox(read_sources(["clock"], {}), Policy(["*"], ["127.0.0.1"])) as toolbox:
        selection = await toolbox.select(request_for({"url": host.url + "/api"}, tools=[{"name": "clock_2"}]))
    assert [(name, tool.spec.name) for name, tool in selection.tools.items()] == [("clock_3", "clock_3")]


async def test_a_name_that_is_slow_to_resolve_takes_no_thread_from_the_worker(monkeypatch):
    entered, released, gave_up = threading.Event(), threading.Event(), threading.Event()

    def look_up(*arguments, **options):
        entered.set()
        released.wait(DEADLINE / 10)
        gave_up.set()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    async with open_toolbox([], Policy(["*"])) as toolbox:
        selecting = asyncio.create_task(select(toolbox, "http://slow.test/api"))
        await until(entered.is_set)
        assert not await asyncio.to_thread(gave_up.is_set)
        released.set()
        assert (await selecting).incomplete


async def test_descriptions_are_read_one_at_a_time(toolbox, host, monkeypatch):
    reading, overlapped, parse = threading.Lock(), threading.Event(), documents.parse

    def watched(text):
        if not reading.acquire(blocking=False):
            overlapped.set()
            return parse(text)
        overlapped.wait(0.05)
        reading.release()
        return parse(text)

    monkeypatch.setattr(documents, "parse", watched)
    host.pages |= {"/a": api(), "/b": api()}
    assert len((await select(toolbox, host.url + "/a", host.url + "/b")).tools) == 2
    assert not overlapped.is_set()
