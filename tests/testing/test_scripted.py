"""The test kit, as a plugin's author uses it."""

import json
import threading
import time
from types import ModuleType

import pytest

from harness.waiting import DEADLINE, until
from tests.plugins.helpers import Host
from tests.plugins.mcp.scripted_server import ScriptedServer
from tests.plugins.mcp.scripted_server import tool as listed
from worker import Question, hook, tool
from worker.errors import ConfigError, InvalidRequest
from worker.protocol.state import UNKNOWN_OUTCOME
from worker.testing.scripted import answer, approve, call, deny, run_reply

PAY = call("pay", cents=5)


@pytest.fixture
def till():
    class Till:
        instances, payments = [], []

        def __init__(self, currency: str = "USD"):
            self.currency = currency
            self.instances.append(self)

        @tool(approval=True)
        def pay(self, cents: int):
            self.payments.append(cents)
            return f"Paid {cents} {self.currency}."

    return Till


async def test_several_plugins_run_together_each_with_its_options(till):
    @hook
    def after_call(result):
        return result.upper()

    plugins, turns = [till, "calculator", after_call], [[PAY, call("calculator", expression="6*7")], "Done."]
    reply = await run_reply(plugins, *turns, options={"Till.currency": "eur"}, decisions=[approve()])
    assert set(reply.results) == {"PAID 5 EUR.", "42"}
    with pytest.raises(ConfigError, match="The plugins are Till, calculator, after_call"):
        await run_reply(plugins, *turns, options={"currency": "eur"})


async def test_a_server_of_a_file_takes_options_under_its_own_name(tmp_path):
    async with Host() as host:
        entries = {name: {"url": ScriptedServer(listed(name)).on(host, f"/{name}")} for name in ("a", "b")}
        (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
        for plugin in (path, [path, "clock"]):
            script = {"options": {"b.approval": True}, "decisions": [deny()]}
            reply = await run_reply(plugin, call("a"), call("b"), "Done.", **script)
            assert (reply.results[0], "denied" in reply.results[1]) == ("ok", True)


async def test_a_plugin_may_have_more_tools_than_a_request_can_name():
    tools = [tool(name=f"tool_{number}")(lambda: "ok") for number in range(300)]
    module = ModuleType("many")
    vars(module).update({f"tool_{number}": each for number, each in enumerate(tools)})
    assert (await run_reply(module, call("tool_299"), "Done.")).results == ["ok"]


async def test_decisions_settle_parallel_calls_in_order(till):
    decisions = [approve(), deny("Twice is enough."), approve({"cents": 7})]
    reply = await run_reply(till, [PAY] * 3, "Done.", decisions=decisions)
    assert till.payments == [5, 7]
    assert "Twice is enough." in reply.results[1]
    assert len(till.instances) == 1


@pytest.mark.parametrize(
    ("script", "error", "said"),
    [
        ({}, AssertionError, "has none left"),
        ({"decisions": [approve(), approve()]}, AssertionError, "did not ask for 1"),
        ({"decisions": [approve()], "cancel_after": "progress"}, AssertionError, "no progress event"),
        ({"decisions": [approve()], "takeover_before": "data"}, AssertionError, "no data event"),
        ({"takeover_before": "result"}, ValueError, "tool_result"),
        ({"decisions": [approve({"cents": "five"})]}, InvalidRequest, "cents"),
        ({"decisions": [answer("Yes")]}, InvalidRequest, "approve or deny"),
    ],
)
async def test_a_script_that_does_not_fit_the_reply_fails_the_test(till, script, error, said):
    with pytest.raises(error, match=said):
        await run_reply(till, PAY, "Done.", **script)


@pytest.mark.parametrize(
    "event", ["token", "approval_request", "paused", "decision", "tool_call", "tool_result", "generated_text"]
)
async def test_a_takeover_at_any_event_sets_the_plugin_up_anew_and_pays_once(till, event):
    reply = await run_reply(till, PAY, "All done.", decisions=[approve()], takeover_before=event)
    assert (till.payments, len(till.instances), reply.text) == ([5], 2, "All done.")
    assert reply.results == [UNKNOWN_OUTCOME if event == "tool_result" else "Paid 5 USD."]


@pytest.mark.parametrize("event", ["approval_request", "paused"])
async def test_a_cancel_in_place_of_a_decision_pays_nothing(till, event):
    reply = await run_reply(till, PAY, "Done.", cancel_after=event)
    assert (reply.final.finish_reason, till.payments) == ("cancelled", [])


async def test_a_cancel_keeps_the_text_so_far(till):
    reply = await run_reply(till, "One two three.", cancel_after="token")
    assert (reply.final.finish_reason, reply.text) == ("cancelled", "One")


async def test_a_sync_tool_sees_a_cancel_and_so_does_after_reply():
    stopped, endings = threading.Event(), []

    @tool(timeout=DEADLINE)
    def crawl(context):
        context.progress("Crawling")
        while not context.cancelled:
            time.sleep(0.001)
        stopped.set()

    @hook
    def after_reply(final):
        endings.append(final.finish_reason)

    reply = await run_reply([crawl, after_reply], call("crawl"), "Done.", cancel_after="progress")
    await until(stopped.is_set)
    assert (reply.final.finish_reason, endings) == ("cancelled", ["cancelled"])


async def test_a_tool_is_called_again_with_each_answer_on_whichever_worker():
    runs = []

    @tool
    async def book(context):
        runs.append((context.answers, context.state))
        if len(context.answers) == 0:
            return Question("Where to?", state="first")
        if len(context.answers) == 1:
            return Question("How many?", {"type": "integer"}, state="second")
        return context.answers

    decisions = [answer("Oslo"), answer(2)]
    reply = await run_reply(book, call("book"), "Done.", decisions=decisions, takeover_before="decision")
    assert runs == [((), ""), (("Oslo",), "first"), (("Oslo", 2), "second")]
    assert reply.results == ['["Oslo",2]']
