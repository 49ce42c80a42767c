"""`chat-worker doctor`."""

from tests.support.models import DISTILGPT2
from tests.support.oasst_server import OasstServer
from tests.support.processes import run_to_end
from tests.support.tgi_server import TgiServer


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


async def test_it_takes_no_work_from_an_open_assistant_server():
    async with OasstServer() as server:
        reply = server.ask("Hi")
        status, found = await findings(env={"BACKEND_URL": server.url, "MODEL_CONFIG_NAME": "_lorem"})
    assert (status, ("coordinator", "ok") in found, reply.workers) == (0, True, [])
