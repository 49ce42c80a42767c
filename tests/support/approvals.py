"""A toolbox whose tools ask their user, and a model that makes the calls that the user lists."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager

from harness.waiting import DEADLINE, until
from tests.gateway.rig import MODEL
from tests.support.replies import services
from worker import Question
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.plugins.base import SelectedTools, ToolSpec
from worker.reply.runner import Runner
from worker.testing.scripted import ScriptedBackend, call

AMOUNT = {
    "type": "object",
    "properties": {"amount": {"type": "integer", "maximum": 100}},
    "required": ["amount"],
}
TOOLS = ["refund", "balance", "transfer"]


class Bank:
    """`refund` needs approval, `balance` does not, and `transfer` asks two questions."""

    def __init__(self):
        self.runs = []
        self.balance_is_known = asyncio.Event()
        self.balance_is_known.set()
        self.tools = {name: _Tool(self, name) for name in TOOLS}

    async def select(self, request):
        return SelectedTools({name: self.tools[name] for name in request.parameters.plugins})


class _Tool:
    def __init__(self, bank, name):
        self._bank = bank
        self.spec = ToolSpec(name=name, parameters=AMOUNT, approval=name == "refund", timeout=10 * DEADLINE)

    async def __call__(self, arguments, context):
        name, answers = self.spec.name, list(context.answers)
        if name == "transfer" and not answers:
            return Question("To whom?", {"type": "string"}, state="first note")
        if name == "transfer" and len(answers) == 1:
            assert context.state == "first note"
            return Question("Sure?", {"type": "boolean"})
        self._bank.runs.append((name, arguments["amount"], *answers))
        if name == "balance":
            await self._bank.balance_is_known.wait()
        return f"{name} {arguments['amount']} done"


def chat(*calls):
    """A chat for `model`. Each call is written as `refund 5`."""
    return [{"role": "user", "content": json.dumps(calls)}]


def model():
    """Makes the calls in the last question at once, and then answers with their results."""

    def calls(messages):
        listed = [each.split() for each in json.loads(messages[-1].content)]
        return [call(name, amount=int(amount)) for name, amount in listed] or "Nothing to do."

    def results(messages):
        asked = max(index for index, message in enumerate(messages) if message.role == "user")
        return " | ".join(message.content for message in messages[asked:] if message.role == "tool")

    return ScriptedBackend(calls, results)


@asynccontextmanager
async def serving(redis, bank):
    """A whole worker in this process, for a gateway's `Rig`. Its plugin is called `bank`."""
    options = {
        "model": MODEL,
        "concurrency": 2,
        "lease": DEADLINE,
        "tools": TOOLS,
        "plugins": {"bank": TOOLS},
    }
    async with RedisCoordinator(redis.url, **options) as coordinator:
        parts = await services(model(), toolbox=bank)
        task = asyncio.create_task(Runner(coordinator, parts, concurrency=2, drain_timeout=0).run())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])


async def pause_of(reply, number=1):
    """Read a reply up to its nth pause. Returns what is pending then."""
    async with asyncio.timeout(DEADLINE), aclosing(aiter(reply)) as events:
        async for event in events:
            number -= event.type == "paused"
            if not number:
                return await reply.pending()
    raise AssertionError(f"It ended in {event}")


async def until_state(reply, state):
    async def has_it():
        return (await reply.info()).state == state

    await until(has_it)
