"""A real worker in this process, whose tools ask first, ask questions and show their work.

Its model calls the tool that the user's message names, as in `refund {"order": 7}`, with one call for each
line, and then repeats the results.
"""

import asyncio
import json
import threading
from contextlib import asynccontextmanager, closing
from types import ModuleType

from harness.waiting import DEADLINE, until
from worker import CallContext, Question, tool
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.plugins.loading import open_toolbox
from worker.plugins.sources import Source
from worker.prompting.prompter import Prompter
from worker.prompting.template import ChatTemplate
from worker.reply.monitor import BackendMonitor
from worker.reply.run import ReplyServices
from worker.reply.runner import Runner
from worker.testing.scripted import ScriptedBackend, call

SHOP = "shop"
BOOKING = {
    "type": "object",
    "properties": {
        "guests": {"type": "integer", "maximum": 8},
        "room": {"enum": ["garden", "cellar"]},
        "smoking": {"type": "boolean"},
        "note": {"type": "string"},
    },
    "required": ["guests", "room"],
}
SOURCES = [
    {"title": "Returns policy", "url": "https://shop.test/returns"},
    {"title": "A script", "url": "javascript:alert(1)"},
]


class Shop:
    def __init__(self):
        self.refunded = []
        self.may_finish = threading.Event()  # Tools run on a loop of their own.

    @tool(approval=True)
    async def refund(self, order: int) -> str:
        """Refund an order."""
        self.refunded.append(order)
        return f"Refunded {order}."

    @tool
    async def book(self, context: CallContext) -> str | Question:
        """Book a table."""
        if not context.answers:
            return Question("Which table?", BOOKING)
        if len(context.answers) == 1:
            return Question("In whose name?")
        return json.dumps(context.answers)

    @tool
    async def search(self, context: CallContext) -> str:
        """Search the manual."""
        context.progress("Reading page 1", 0.5)
        await until(self.may_finish.is_set)
        context.emit("sources", SOURCES)
        context.emit("receipt", {"total": 3})
        return "Found."


def _calls(chat):
    lines = (line.partition(" ") for line in chat[-1].content.splitlines())
    return [call(name, **json.loads(arguments or "{}")) for name, _, arguments in lines]


def _results(chat):
    asked = max(index for index, message in enumerate(chat) if message.role == "user")
    return "Done: " + " ".join(message.content for message in chat[asked:] if message.role == "tool")


@asynccontextmanager
async def shop_worker(redis):
    shop, backend = Shop(), ScriptedBackend(_calls, _results)
    module = ModuleType(SHOP)
    vars(module).update(refund=shop.refund, book=shop.book, search=shop.search)
    async with open_toolbox([Source(name=SHOP, kind="python", target=SHOP, imported=module)]) as toolbox:
        coordinator = RedisCoordinator(
            redis.url,
            model=SHOP,
            concurrency=4,
            lease=DEADLINE,
            tools=list(toolbox.tools),
            asking_tools=["refund"],
            plugins=toolbox.names_by_plugin(),
        )
        with closing(Prompter(ChatTemplate(None, "chatml"))) as prompter:
            monitor = BackendMonitor(backend, await backend.ready())
            services = ReplyServices(monitor=monitor, prompter=prompter, toolbox=toolbox, hooks=toolbox.hooks)
            async with coordinator:
                running = asyncio.create_task(
                    Runner(coordinator, services, concurrency=4, drain_timeout=0).run()
                )
                try:
                    yield shop
                finally:
                    running.cancel()
                    await asyncio.wait([running])
