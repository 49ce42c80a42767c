"""Follows any number of one queue's replies over one subscription."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from worker._util.background import Background
from worker.errors import QueueUnavailable, ReplyDamaged, ReplyNotFound
from worker.protocol import AttemptStarted, Event, Final, ResetResponse
from worker.queue import scripts
from worker.queue.connection.node import Command
from worker.queue.connection.servers import Closed, Servers, persistently
from worker.queue.layout import DEFAULT_RETENTION, Queue, milliseconds
from worker.queue.log import VERDICT, Cursor, Entry, LogState, event_of, final_of

SWEEP_INTERVAL = 1.0
ENTRIES_PER_READ = 256
REPLIES_PER_CALL = 256


@dataclass(eq=False)
class _Follower:
    reply_id: str
    after: int = 0
    answer: asyncio.Future[list[Entry] | LogState] | None = None
    may_be_behind: bool = True
    is_new: bool = True
    is_idle: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.answer is not None and not self.answer.done()

    def give(self, result: list[Entry] | LogState | BaseException) -> None:
        if self.answer is None or self.answer.done():
            return
        if isinstance(result, BaseException):
            self.answer.set_exception(result)
        else:
            self.answer.set_result(result)


async def read_log(servers: Servers, queue: Queue, reply_id: str) -> list[Entry]:
    [items] = await servers.execute(queue, ("XRANGE", queue.log_key(reply_id), "-", "+"))
    return [Entry.from_stream(item) for item in items]


async def check_replies(servers: Servers, queue: Queue, reply_ids: Sequence[str]) -> list[LogState]:
    arguments: Command = (milliseconds(DEFAULT_RETENTION), *reply_ids)
    results = await servers.run(scripts.CHECK, queue, arguments, replies=reply_ids)
    return [LogState.from_script(result) for result in results]


async def end_overdue(servers: Servers, queue: Queue) -> bool:
    """End jobs past their deadline that nobody is looking at. False if there were none."""
    # Our clock only picks the candidates. The check goes by Redis's.
    command = ("ZRANGEBYSCORE", queue.prefix + "deadlines", "-inf", milliseconds(time.time()))
    [overdue] = await servers.execute(queue, (*command, "LIMIT", 0, REPLIES_PER_CALL))
    return bool(overdue and await check_replies(servers, queue, [reply_id.decode() for reply_id in overdue]))


class LogReader:
    """Entries are fetched only for a follower that is waiting, so a slow one costs no memory."""

    def __init__(self, servers: Servers, queue: Queue, *, timeout: float) -> None:
        self._servers = servers
        self._queue = queue
        self._timeout = timeout
        self._followers: dict[str, set[_Follower]] = defaultdict(set)
        self._due: dict[_Follower, None] = {}  # a set in order of arrival
        self._any_due = asyncio.Event()
        self._closed = False
        self._background = Background(on_failure=self._fail_all)
        self._background.start(servers.listen(queue, [queue.channel("news")], self._wake_all, self._hear))
        self._background.start(self._keep_fetching())
        self._background.start(self._keep_sweeping())

    @property
    def is_broken(self) -> bool:
        return self._background.failure is not None

    async def close(self) -> None:
        self._closed = True
        await self._background.stop()
        self._fail_all()

    async def follow(self, reply_id: str, cursor: Cursor) -> AsyncGenerator[Event, None]:
        follower = _Follower(reply_id)
        self._followers[reply_id].add(follower)
        dead_end = None
        try:
            while True:
                news = await self._read(follower, cursor.number)
                rewritten = False
                if isinstance(news, LogState):
                    if news.status == "gone":
                        raise ReplyNotFound
                    if cursor.is_end_of(news):
                        return
                    news, rewritten = [], True
                for entry in news:
                    if rewritten := not cursor.leads_to(entry):
                        break
                    cursor = entry.cursor
                    event = (
                        await self._final(reply_id) if entry.kind == VERDICT else event_of(entry, reply_id)
                    )
                    if event is not None and not isinstance(event, AttemptStarted):
                        yield event
                    if isinstance(event, Final):
                        return
                if rewritten:
                    if cursor == dead_end:  # the log led here again, so it is broken in itself
                        raise ReplyDamaged
                    dead_end, cursor, follower.may_be_behind = cursor, Cursor(), True
                    yield ResetResponse(request_id=reply_id, cursor=str(cursor), from_start=True)
        finally:
            self._followers[reply_id].discard(follower)
            if not self._followers[reply_id]:
                del self._followers[reply_id]

    async def _final(self, reply_id: str) -> Final:
        log = await persistently(lambda: read_log(self._servers, self._queue, reply_id), self._timeout)
        if not log:
            raise ReplyNotFound
        return final_of(log, reply_id)

    async def _read(self, follower: _Follower, after: int) -> list[Entry] | LogState:
        """Wait for later entries, or for the state of a log that will never have any."""
        follower.after, follower.is_idle = after, False
        follower.answer = asyncio.get_running_loop().create_future()
        if self._closed or self._background.failure:
            self._fail_all()
        elif follower.may_be_behind:
            self._wake(follower)
        return await follower.answer

    def _wake(self, follower: _Follower) -> None:
        follower.may_be_behind = True
        if follower.is_waiting:
            self._due[follower] = None
            self._any_due.set()

    def _hear(self, message: bytes) -> None:
        for reply_id in message.decode().split():
            for follower in self._followers.get(reply_id, ()):
                self._wake(follower)

    def _wake_all(self) -> None:
        for follower in self._all():
            self._wake(follower)

    def _fail_all(self) -> None:
        for follower in self._all():
            follower.give(self._background.failure or Closed())

    def _all(self) -> list[_Follower]:
        return [follower for followers in self._followers.values() for follower in followers]

    async def _keep_fetching(self) -> NoReturn:
        while True:
            await self._any_due.wait()
            # One XREAD takes one place in each log. Followers at other places wait for the next.
            places: dict[str, int] = {}
            batch = []
            for follower in list(self._due):
                if len(places) == REPLIES_PER_CALL:
                    break
                if not follower.is_waiting:  # it was answered meanwhile, and will ask again
                    del self._due[follower]
                elif places.setdefault(follower.reply_id, follower.after) == follower.after:
                    del self._due[follower]
                    follower.may_be_behind = False
                    batch.append(follower)
            if not self._due:
                self._any_due.clear()
            if batch:
                await self._serve(batch, lambda: self._fetch(batch, places))  # noqa: B023

    async def _fetch(self, followers: list[_Follower], places: dict[str, int]) -> None:
        keys = {reply_id: self._queue.log_key(reply_id).encode() for reply_id in places}
        command: Command = ("XREAD", "COUNT", ENTRIES_PER_READ, "STREAMS", *keys.values(), *places.values())
        [streams] = await self._servers.execute(self._queue, command)
        found = {key: [Entry.from_stream(item) for item in items] for key, items in streams or ()}
        unknown = []
        for follower in followers:
            entries = found.get(keys[follower.reply_id], [])
            if follower.after != places[follower.reply_id]:
                self._wake(follower)  # it moved on while this read was under way
            elif entries:
                follower.may_be_behind |= len(entries) == ENTRIES_PER_READ
                follower.give(entries)
            elif follower.is_new:
                unknown.append(follower)
        if unknown:
            await self._check(unknown)
        for follower in followers:
            follower.is_new = False

    async def _keep_sweeping(self) -> NoReturn:
        """Notices get lost, and nothing announces that a reply expired or that Redis lost it."""
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            idle = [follower for follower in self._all() if follower.is_waiting and follower.is_idle]
            for follower in self._all():
                follower.is_idle = True
            for start in range(0, len(idle), REPLIES_PER_CALL):
                batch = idle[start : start + REPLIES_PER_CALL]
                await self._serve(idle, lambda: self._check(batch))  # noqa: B023

    async def _check(self, followers: list[_Follower]) -> None:
        asked = [(follower, follower.answer) for follower in followers if follower.is_waiting]
        if not asked:
            return
        states = await check_replies(self._servers, self._queue, [follower.reply_id for follower, _ in asked])
        for (follower, answer), state in zip(asked, states, strict=True):
            if follower.answer is not answer:
                continue
            if state.length > follower.after:
                self._wake(follower)
            elif state.status in ("ended", "gone"):
                follower.give(state)

    async def _serve(self, followers: list[_Follower], attempt: Callable[[], Awaitable[None]]) -> None:
        try:
            await persistently(attempt, self._timeout)
        except QueueUnavailable as error:
            for follower in followers:
                follower.give(QueueUnavailable(str(error)))
