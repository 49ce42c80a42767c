import asyncio
import re
import tomllib

import pytest

from harness.gateway import gateway_process
from harness.processes import run_to_end
from harness.waiting import soon
from tests.gateway.rig import CHAT, bearer, key
from worker.errors import ConfigError
from worker.gateway.auth import parse_keys
from worker.gateway.server import ROUTES
from worker.protocol import OPTIONS, Declaration

REPLIES = "/v1/replies"
ACME = key("acme", max_priority=5, max_open=2, tools=["clock"])
RIVAL = key("rival", plugin_urls=True)
OPERATOR = key("ops", operator=True)
SITE = "https://chat.example.com"


@pytest.fixture
async def locked(rig):
    await rig.new_gateway(keys=[ACME, RIVAL, OPERATOR])
    return rig


async def test_every_route_but_the_page_and_the_probes_needs_a_key(locked):
    public = {("GET", route) for route in ("/", "/static/{name}", "/health", "/ready", "/openapi.json")}
    for route, endpoints in ROUTES.items():
        for method in endpoints:
            path = re.sub("{.*?}", "main.js", route)
            for headers in ({}, {"Authorization": "Bearer wröng"}, {"Authorization": f"Basic {ACME.key}"}):
                answer = await locked.ask(method, path, CHAT, headers=headers)
                assert answer.status == (200 if (method, route) in public else 401), (method, route)


async def test_a_tenant_cannot_tell_that_anothers_reply_exists(locked):
    route = (await locked.ask("POST", REPLIES, CHAT, headers=bearer(ACME))).headers["Location"]
    unknown = await locked.ask("GET", route[:-32] + "0" * 32, headers=bearer(RIVAL))
    for method, tail in [("GET", ""), ("GET", "/events"), ("POST", "/cancel"), ("DELETE", "")]:
        for stranger in (RIVAL, OPERATOR):
            answer = await locked.ask(method, route + tail, headers=bearer(stranger))
            assert (answer.status, answer.text) == (404, unknown.text)
    assert (await locked.ask("GET", route, headers=bearer(ACME))).json["status"] == "waiting"
    assert (await locked.claim()).request.tenant == "acme"


async def test_the_token_in_an_events_url_only_reads_that_one_reply(locked):
    first, second = [(await locked.ask("POST", REPLIES, CHAT, headers=bearer(ACME))).json for _ in range(2)]
    query = "?" + first["events_url"].partition("?")[2]
    await locked.client.cancel(first["id"])
    await locked.new_gateway(keys=[RIVAL, ACME])

    assert (await locked.ask("GET", first["events_url"])).events[-1]["finish_reason"] == "cancelled"
    assert (await locked.ask("GET", f"{REPLIES}/{first['id']}{query}")).status == 200
    for method, route in [
        ("GET", f"{REPLIES}/{second['id']}/events{query}"),
        ("GET", f"{first['events_url'][:-1]}é"),
        ("POST", f"{REPLIES}/{first['id']}/cancel{query}"),
        ("DELETE", f"{REPLIES}/{first['id']}{query}"),
        ("GET", f"/v1/models{query}"),
    ]:
        assert (await locked.ask(method, route)).status == 401, route
    await locked.new_gateway(keys=[RIVAL])
    assert (await locked.ask("GET", first["events_url"])).status == 401


async def test_a_token_does_not_read_a_later_reply_that_has_the_same_id(locked):
    headers = bearer(ACME) | {"Idempotency-Key": "turn-1"}
    first, repeated = [(await locked.ask("POST", REPLIES, CHAT, headers=headers)).json for _ in range(2)]
    await locked.client.delete(first["id"])
    later = (await locked.ask("POST", REPLIES, CHAT | {"seed": 1}, headers=headers)).json
    await locked.client.cancel(later["id"])

    assert (repeated, later["id"]) == (first, first["id"])
    redated = first["events_url"].rpartition(".")[0] + "." + later["events_url"].rpartition(".")[2]
    for route, status in [(first["events_url"], 404), (later["events_url"], 200), (redated, 401)]:
        assert (await locked.ask("GET", route)).status == status


async def test_malformed_http_is_logged_without_its_content_or_a_traceback(locked, caplog, logs):
    start = f"POST {REPLIES} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {ACME.key}"
    for rest in ("\x01\r\n\r\n", "\r\nContent-Encoding: gzip\r\nContent-Length: 5\r\n\r\nplain"):
        reader, writer = await asyncio.open_connection(*locked.url.removeprefix("http://").split(":"))
        writer.write((start + rest).encode())
        assert (await soon(reader.read())).split()[1] == b"400"
        writer.close()
    assert caplog.text == ""
    assert [line for line in logs if "HTTP" in line] == ["DEBUG A request was not valid HTTP\n"] * 2


@pytest.mark.parametrize("route", ["/v1/fleet", "/metrics"])
async def test_only_an_operator_sees_the_fleet(locked, route):
    assert (await locked.ask("GET", route, headers=bearer(ACME))).status == 403
    assert CHAT["model"] in (await locked.ask("GET", route, headers=bearer(OPERATOR))).text


async def test_a_key_is_held_to_its_rights(locked):
    by_url = {"plugins": [{"url": "https://plugin.example.com", "trusted": True}]}
    for extra, field in [
        ({"priority": 6}, "priority"),
        ({"plugins": ["calculator"]}, "plugins"),
        (by_url, "plugins"),
        ({"extra": {"model": "dearer"}}, "extra"),
    ]:
        answer = await locked.ask("POST", "/v1/chat/completions", CHAT | extra, headers=bearer(ACME))
        assert (answer.status, answer.json["error"]["param"]) == (403, field)
    assert (await locked.ask("GET", "/v1/models", headers=bearer(ACME))).json["data"][0]["tools"] == ["clock"]

    assert (await locked.ask("POST", REPLIES, CHAT | by_url, headers=bearer(RIVAL))).status == 201
    urgent = await locked.ask(
        "POST", REPLIES, CHAT | {"priority": 5, "plugins": ["clock"]}, headers=bearer(ACME)
    )
    assert (await locked.claim()).id == urgent.json["id"]


async def test_a_key_uses_and_sees_only_its_models(rig):
    await rig.new_worker("small")
    await rig.new_gateway(keys=[narrow := key("narrow", models=["small"])], model=CHAT["model"])
    headers = bearer(narrow)
    for route, body in [
        ("/v1/chat/completions", CHAT),
        ("/v1/completions", {"model": CHAT["model"], "prompt": "Hi"}),
        ("/v1/messages", CHAT | {"max_tokens": 1}),
        ("/v1/messages/count_tokens", CHAT),
        ("/v1/responses", {"model": CHAT["model"], "input": "Hi"}),
        (REPLIES, CHAT),
        (REPLIES, CHAT | {"model": "unserved"}),
    ]:
        answer = await rig.ask("POST", route, body, headers=headers)
        assert (answer.status, answer.json["error"]["param"]) == (403, "model"), route
    assert (await rig.ask("GET", f"/v1/models/{CHAT['model']}", headers=headers)).status == 403
    assert [it["id"] for it in (await rig.ask("GET", "/v1/models", headers=headers)).json["data"]] == [
        "small"
    ]
    assert (await rig.ask("GET", "/info", headers=headers)).json["model_id"] == "small"
    for unnamed in (None, "tgi"):
        assert (await rig.ask("POST", REPLIES, CHAT | {"model": unnamed}, headers=headers)).json[
            "model"
        ] == "small"


async def test_an_option_that_is_not_declared_open_is_for_operators_alone(locked, monkeypatch):
    monkeypatch.setitem(OPTIONS, "ignore_eos", Declaration())
    body = CHAT | {"ignore_eos": True}
    refused = await locked.ask("POST", REPLIES, body, headers=bearer(ACME))
    assert (refused.status, refused.json["error"]["param"]) == (403, "ignore_eos")
    assert (await locked.ask("POST", REPLIES, body, headers=bearer(OPERATOR))).status == 201


async def test_a_ceiling_below_zero_is_the_default_priority(rig):
    await rig.new_gateway(keys=[batch := key("batch", max_priority=-1), RIVAL])
    await rig.ask("POST", REPLIES, CHAT, headers=bearer(batch))
    await rig.ask("POST", REPLIES, CHAT, headers=bearer(RIVAL))
    assert (await rig.claim()).request.tenant == "rival"


async def test_the_cap_on_open_replies_holds_across_gateways(locked):
    async def create(who):
        return await locked.ask("POST", REPLIES, CHAT, headers=bearer(who))

    first = await create(ACME)
    await locked.new_gateway(keys=[ACME, RIVAL])
    assert [(await create(who)).status for who in (ACME, ACME, RIVAL)] == [201, 429, 201]
    await locked.client.cancel(first.json["id"])
    assert (await create(ACME)).status == 201
    hopeless = await locked.ask("POST", "/v1/chat/completions", CHAT | {"n": 3}, headers=bearer(ACME))
    assert (hopeless.status, hopeless.json["error"]["param"]) == (400, "n")


async def test_without_keys_a_foreign_host_or_origin_is_refused(rig):
    await rig.new_gateway(allowed_host=["Gateway.internal"])
    for headers, status in [
        ({"Host": "rebound.example.com"}, 403),
        ({"Host": "localhost.example.com", "Origin": "http://localhost.example.com"}, 403),
        ({"Origin": SITE}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": rig.url}, 201),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 201),
        ({"Host": "[::1]:8000"}, 201),
        ({"Host": "gateway.internal:8000"}, 201),
    ]:
        answer = await rig.ask("POST", REPLIES, CHAT, headers=headers)
        assert (answer.status, "Access-Control-Allow-Origin" in answer.headers) == (status, False), headers


@pytest.mark.parametrize("keys", [(), (ACME,)], ids=["no keys", "keys"])
async def test_cors_is_for_the_configured_origins_alone(rig, keys):
    await rig.new_gateway(keys=keys, cors_origin=["https://Chat.example.com:443/"])
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    listed = await rig.ask("OPTIONS", REPLIES, headers={"Origin": SITE} | asking)
    other = await rig.ask("OPTIONS", REPLIES, headers={"Origin": f"{SITE}.example.org"} | asking)
    error = await rig.ask("POST", REPLIES, {}, headers={"Origin": SITE})

    assert (listed.status, listed.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    assert (
        listed.headers["Access-Control-Allow-Origin"] == error.headers["Access-Control-Allow-Origin"] == SITE
    )
    assert "Access-Control-Allow-Origin" not in other.headers


async def test_listening_beyond_loopback_without_keys_needs_a_flag(redis):
    outcome = await run_to_end("gateway", coordinator=redis.url, host="0.0.0.0", port=0)
    assert (outcome.returncode, "--allow-anonymous" in outcome.stderr) == (2, True)


async def test_the_command_reads_a_keys_file_as_windows_saves_it(rig, tmp_path):
    path = tmp_path / "keys.toml"
    path.write_bytes(
        f'\ufeff[[Keys]]\r\nkey = " {ACME.key} "\r\ntenant = "acme"\r\nMax-Open = 1\r\n'.encode()
    )
    async with gateway_process(rig.redis, keys_file=path) as gateway:
        rig.url = gateway.url
        statuses = [
            (await rig.ask("POST", REPLIES, CHAT, headers=bearer(k))).status for k in (ACME, ACME, RIVAL)
        ]
        assert statuses == [201, 429, 401]
        assert ACME.key not in gateway.log


ENTRY = f'[[keys]]\nkey = "{ACME.key}"\ntenant = "acme"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no keys"),
        (f'keys = ["{ACME.key}"]', "has no keys"),
        (ENTRY.replace("keys", "key", 1), "Did you mean keys?"),
        (ENTRY + "max_opne = 1", "entry 1: max_opne is not a setting. Did you mean max_open?"),
        (f'[keys]\n"{ACME.key}" = "acme"', "unknown setting"),
        (ENTRY + "max_open = 1\nmax-open = 2", "given twice"),
        (ENTRY + "tokens_per_day = true", "write a number"),
        (ENTRY + "max_tokens = 0", "max_tokens"),
        (ENTRY + "[keys.per-user]\nmax_opne = 1", "entry 1, per_user: max_opne is not a setting"),
        (ENTRY + "max_priority = 101", "max_priority"),
        (ENTRY.replace('tenant = "acme"', ""), "tenant: Field required"),
        (ENTRY.replace(ACME.key, "short"), "16 or more"),
        (ENTRY * 2, "entry 2: an earlier entry has the same key"),
    ],
)
def test_a_faulty_keys_file_is_explained_without_quoting_a_key(text, words):
    with pytest.raises(ConfigError) as error:
        parse_keys(tomllib.loads(text), "keys.toml")
    assert words in str(error.value)
    assert ACME.key not in str(error.value)
