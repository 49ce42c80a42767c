"""`chat-worker doctor`."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.models import DISTILGPT2
from harness.oasst_server import OasstServer
from harness.processes import run_to_end, worker
from harness.tgi_server import TgiServer
from tests.support.families import FAMILIES


async def findings(**options):
    outcome = await run_to_end("doctor", **options)
    assert "Traceback" not in outcome.stderr
    lines = [line.split(maxsplit=2) for line in outcome.stdout.splitlines()]
    return outcome.returncode, {(part, verdict): detail for verdict, part, detail in lines}


async def test_a_working_set_up_passes_with_advice(redis):
    status, found = await findings(coordinator=redis.url, model=DISTILGPT2, tools="calculator", device="cpu")
    assert status == 0
    parts = ["settings", "coordinator", "tools", "device", "backend", "model"]
    assert [part for part, verdict in found if verdict == "ok"] == parts
    assert "appendonly" in found["coordinator", "warn"]
    assert "--chat-template" in found["model", "warn"]
    assert (found["tools", "ok"], "1024 tokens" in found["backend", "ok"]) == ("calculator", True)


async def test_the_models_format_is_named_by_doctor_and_in_the_log(redis, tmp_path):
    (tmp_path / "t.jinja").write_text(FAMILIES["think+glm"].source)
    async with TgiServer() as tgi:
        model = {"backend_url": tgi.url, "tokenizer": "none", "chat_template": tmp_path / "t.jinja"}
        _, found = await findings(coordinator=redis.url, response_template="mistral-think", **model)
        async with worker(coordinator=redis.url, **model) as process:
            await process.says(
                "Reasoning is read as think, and tool calls as glm, going by the chat template."
            )
    assert "as mistral-think, and tool calls as glm, going by --response-template." in found["model", "ok"]


async def test_every_fault_is_found_in_one_run_and_says_what_to_change(redis):
    async with TgiServer(key="right") as tgi:
        server = {"backend": "tgi", "backend_url": tgi.url}
        status, found = await findings(
            coordinator=redis.url, coordinator_key="x", tools="absent.py", **server
        )
    assert (status, ("model", "skip") in found) == (1, True)
    assert "password" in found["coordinator", "FAIL"]
    assert "absent.py" in found["tools", "FAIL"]
    assert "--backend-key" in found["backend", "FAIL"]


def old_names(server, **more):
    return {"BACKEND_URL": server.url, "API_KEY": server.key, "MODEL_CONFIG_NAME": "_lorem", **more}


async def test_it_takes_no_work_from_an_open_assistant_server():
    async with OasstServer() as server:
        reply = server.ask("Hi")
        status, found = await findings(env=old_names(server))
    assert (status, ("coordinator", "ok") in found, reply.workers, server.peers) == (0, True, [], [])


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"key": "another"}, "API_KEY"),
        ({"protocol_version": "2"}, "upgrade this worker"),
        ({"http_status": 403}, "HTTP 403"),
        ({"http_status": 502}, "HTTP 502"),
    ],
)
async def test_an_open_assistant_server_that_would_refuse_the_worker_fails(options, advice):
    async with OasstServer(**options) as server:
        status, found = await findings(env=old_names(server, API_KEY="test-key"))
    assert (status, advice in found.get(("coordinator", "FAIL"), "")) == (1, True)


@pytest.mark.parametrize(("answer", "verdict"), [({"outputs": "__casual__"}, "ok"), ({}, "FAIL")])
async def test_a_safety_server_is_asked(answer, verdict):
    async def classify(request):
        return web.json_response(answer)

    app = web.Application()
    app.router.add_post("/safety", classify)
    async with OasstServer() as server, TestServer(app) as safety:
        env = old_names(server, ENABLE_SAFETY="true", SAFETY_SERVER_URL=str(safety.make_url("")))
        status, found = await findings(env=env)
    assert (status, ("safety", verdict) in found) == (verdict == "FAIL", True)


async def test_a_failing_model_server_is_named_without_its_password():
    async with OasstServer() as server, TgiServer(key="right") as tgi:
        url = tgi.url.replace("://", "://ada:hunter2@")
        _, found = await findings(
            env=old_names(server, MODEL_CONFIG_NAME="distilgpt2", INFERENCE_SERVER_URL=url)
        )
    assert tgi.url in found["backend", "FAIL"]
    assert "hunter2" not in str(found)


async def test_status_says_that_an_open_assistant_server_has_none():
    async with OasstServer() as server:
        outcome = await run_to_end("status", env=old_names(server))
    assert (outcome.returncode, "not an Open-Assistant server" in outcome.stderr) == (2, True)
