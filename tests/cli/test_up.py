"""`chat-worker up`, and the supervision of its workers."""

import signal
import socket
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
import pytest

from harness.gateway import HI, events_of
from harness.processes import command, run_to_end
from harness.redis_servers import RedisServer
from harness.waiting import soon, until
from worker import Client
from worker._util.host import usable_cores
from worker.errors import FatalError
from worker.launch import children
from worker.settings import Settings

LOREM = {"backend": "lorem", "backend_option": ["delay=0.02", "words=50"]}


@asynccontextmanager
async def up(**options):
    async with command("up", **{"port": 0, **LOREM} | options) as process:
        await process.listening()
        yield process


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


async def test_a_killed_worker_is_taken_over_from_and_replaced(tmp_path):
    # Were the workers to read this too, they would fight over the port.
    (tmp_path / ".env").write_text("CHAT_WORKER_PORT=0\nCHAT_WORKER_WORKERS=2\n")
    async with up(cwd=tmp_path, port=None) as process, aiohttp.ClientSession(process.url) as http:

        async def workers():
            [queue] = (await (await http.get("/v1/fleet")).json())["queues"]
            return {
                worker["id"]: worker["pid"] for worker in queue["workers"] if worker["activity"] == "ready"
            }

        before = await workers()
        threads = {psutil.Process(pid).environ()["CHAT_WORKER_THREADS"] for pid in before.values()}
        assert (len(before), threads) == (2, {str(max(1, usable_cores() // 2))})
        assert process.stdout == f"The API and the page are at {process.url}\n"
        assert "Probes" not in process.log

        reply = await (await http.post("/v1/replies", json={"messages": HI})).json()
        events = []
        async for _, event in events_of(await http.get(reply["events_url"])):
            events.append(event)
            if len(events) == 1:
                assert (await http.delete(f"/v1/fleet/workers/{event['worker']}")).status == 200
        assert {event["worker"] for event in events} == before.keys()
        assert len(events[-1]["text"].split()) == 50

        async def is_replaced():
            now = await workers()
            return len(now) == 2 and now != before

        await until(is_replaced)
        assert f"was ended by signal {signal.SIGKILL:d}" in process.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
async def test_no_process_is_left_behind(number):
    async with up() as process, aiohttp.ClientSession(process.url) as http:
        family = psutil.Process(process.pid).children(recursive=True)
        assert len(family) >= 2
        endless = {"messages": HI, "stream": True, "ignore_eos": True, "max_tokens": 10**6}
        async with http.post("/v1/chat/completions", json=endless):
            process.signal(number)
            assert await process.wait() == (-number if number == signal.SIGKILL else 0)
        if number == signal.SIGKILL:
            await until(lambda: not any(map(is_running, family)))
        assert not any(map(is_running, family))
        assert "Traceback" not in process.log


async def test_on_a_shared_redis_its_workers_hand_their_replies_over():
    with RedisServer() as redis:
        async with up(coordinator=redis.url, drain_timeout=1) as process, Client(redis.url) as client:
            reply = await client.submit(HI, model="lorem", ignore_eos=True, max_new_tokens=10**6)
            await soon(anext(aiter(reply)))
            process.signal(signal.SIGTERM)
            assert await process.wait() == 0
            [queue] = await client.status(["lorem"])
            assert (queue.waiting, queue.workers) == (1, [])


async def test_sighup_reads_the_keys_again_and_leaves_the_workers_alone(tmp_path):
    old, new, keys_file = "old-key-0123456789", "new-key-0123456789", tmp_path / "keys.toml"
    keys_file.write_text(f'[[keys]]\nkey = "{old}"\ntenant = "acme"\n')
    async with up(keys_file=keys_file) as process, aiohttp.ClientSession(process.url) as http:

        async def status_for(key):
            body, headers = {"messages": HI, "max_tokens": 1}, {"X-Api-Key": key}
            async with http.post("/v1/chat/completions", json=body, headers=headers) as response:
                return response.status

        await process.says("is ready")
        keys_file.write_text(keys_file.read_text().replace(old, new))
        process.signal(signal.SIGHUP)
        await process.says("Keys in force: 1")
        assert (await status_for(old), await status_for(new)) == (401, 200)
        assert "being replaced" not in process.log


async def test_a_worker_that_is_set_up_wrongly_ends_it_with_its_message():
    outcome = await run_to_end("up", port=0, backend="lorem", backend_option=["speed=3"])
    assert (outcome.returncode, outcome.stdout) == (2, "")
    assert "has no option 'speed'. It has delay, words." in outcome.stderr


async def test_its_workers_collect_garbage_as_rarely_as_a_lone_one(tmp_path):
    (plugin := tmp_path / "thresholds.py").write_text(
        "import gc\nfrom worker import hook\nprint('threshold', gc.get_threshold()[0], flush=True)\n"
        "@hook\ndef before_prompt(input): ...\n"
    )
    async with up(tools=plugin) as process:
        assert int((await process.says(r"threshold (\d+)"))[1]) == 50_000


async def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = await run_to_end("up", port=taken.getsockname()[1], **LOREM)
    assert (outcome.returncode, "--port" in outcome.stderr) == (2, True)


@pytest.mark.parametrize("ending", ["os._exit(1)", "os.abort()"])
async def test_a_worker_that_keeps_failing_is_given_up(monkeypatch, logs, tmp_path, ending):
    monkeypatch.setattr(children, "FIRST_RESTART_DELAY", 0.001)
    no_core_file = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    (tmp_path / "sitecustomize.py").write_text(f"import os, resource; {no_core_file}; {ending}")
    broken = {"PYTHONPATH": str(tmp_path)}
    with pytest.raises(FatalError, match="5 times in a row"):
        await soon(children.Children(Settings(), [broken]).run())
    assert sum("being replaced" in line for line in logs) == 4
