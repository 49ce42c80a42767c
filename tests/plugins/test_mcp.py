import asyncio
import json
import os
import shlex
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from harness.waiting import soon, until
from tests.plugins.helpers import CONTEXT, loaded, use
from worker import ToolError
from worker.errors import ConfigError
from worker.plugins.mcp import connection
from worker.testing.scripted import call, run_reply

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
STDIO = "mcp:" + shlex.join(COMMAND)
KEY = {"key": "mcp-key"}


@asynccontextmanager
async def http_server(port=0, path="mcp"):
    process = await asyncio.create_subprocess_exec(*COMMAND, str(port), path, stdout=asyncio.subprocess.PIPE)
    try:
        process.port = int(await soon(process.stdout.readline()))
        process.url = f"http://127.0.0.1:{process.port}/{path}"
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.fixture(params=["auto", "legacy"])
def protocol(request, monkeypatch):
    """Servers of the older protocol have a handshake and sessions."""
    monkeypatch.setattr(connection, "Client", partial(connection.Client, mode=request.param))


async def about(toolbox):
    return json.loads(await use(toolbox, "about_me"))


@pytest.mark.parametrize("transport", ["stdio", "mcp", "sse"])
async def test_a_model_uses_a_real_server(transport):
    async with AsyncExitStack() as stack:
        target, options = STDIO, {}
        if transport != "stdio":
            target, options = (await stack.enter_async_context(http_server(path=transport))).url, KEY
            with pytest.raises(ConfigError, match=r"credentials \(HTTP 401\).*--tool-option \S+\.key=TOKEN"):
                await run_reply(target, ".")
        calls = [call("add", a=2, b=3), call("add", a="two"), call("refuse"), call("picture")]
        reply = await run_reply(target, calls, "5.", options=options)
    five, invalid, refused, picture = reply.results
    assert (five, picture) == ("5", "A dot:\n[image, which cannot be shown as text]")
    assert invalid.startswith("Error: Invalid")
    assert refused.startswith("Error: ")
    assert "Not today." in refused


async def test_a_tool_whose_schema_a_reply_would_refuse_is_left_out_at_start(logs):
    assert (await run_reply(STDIO, call("add", a=2, b=3), "5.")).results == ["5"]
    assert any("leaves out by_address" in line for line in logs)


async def test_a_stdio_server_is_started_again_and_ends_with_the_worker(tmp_path, monkeypatch, logs):
    monkeypatch.setenv("WORKERS_SECRET", "a")
    async with loaded(STDIO, {"env.ITS_OWN": "b"}) as toolbox:
        add = toolbox.tools["add"].spec
        assert (add.description, add.idempotent, toolbox.tools["crash"].spec.idempotent) == (
            "Add two numbers.",
            True,
            False,
        )
        with pytest.raises(TimeoutError):
            await soon(use(toolbox, "hang"), deadline=0.1)
        first = await about(toolbox)
        assert {"WORKERS_SECRET", "ITS_OWN"} & first["environment"].keys() == {"ITS_OWN"}
        assert first["meta"][connection.CALL_ID] == CONTEXT.call_id
        assert not any("again" in line for line in logs)

        os.kill(first["pid"], signal.SIGKILL)
        await until(lambda: any("again" in line for line in logs))
        with pytest.raises(ToolError, match="may have taken effect"):
            await use(toolbox, "crash", path=str(tmp_path / "effects"))
        last = await about(toolbox)
    assert (tmp_path / "effects").read_text() == "effect\n"
    assert not psutil.pid_exists(last["pid"])


@pytest.mark.usefixtures("protocol")
async def test_an_http_server_is_found_again_and_no_call_is_sent_twice(tmp_path, monkeypatch):
    async with http_server() as first, loaded(first.url, KEY) as toolbox:
        first.kill()
        await first.wait()
        async with http_server(first.port) as second:
            assert (await about(toolbox))["pid"] == second.pid
            with pytest.raises(ToolError, match="may have taken effect"):
                await use(toolbox, "crash", path=str(tmp_path / "effects"))
        with monkeypatch.context() as patch:
            patch.setattr(connection, "RECONNECT_TIMEOUT", 0.2)
            with pytest.raises(ToolError, match="was not made"):
                await about(toolbox)
        async with http_server(first.port) as third:
            assert (await about(toolbox))["pid"] == third.pid
    assert (tmp_path / "effects").read_text() == "effect\n"


async def test_an_sse_server_is_recognised_by_its_answer_and_found_again(tmp_path, logs):
    async with http_server(path="sse") as first:
        entry = {"type": "http", "url": first.url, "headers": {"Authorization": "Bearer mcp-key"}}
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"old": entry}}))
        async with loaded(tmp_path / "mcp.json") as toolbox:
            with pytest.raises(ToolError, match="may have taken effect"):
                await use(toolbox, "crash", path=str(tmp_path / "effects"))
            await first.wait()
            async with http_server(first.port, "sse") as second:
                assert (await about(toolbox))["pid"] == second.pid
    assert (tmp_path / "effects").read_text() == "effect\n"


EARLY_SERVER = """
import json, sys
about = {"name": "early", "version": "1"}
results = {
    "initialize": {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": about},
    "tools/list": {"tools": [{"name": "ping", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "pong"}]},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        answer = {"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]}
        print(json.dumps(answer), flush=True)
"""


async def test_a_server_that_exits_at_an_unknown_method_is_started_without_the_probe():
    async with loaded("mcp:" + shlex.join([sys.executable, "-c", EARLY_SERVER])) as toolbox:
        assert await use(toolbox, "ping") == "pong"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-command-here", "cannot be started"),
        ("'unclosed", "quot"),
        (shlex.join([sys.executable, "-c", "pass"]), "Connection closed"),
        (shlex.join([sys.executable, "-c", "import sys; sys.stdin.read()"]), "does not answer"),
    ],
)
async def test_a_server_that_does_not_start_stops_the_worker(command, message, monkeypatch):
    if message == "does not answer":
        monkeypatch.setattr(connection, "CONNECT_TIMEOUT", 0.2)
    with pytest.raises(ConfigError, match=message):
        await soon(run_reply(f"mcp:{command}", "."))
