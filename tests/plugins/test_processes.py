"""Tools in real worker processes, which are killed and drained."""

import asyncio
import json
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from harness import processes
from harness.fleet import Fleet, on_tgi
from harness.oasst_server import OasstServer
from harness.redis_servers import RedisServer
from harness.tgi_server import TgiServer
from harness.waiting import SECOND, soon, until
from tests.plugins.helpers import api
from worker.errors import UnknownTool
from worker.protocol.state import UNKNOWN_OUTCOME

HERE = Path(__file__).parent


def call_then_report(inputs, parameters):
    """A model that makes the call that the user wrote, and then repeats its result."""
    *_, asked, begun = re.split(r"(?:<\|im_end\|>\n)?<\|im_start\|>\w+\n", inputs)
    result = re.search("<tool_response>\n(.*)\n", asked)
    text = f"Result: {result[1]}" if result else f"<tool_call>\n{asked}\n</tool_call>"
    return re.findall(r"\s*\S+", text.removeprefix(begun))


def chatml_on(server):
    return on_tgi(server) | {"chat_template": "chatml"}


def asking_for(tool, **arguments):
    return json.dumps({"name": tool, "arguments": arguments})


@pytest.fixture
async def tgi():
    async with TgiServer(generate=call_then_report) as server:
        yield server


class Bank:
    def __init__(self, fleet, folder):
        self.fleet, self.folder = fleet, folder

    async def start(self, *, holds):
        options = [f"ledger.folder={self.folder}", f"ledger.holds={holds}"]
        return await self.fleet.start(tools=f"ledger={HERE / 'ledger_plugin.py'}", tool_option=options)

    async def submit(self, tool, hold):
        """A reply that has reached the step at which it is held."""
        chat, metadata = (
            [{"role": "user", "content": asking_for(tool)}],
            {"case": f"{tool}-{hold}", "hold": hold},
        )
        reply = await self.fleet.submit(chat, plugins=[tool], metadata=metadata)
        await until(lambda: self.notes(tool, hold, hold))
        return reply

    def notes(self, tool, hold, *steps):
        path = self.folder / f"{tool}-{hold}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note for note in map(json.loads, lines) if note["step"] in steps]


@pytest.fixture
async def bank(tgi, tmp_path):
    with RedisServer() as redis:
        async with Fleet(redis.url, lease=2 * SECOND, concurrency=16, **chatml_on(tgi)) as fleet:
            yield Bank(fleet, tmp_path)


# By tool and the step at which its worker is killed: how many effects, and what the model is told.
KILLS = {
    ("pay", "before_prompt"): (1, "Paid."),
    ("pay", "before_call"): (1, "Paid."),
    ("pay", "start"): (0, UNKNOWN_OUTCOME),
    ("pay", "effect"): (1, UNKNOWN_OUTCOME),
    ("pay", "after_call"): (1, UNKNOWN_OUTCOME),
    ("pay", "on_text"): (1, "Paid."),
    ("pay_once", "before_call"): (1, "Paid."),
    ("pay_once", "start"): (1, "Paid."),
    ("pay_once", "effect"): (2, "Paid."),
    ("pay_once", "on_text"): (1, "Paid."),
}


async def test_a_kill_before_during_or_after_a_call_repeats_it_only_if_it_is_idempotent(bank, tgi):
    victim = await bank.start(holds=True)
    with pytest.raises(UnknownTool, match="steal"):
        await bank.fleet.submit([{"role": "user", "content": "Hi"}], plugins=["steal"])
    replies = {case: await bank.submit(*case) for case in KILLS}
    await victim.kill()
    heir = await bank.start(holds=False)

    for case, (effects, told) in KILLS.items():
        final = await soon(replies[case].result())
        asked, answered = final.steps
        assert (len(bank.notes(*case, "effect")), answered.content) == (effects, told), case
        assert (final.text, final.worker) == (f"Result: {told}", heir.id), case
        assert {note["call_id"] for note in bank.notes(*case, "start")} == {asked.tool_calls[0].id}, case
        assert [note["pid"] for note in bank.notes(*case, "retrieve")] == [victim.pid], case
    assert all(f"Found by {victim.pid}." in request.inputs for request in tgi.requests)


async def test_a_drain_lets_a_running_tool_finish_and_waits_for_no_stuck_thread(bank):
    leaver = await bank.start(holds=True)
    running, stuck = await bank.submit("pay", "start"), await bank.submit("pay", "on_text")
    await bank.start(holds=False)
    leaver.signal(signal.SIGTERM)
    # Once this one has been handed over, only its running tool keeps the other here.
    assert (await soon(stuck.result())).text == "Result: Paid."
    assert leaver.returncode is None

    (bank.folder / "go-start").touch()
    assert (await soon(running.result())).text == "Result: Paid."
    assert [note["pid"] for note in bank.notes("pay", "start", "start", "effect")] == [leaver.pid] * 2
    assert await leaver.wait() == 0
    assert (bank.folder / f"torn-down-{leaver.pid}").exists()


async def test_open_assistant_is_shown_each_kind_of_plugin(tgi, host, other):
    for server, name in ((host, "ours"), (other, "theirs")):
        server.pages |= {"/ai-plugin.json": {"api": {"url": "/api"}}, "/api": api(operationId=name)}
        server.pages["/ping"] = f"From {name}."
    mcp = "sums=mcp:" + shlex.join([sys.executable, str(HERE / "mcp_server.py")])
    settings = {
        "tools": [host.url + "/ai-plugin.json", mcp],
        "allow_plugin_url": other.url,
        "allow_plugin_network": "127.0.0.1",
        **chatml_on(tgi),
    }
    async with (
        OasstServer() as server,
        processes.worker(
            coordinator=server.url, coordinator_key=server.key, model_config_name="distilgpt2", **settings
        ) as worker,
    ):
        replies = [
            server.ask(asking_for("ours"), plugins=[{"url": host.url + "/ai-plugin.json"}]),
            server.ask(asking_for("theirs"), plugins=[{"url": other.url + "/ai-plugin.json"}]),
            server.ask(asking_for("add", a=2, b=3), plugins=[{"url": "sums"}]),
            server.ask("Hello", plugins=[{"url": host.url + "/api", "trusted": True}]),
        ]
        await asyncio.gather(*(reply.ended() for reply in replies))
        worker.signal(signal.SIGTERM)
        assert await worker.wait() == 0

    details = [reply.used_plugin["execution_details"] for reply in replies]
    assert [detail["status"] for detail in details] == ["success"] * 3 + ["failure"]
    assert [detail["final_tool_output"] for detail in details] == ["From ours.", "From theirs.", "5", ""]
    assert replies[2].text == "Result: 5"
    assert [frame["current_plugin_action_taken"] for frame in replies[2].plugin_events] == ["", "add", "add"]
    assert host.paths == ["/ai-plugin.json", "/api", "/ping"]
