"""Submits replies, reads them, and judges how each one ended."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from harness.fleet import Fleet
from harness.tgi_server import TgiServer
from harness.waiting import DEADLINE
from worker import Reply
from worker.errors import ChatWorkerError, QueueFull
from worker.protocol import ErrorResponse, Event, Final, GeneratedTextResponse, ResetResponse, TokenResponse

HANGING_AFTER = 4 * DEADLINE
FAILURES = ("lost", "duplicated", "differing", "hanging")
OUTCOMES = ("identical", "cancelled on request", "reset by a failover", "failed by a failover", *FAILURES)


@dataclass(eq=False)
class Chat:
    prompt: str
    reply: Reply | None = None
    events: list[Event] = field(default_factory=list)
    cancelled: bool = False
    met_failover: bool = False

    @property
    def is_streaming(self) -> bool:
        return bool(self.events) and not isinstance(self.events[-1], Final)


def judge(chat: Chat, tokens: list[str], stored: list[Event], saved: Final) -> str:
    """`tokens` is the undisturbed reply, `stored` the log afterwards, and `saved` what a group was given."""
    *events, final = chat.events
    resets = [place for place, event in enumerate(events) if isinstance(event, ResetResponse)]
    if resets and not chat.met_failover:
        return "differing"
    if not isinstance(final, GeneratedTextResponse):
        return "failed by a failover" if chat.met_failover else "lost"
    was_cancelled = chat.cancelled and final.finish_reason == "cancelled"
    expected = tokens[: final.usage.completion_tokens] if was_cancelled else tokens
    for seen in (_texts(events[resets[-1] + 1 :] if resets else events), _texts(stored)):
        if seen != expected:
            return "duplicated" if len(seen) > len(expected) else "differing"
    if sum(isinstance(event, Final) for event in stored) > 1:
        return "duplicated"
    if (final.text, final.usage.completion_tokens) != ("".join(expected), len(expected)):
        return "differing"
    if not saved == stored[-1] == final:
        return "differing"
    return "reset by a failover" if resets else "cancelled on request" if was_cancelled else "identical"


def _texts(events: Iterable[Event]) -> list[str]:
    return [event.text for event in events if isinstance(event, TokenResponse)]


class Traffic:
    def __init__(self, fleet: Fleet, tgi: TgiServer) -> None:
        self.open: set[Chat] = set()
        self.outcomes: Counter[str] = Counter()
        self.taken_over = 0
        self.refusals = 0
        self.failing_over = False
        self._fleet = fleet
        self._tgi = tgi
        self._numbers = itertools.count()
        self._saved: dict[str, asyncio.Future[Final]] = defaultdict(asyncio.Future)

    def new_chat(self) -> Chat:
        chat = Chat(f"Chat {next(self._numbers)}:", met_failover=self.failing_over)
        self.open.add(chat)
        return chat

    def begin_failover(self) -> None:
        self.failing_over = True
        for chat in self.open:
            chat.met_failover = True

    async def keep_saving(self) -> None:
        """Plays a chat backend that stores every reply."""
        async with aclosing(self._fleet.client.finished("chaos", redeliver_after=2)) as feed:
            async for done in feed:
                with suppress(asyncio.InvalidStateError):  # at least once may be twice
                    self._saved[done.id].set_result(done.final)

    async def submit(self, prompt: str, **options: object) -> Reply:
        while True:
            try:
                return await self._fleet.submit(prompt, **options)
            except QueueFull:
                self.refusals += 1
                await asyncio.sleep(0.2)

    async def run(self, chat: Chat, tenant: str) -> None:
        try:
            async with asyncio.timeout(HANGING_AFTER):
                outcome = await self._converse(chat, tenant)
        except TimeoutError:
            outcome = "hanging"
        except ChatWorkerError as error:
            outcome = "failed by a failover" if chat.met_failover else "lost"
            chat.events.append(ErrorResponse(request_id="", error=str(error), code=error.code))
        if outcome in FAILURES or outcome == "failed by a failover":
            print(f"{outcome}: {chat.prompt} ended in {chat.events[-1:]}", flush=True)
        self.outcomes[outcome] += 1
        self.taken_over += len({event.worker for event in chat.events if event.worker}) > 1
        if chat.reply is not None:
            await self._fleet.client.delete(chat.reply.id)
        self.open.remove(chat)

    async def _converse(self, chat: Chat, tenant: str) -> str:
        chat.reply = await self.submit(chat.prompt, tenant=tenant)
        async for event in chat.reply:
            chat.events.append(event)
        saved = await self._saved[chat.reply.id]
        # Read afresh: after a failover, the first reader may have been ahead of the log.
        stored = [event async for event in self._fleet.client.follow(chat.reply.id)]
        stored += (await chat.reply.snapshot())[len(stored) :]
        tokens = [*self._tgi.generate(chat.prompt, {}), ""]  # the end token shows nothing
        if (outcome := judge(chat, tokens, stored, saved)) in FAILURES:
            print(f"{chat.prompt}\n  read {_texts(chat.events)}\n  stored {_texts(stored)}", flush=True)
            print(f"  stored {stored[-1]}\n  saved {saved}", flush=True)
        return outcome
