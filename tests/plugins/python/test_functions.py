import asyncio
import functools
import json
import sys
import threading
from datetime import date
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from harness.waiting import DEADLINE, soon, until
from tests.plugins.helpers import module_of
from worker import CallContext, Message, Refusal, ToolError, hook, tool
from worker.errors import ConfigError, ReplyFailed
from worker.plugins import threads
from worker.plugins.python.modules import open_python
from worker.plugins.sources import Source
from worker.protocol import RewrittenPromptResponse, ToolCallResponse
from worker.testing.scripted import call, run_reply


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Guest(BaseModel):
    name: str
    friends: list["Guest"] = []


@tool
def echo(text: str) -> str:
    return text


async def offered(function):
    """The tool as the model is told of it."""

    async with open_python(
        Source(name="sample", kind="python", target="sample", imported=function)
    ) as plugin:
        return plugin.tools[0].spec


async def test_hints_and_the_docstring_describe_the_tool():
    @tool(timeout=5, idempotent=True)
    async def weather(
        city: "str",
        context: CallContext,
        days: Annotated[int, Field(ge=1, description="How far ahead.")] = 1,
        units: Literal["C", "F"] = "C",
    ) -> str:
        """Current weather in a city.

        Args:
            city: Its name in English.

        Returns:
            Not for the model.
        """

    assert (await offered(weather)).model_dump() == {
        "name": "weather",
        "description": "Current weather in a city.",
        "parameters": {
            "type": "object",
            "additionalProperties": False,
            "properties": {
                "city": {"type": "string", "description": "Its name in English."},
                "days": {"type": "integer", "minimum": 1, "default": 1, "description": "How far ahead."},
                "units": {"type": "string", "enum": ["C", "F"], "default": "C"},
            },
            "required": ["city"],
        },
        "idempotent": True,
        "timeout": 5,
    }


async def test_arguments_arrive_as_their_types_whatever_their_names():
    got = []

    @tool
    def book(day: date, size: Size, guest: Guest, model_config: int, _id, copy: int = Field(7), schema=()):
        got.append((day, size, guest.friends[0].name, model_config, _id, copy, schema))

    guest = {"name": "Ada", "friends": [{"name": "Bo"}]}
    arguments = {"day": "2030-01-02", "size": "large", "guest": guest, "model_config": 3, "_id": [1]}
    assert (await run_reply(book, call("book", **arguments), "Booked.")).results == ["Done."]
    assert got == [(date(2030, 1, 2), Size.LARGE, "Bo", 3, [1], 7, ())]


async def test_the_context_comes_from_the_job_and_never_from_the_model():
    @tool
    def who(caller: CallContext | None = None):
        return [caller.tenant, caller.user, caller.metadata, caller.call_id]

    turns = call("who"), call("who", caller={"tenant": "other"}), "Done."
    reply = await run_reply(who, *turns, tenant="acme", user="ada", metadata={"plan": "pro"})
    assert json.loads(reply.results[0]) == [
        "acme",
        "ada",
        {"plan": "pro"},
        reply.final.steps[0].tool_calls[0].id,
    ]
    assert reply.results[1].startswith("Error: Invalid arguments")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("as it is", "as it is"),
        (0, "0"),
        (
            {"day": date(2030, 1, 2), "é": Guest(name="Ada")},
            '{"day":"2030-01-02","é":{"name":"Ada","friends":[]}}',
        ),
        (b"bytes\xff", "bytes\ufffd"),
        (range(3), '"range(0, 3)"'),
    ],
)
async def test_a_result_becomes_text(value, text):
    assert (await run_reply(tool(name="get")(lambda: value), call("get"), "Done.")).results == [text]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ToolError("No such city."), "Error: No such city."),
        (KeyError("a secret"), "Error: the tool failed with KeyError."),
        (StopIteration(), "Error: the tool failed with RuntimeError."),
        (SystemExit(1), "Error: the tool failed with RuntimeError."),
        (KeyboardInterrupt(), "Error: the tool failed with RuntimeError."),
    ],
)
async def test_a_failure_is_told_to_the_model_and_the_reply_goes_on(error, told, is_async):
    def fail():
        raise error

    async def fail_later():
        fail()

    failing = tool(name="fail")(fail_later if is_async else fail)
    reply = await soon(run_reply(module_of(failing, echo), call("fail"), call("echo", text="next"), "Sorry."))
    assert (reply.results, reply.text) == ([told, "next"], "Sorry.")


async def test_a_validator_of_the_tools_own_is_explained():
    def even(number):
        if number % 2:
            raise ValueError("it must be even")
        return number

    @tool
    def halve(number: Annotated[int, AfterValidator(even)]):
        return number // 2

    reply = await run_reply(halve, call("halve", number=3), call("halve", number=4), "2")
    assert reply.results == ["Error: Invalid number: it must be even", "2"]


async def test_a_decorated_function_is_still_a_tool_and_a_function():
    def logged(function):
        return functools.wraps(function)(lambda **arguments: function(**arguments))

    @logged
    @tool
    async def double(number: int):
        return 2 * number

    assert await double(number=1) == 2
    assert (await run_reply(double, call("double", number=2), "4")).results == ["4"]


@pytest.mark.parametrize("kind", ["sync tool", "async tool", "hook", "validator", "lazy result"])
async def test_code_that_blocks_stalls_no_other_reply(kind):
    entered, released = threading.Event(), threading.Event()

    def block():
        entered.set()
        return str(released.wait(DEADLINE))

    async def block_in_async():
        return block()

    def validated(text: Annotated[str, AfterValidator(lambda _: block())]):
        return text

    if kind == "hook":
        plugin = module_of(hook("after_call")(block), tool(name="go")(lambda: ""))
    elif kind == "validator":
        plugin = tool(name="go")(validated)
    elif kind == "lazy result":
        plugin = tool(name="go")(lambda: (block() for _ in range(1)))
    else:
        plugin = tool(name="go")(block if kind == "sync tool" else block_in_async)
    go = call("go", text="") if kind == "validator" else call("go")
    blocked = asyncio.create_task(run_reply(plugin, go, "Late."))
    await until(entered.is_set)
    assert (await run_reply(echo, call("echo", text="quick"), "Done.")).results == ["quick"]
    released.set()
    assert (await blocked).results == ['["True"]' if kind == "lazy result" else "True"]


async def test_a_tool_that_hangs_uses_up_only_its_own_threads(monkeypatch):
    monkeypatch.setattr(threads, "MAX_THREADS", 2)
    started, released = [], threading.Event()

    @tool(timeout=0.05)
    def hang():
        started.append(1)
        released.wait(DEADLINE)

    reply = await run_reply(
        module_of(hang, echo), [call("hang")] * 3, [call("hang"), call("echo", text="a")], "."
    )
    released.set()
    assert reply.results == ["Error: no result within 0.05 s. It may still take effect."] * 4 + ["a"]
    await until(lambda: len(started) >= 2)
    assert len(started) == 2


async def test_a_call_that_timed_out_behind_a_blocked_loop_never_begins():
    released, began = threading.Event(), []

    @tool(timeout=0.05)
    async def block():
        released.wait(DEADLINE)

    @tool(timeout=0.05)
    async def pay():
        began.append("pay")

    @tool
    async def settle():
        return began

    def release(chat):
        released.set()
        return call("settle")

    reply = await run_reply(module_of(block, pay, settle), call("block"), call("pay"), release, ".")
    assert reply.results[-1] == "[]"


async def test_a_timeout_cancels_an_async_tool():
    cancelled = threading.Event()

    @tool(timeout=0.2)
    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    @tool
    def check():
        return cancelled.wait(DEADLINE)

    assert (await run_reply(module_of(wait, check), call("wait"), call("check"), ".")).results[1] == "true"


async def test_hooks_rewrite_at_every_stage():
    @hook
    async def before_prompt(input, request):
        return [{"role": "system", "content": f"Serve {request.tenant}."}, *input]

    @hook("before_call")
    def shout(call):
        return {"text": call.arguments["text"].upper()}

    @hook("after_call")
    def sign(result, context):
        return f"{result} for {context.user}"

    @hook("on_text")
    def censor(text):
        return text.replace("secret", "***")

    plugin = module_of(echo, before_prompt, shout, sign, censor)
    reply = await run_reply(plugin, call("echo", text="hi"), "The secret is out.", tenant="acme", user="ada")
    assert reply.prompts[0][0] == Message(role="system", content="Serve acme.")
    assert (reply.results, reply.text) == (["HI for ada"], "The *** is out.")


async def test_a_change_made_in_place_is_logged_as_a_rewrite():
    @hook
    def before_prompt(input):
        input.append(Message(role="user", content="More."))

    @hook
    def before_call(call):
        call.arguments["text"] = "changed"

    reply = await run_reply(module_of(echo, before_prompt, before_call), call("echo", text="a"), ".")
    [rewrite] = [event for event in reply.events if isinstance(event, RewrittenPromptResponse)]
    [logged] = [event.call for event in reply.events if isinstance(event, ToolCallResponse)]
    assert (rewrite.hook, len(rewrite.input)) == ("sample.before_prompt", 2)
    assert (logged.arguments, reply.results) == ({"text": "changed"}, ["changed"])


def refuse():
    raise Refusal("Not here.")


@pytest.mark.parametrize(
    ("stage", "function", "code"),
    [
        ("before_prompt", refuse, "refused"),
        ("on_text", refuse, "refused"),
        ("before_prompt", lambda: "a chat as one string", "hook_failed"),
        ("before_prompt", lambda: 7, "hook_failed"),
        ("before_call", lambda: False, "hook_failed"),
        ("after_call", lambda: 1 / 0, "hook_failed"),
        ("on_text", sys.exit, "hook_failed"),
    ],
)
async def test_a_hook_that_refuses_or_fails_blocks_the_reply(stage, function, code):
    with pytest.raises(ReplyFailed) as failure:
        await run_reply(module_of(echo, hook(stage)(lambda: function())), call("echo", text="a"), "Hi.")
    assert failure.value.code == code


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: tool("weather"), "by name"),
        (lambda: tool(timeout=0), "positive"),
        (lambda: tool(name="two words")(lambda: 1), "cannot name a tool"),
        (lambda: tool(name="a")(lambda: (yield)), "returns its result"),
        (lambda: hook("on_text")(echo), "already"),
        (lambda: hook(refuse), "before_prompt, before_call, after_call, on_text"),
    ],
)
def test_a_decorator_that_is_misused_says_how(mistake, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        mistake()


async def test_a_function_that_cannot_be_described_is_named_at_start():
    def opaque(lock: threading.Thread): ...
    def unresolved(thing: "Missing"): ...  # noqa: F821
    def spread(*values: int): ...
    def curious(text, weather): ...

    for function in (tool(opaque), tool(unresolved), tool(spread), hook("on_text")(curious)):
        with pytest.raises(
            ConfigError, match=f"{function.__name__} cannot be used: .*(Thread|Missing|values|weather)"
        ):
            await offered(function)


async def test_a_script_that_ends_in_a_call_says_so():
    with pytest.raises(ReplyFailed, match="no turn 2"):
        await run_reply(echo, call("echo", text="a"))
