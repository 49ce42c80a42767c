"""Submits replies, reads them, and has each one judged."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import aclosing, suppress
from time import monotonic
from typing import TextIO

from harness.chaos.judge import ASKS_FIRST, FAILURES, Evidence, Shown, judge, ran_twice
from harness.chaos.models import TOOLS, PlainModel, ThinkingModel
from harness.chaos.readers import PLAIN, THINKING, Chat, Readers, Refused
from harness.chaos.usage import LIMITS
from harness.waiting import DEADLINE, until
from worker import Client
from worker.errors import ChatWorkerError, ReplyNotFound
from worker.protocol import Event, Final
from worker.queue.finished import FinishedReply

HANGING_AFTER = 4 * DEADLINE
MAX_HESITATION = 0.5
TENANTS = ("a", "b", "c")
ROUTES = {
    (PLAIN, "python"): 5,
    (PLAIN, "openai"): 1,
    (THINKING, "python"): 2,
    (THINKING, "openai"): 1,
    (THINKING, "replies"): 1,
}
"""The share of the replies for each model and reader."""


class Traffic:
    """The callers of a chaos run. `ledger` is the file in which the plugin records what it ran."""

    def __init__(
        self,
        client: Client,
        readers: Readers,
        models: Mapping[str, PlainModel | ThinkingModel],
        ledger: TextIO,
    ) -> None:
        self.open: set[Chat] = set()
        self.outcomes: Counter[str] = Counter()
        self.routes: Counter[tuple[str, str]] = Counter()
        self.taken_over: Counter[str] = Counter()
        """How many replies of each model changed writers other than at a pause."""
        self.finished: dict[str, FinishedReply] = {}
        """What the feed gave last for each reply."""
        self.refusals = 0
        self.failing_over = False
        self.full_until = 0.0
        """When Redis was last out of memory, by the monotonic clock. No other cause may fill a queue."""
        self._client = client
        self._readers = readers
        self._models = models
        self._ledger = ledger
        self._unfinished_line = ""
        self._runs: Counter[str] = Counter()
        self._unharmed: list[str] = []
        self._numbers = itertools.count()
        self._saved: dict[str, asyncio.Future[Final]] = defaultdict(asyncio.Future)
        self._deleted: set[str] = set()

    def start(self, tasks: asyncio.TaskGroup, dice: random.Random) -> Chat:
        [(model, reader)] = dice.choices(list(ROUTES), list(ROUTES.values()))
        chat = Chat(prompt="", model=model, tenant=dice.choice(TENANTS), met_failover=self.failing_over)
        chat.verdict = "cannot ask" if reader == "openai" else dice.choice(["approve", "approve", "deny"])
        chat.hesitation = dice.uniform(0, MAX_HESITATION)
        self.open.add(chat)
        self.routes[model, reader] += 1
        tasks.create_task(self._run(chat, reader))
        return chat

    def begin_failover(self) -> None:
        self.failing_over = True
        for chat in self.open:
            chat.met_failover = True

    async def keep_saving(self) -> None:
        """Plays a chat backend that stores every reply."""
        async with aclosing(self._client.finished("chaos", redeliver_after=2)) as feed:
            async for done in feed:
                self.finished[done.id] = done
                with suppress(asyncio.InvalidStateError):  # at least once may be twice
                    self._saved[done.id].set_result(done.final)

    async def settle(self) -> None:
        """Wait until every job has ended, and look for calls that were repeated after their replies had."""
        late = [prompt for prompt in self._unharmed if ran_twice(self._runs_for(prompt))]
        self.outcomes.update(["tool ran twice"] * len(late))

        async def is_idle() -> bool:
            return not any(
                queue.waiting or queue.running or queue.paused for queue in await self._client.status()
            )

        await until(is_idle)
        self._runs_for("")
        # This also covers the requests that were refused and repeated, which no reader has judged.
        ran = {line.removeprefix(f"{ASKS_FIRST} ") for line in +self._runs if line.startswith(ASKS_FIRST)}
        self.outcomes.update(["ran unapproved"] * len(ran - self._readers.approved))

    async def save_the_rest(self) -> None:
        for model in self._models:  # Once the feed has given this last reply, it has given all.
            last = await self._client.submit(
                [{"role": "user", "content": "Last"}], model=model, max_new_tokens=1
            )
            await self._saved[last.id]

    async def delete_the_rest(self) -> None:
        """Delete the replies that no reader has, such as the hostile tenant's."""
        for reply_id in self._saved.keys() - self._deleted:
            await self._client.delete(reply_id)

    async def _run(self, chat: Chat, reader: str) -> None:
        try:
            async with asyncio.timeout(HANGING_AFTER):
                outcome, details = await self._converse(chat, reader)
        except TimeoutError:
            outcome, details = "hanging", ""
        except Refused as refusal:
            outcome, details = "turned away", str(refusal)
        except ChatWorkerError as error:
            outcome, details = "failed by a failover" if chat.met_failover else "lost", repr(error)
        if outcome in FAILURES or outcome == "failed by a failover":
            print(f"{outcome}: {chat.prompt} of {chat.model}, read by {reader}\n  {details}", flush=True)
        elif not chat.met_failover:
            self._unharmed.append(chat.prompt)
        self.outcomes[outcome] += 1
        # A deleted reply costs what Redis knows of at that moment. After a failover it may be open again,
        # and for a key without limits, its reservation may still be on its way.
        is_charged = reader != "python"
        if chat.reply and not (is_charged and (chat.met_failover or chat.tenant not in LIMITS)):
            await self._client.delete(chat.reply.id)
            self._deleted.add(chat.reply.id)
        self.open.remove(chat)

    async def _converse(self, chat: Chat, reader: str) -> tuple[str, object]:
        """The outcome, and what to print if it is a bad one."""
        read = await self._read(chat, reader)
        if chat.reply is None:
            raise ReplyNotFound(f"The gateway answered {read}")
        saved = await self._saved[chat.reply.id]
        # Read afresh: after a failover, the first reader may have been ahead of the log.
        stored = [event async for event in self._client.follow(chat.reply.id)]
        stored += (await chat.reply.snapshot())[len(stored) :]
        written = [event for event in stored if event.worker]
        self.taken_over[chat.model] += any(
            one.worker != other.worker and one.type != "paused" for one, other in itertools.pairwise(written)
        )
        evidence = Evidence(
            read=read,
            stored=stored,
            saved=saved,
            runs=self._runs_for(chat.prompt),
            approved=chat.prompt in self._readers.approved,
            cancelled=chat.cancelled,
            met_failover=chat.met_failover,
        )
        return judge(evidence, self._models[chat.model].expected(chat.prompt, chat.verdict)), evidence

    async def _read(self, chat: Chat, reader: str) -> list[Event] | Shown:
        while True:
            # A new prompt for each try, so that the tools' runs for a refused one count apart.
            chat.prompt = f"Chat {next(self._numbers)}:"
            began = monotonic()
            try:
                return await getattr(self._readers, reader)(chat)
            except Refused as refusal:
                if refusal.code == "queue_full" and began > self.full_until:
                    raise
                self.refusals += 1
                await asyncio.sleep(0.2)

    def _runs_for(self, prompt: str) -> dict[str, int]:
        # A read can come between the two pages of a line that is being written.
        *lines, self._unfinished_line = (self._unfinished_line + self._ledger.read()).split("\n")
        self._runs.update(lines)
        return {name: self._runs[f"{name} {prompt}"] for name in TOOLS}
