"""`@tool(approval=...)` and `Question`, as their author writes them."""

import pytest

from tests.plugins.helpers import module_of
from worker import Question, Refusal, hook, tool
from worker.errors import ConfigError
from worker.testing.scripted import approve, call, deny, run_reply


def refund_if(approval):
    @tool(approval=approval)
    def refund(cents: int = 900):
        return f"Refunded {cents}."

    return refund


def is_large(given, _):
    return given["cents"] > 100


async def is_large_later(arguments, context):
    return arguments.pop("cents") > 100


class Shop:
    limit = 100

    def is_over_limit(self, arguments, context):
        return arguments["cents"] > self.limit

    @tool(approval=is_over_limit)
    def refund(self, cents: int = 900):
        return f"Refunded {cents}."


@pytest.mark.parametrize("plugin", [refund_if(is_large), refund_if(is_large_later), Shop])
async def test_a_function_decides_for_each_call_and_sees_the_defaults(plugin, logs):
    turns = [call("refund", cents=5), call("refund", cents=500), call("refund")]
    reply = await run_reply(plugin, *turns, "Done.", decisions=[approve(), deny()])
    assert reply.results[:2] == ["Refunded 5.", "Refunded 500."]
    assert "denied" in reply.results[2]
    assert not [line for line in logs if line.startswith("ERROR")]


async def test_it_sees_the_context_and_the_arguments_that_the_hooks_gave():
    @hook
    def before_call(call):
        return {"cents": 500}

    plugin = module_of(
        refund_if(lambda given, context: given["cents"] > context.metadata["limit"]), before_call
    )
    reply = await run_reply(
        plugin, call("refund", cents=5), ".", metadata={"limit": 9}, decisions=[approve()]
    )
    assert reply.results == ["Refunded 500."]


async def test_the_user_is_asked_if_it_fails(logs):
    reply = await run_reply(
        refund_if(lambda arguments, _: arguments["typo"]), call("refund"), ".", decisions=[deny()]
    )
    assert "denied" in reply.results[0]
    assert any("The approval function of refund failed" in line for line in logs)


async def test_it_can_refuse_the_call():
    def never(arguments, context):
        raise Refusal("Not for this user.")

    assert (await run_reply(refund_if(never), call("refund"), ".")).results == ["Error: Not for this user."]


async def test_an_approval_that_cannot_work_stops_the_plugin_from_loading():
    with pytest.raises(TypeError, match="True, False, or a function"):
        refund_if("never")
    with pytest.raises(ConfigError, match="must take the arguments and the context"):
        await run_reply(refund_if(lambda cents: True), ".")


@pytest.mark.parametrize(
    ("question", "said"),
    [
        (Question(" "), "needs text"),
        (Question("Which?", state={"step": 1}), "must be text"),
        (Question("Which?", int), "not a JSON schema"),
        (Question("Which?", {"type": "whole number"}), "not a JSON schema"),
        (Question("Which?", state="x" * 2**17), "larger than"),
    ],
)
async def test_a_question_that_cannot_be_asked_fails_its_call(question, said):
    reply = await run_reply(tool(name="ask")(lambda: question), call("ask"), ".")
    assert said in reply.results[0]
