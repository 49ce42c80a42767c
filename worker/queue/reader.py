"""Follows any number of one queue's replies over one subscription."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from worker._util.background import Background
from worker.errors import QueueUnavailable, ReplyDamaged, ReplyNotFound
from worker.protocol import AttemptStarted, Event, Final, ResetResponse
from worker.queue.connection.servers import Closed
from worker.queue.history import read_final
from worker.queue.layout import VERDICT
from worker.queue.log import Cursor, Entry, event_of
from worker.queue.records import ReplyStatus
from worker.queue.store import MAX_REPLIES_PER_CALL, QueueStore

SWEEP_INTERVAL = 1.0
MAX_ENTRIES_PER_READ = 256
MAX_VERDICTS_AT_ONCE = 32
"""The final event for a verdict takes the whole log to make, and thousands of replies can end together."""


@dataclass(eq=False, slots=True)
class _Follower:
    """One reader's place in one log, and the read that it is waiting for."""

    reply_id: str
    cursor: Cursor
    answer: asyncio.Future[list[Entry] | ReplyStatus] | None = None
    may_be_behind: bool = True
    is_new: bool = True
    is_idle: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.answer is not None and not self.answer.done()

    def give(self, result: list[Entry] | ReplyStatus | BaseException) -> None:
        if self.answer is None or self.answer.done():
            return
        if isinstance(result, BaseException):
            self.answer.set_exception(result)
        else:
            self.answer.set_result(result)


class LogReader:
    """Delivers the events of a queue's replies as they are stored.

    Entries are fetched only for a follower that is waiting for them, so a slow one costs no memory.
    """

    def __init__(self, store: QueueStore) -> None:
        self._store = store
        self._followers: dict[str, set[_Follower]] = defaultdict(set)
        self._due: dict[_Follower, None] = {}  # a set in order of arrival
        self._silent: set[str] = set()
        """Replies that this process has just submitted, and whose logs nothing has been written to."""
        self._any_due = asyncio.Event()
        self._verdicts = asyncio.Semaphore(MAX_VERDICTS_AT_ONCE)
        self._closed = False
        self._background = Background(on_failure=self._fail_all)
        self._background.start(store.listen_for_news(self._wake_all, self._hear))
        self._background.start(self._keep_fetching())
        self._background.start(self._keep_sweeping())

    @property
    def is_broken(self) -> bool:
        return self._background.failure is not None

    async def close(self) -> None:
        self._closed = True
        await self._background.stop()
        self._fail_all()

    def expect(self, reply_ids: Iterable[str]) -> None:
        """Call it before submitting new replies. Following one then starts without reading its empty log."""
        self._silent.update(reply_ids)

    async def follow(self, reply_id: str, cursor: Cursor) -> AsyncGenerator[Event, None]:
        """A reply's events after the cursor, up to its final. Raises `ReplyNotFound` once it is gone."""
        follower = _Follower(reply_id, cursor)
        if reply_id in self._silent and not cursor.number:
            follower.may_be_behind = follower.is_new = False
        self._followers[reply_id].add(follower)
        event: Event | None
        dead_end = None
        try:
            while True:
                news = await self._read(follower, cursor)
                if isinstance(news, ReplyStatus):
                    if cursor == news.end:
                        return
                elif cursor.leads_to(news[0]):
                    for entry in news:
                        if entry is not news[0] and not cursor.leads_to(entry):
                            raise ReplyDamaged
                        cursor = entry.cursor
                        if entry.kind == VERDICT:
                            async with self._verdicts:
                                event = await read_final(self._store, reply_id, entry)
                        else:
                            event = event_of(entry, reply_id)
                        if event is not None and not isinstance(event, AttemptStarted):
                            yield event
                        if isinstance(event, Final):
                            return
                    continue
                # A failover has rewritten the log, so the reply is read again from its start.
                if cursor == dead_end:  # the log led here again, so it is broken in itself
                    raise ReplyDamaged
                dead_end, cursor, follower.may_be_behind = cursor, Cursor(), True
                yield ResetResponse(request_id=reply_id, cursor=str(cursor), from_start=True)
        finally:
            self._followers[reply_id].discard(follower)
            if not self._followers[reply_id]:
                del self._followers[reply_id]

    def _read(self, follower: _Follower, cursor: Cursor) -> Awaitable[list[Entry] | ReplyStatus]:
        """Ask for later entries. The answer is the reply's status if its log will not lead on from there."""
        follower.cursor, follower.is_idle = cursor, False
        follower.answer = asyncio.get_running_loop().create_future()
        if self._closed or self._background.failure:
            self._fail_all()
        elif follower.may_be_behind:
            self._wake(follower)
        return follower.answer

    def _wake(self, follower: _Follower) -> None:
        follower.may_be_behind = True
        if follower.is_waiting:
            self._due[follower] = None
            self._any_due.set()

    def _hear(self, reply_id: str) -> None:
        self._silent.discard(reply_id)
        for follower in self._followers.get(reply_id, ()):
            self._wake(follower)

    def _wake_all(self) -> None:
        self._silent.clear()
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
                if len(places) == MAX_REPLIES_PER_CALL:
                    break
                if not follower.is_waiting:  # it was answered meanwhile, and will ask again
                    del self._due[follower]
                elif places.setdefault(follower.reply_id, number := follower.cursor.number) == number:
                    del self._due[follower]
                    follower.may_be_behind = False
                    batch.append(follower)
            if not self._due:
                self._any_due.clear()
            if batch:
                with _failing(batch):
                    await self._fetch(batch, places)

    async def _fetch(self, followers: list[_Follower], places: dict[str, int]) -> None:
        found = await self._store.read_after(places, MAX_ENTRIES_PER_READ)
        unknown = []
        for follower in followers:
            entries = found.get(follower.reply_id)
            if follower.cursor.number != places[follower.reply_id]:
                self._wake(follower)  # it moved on while this read was under way
            elif entries:
                follower.may_be_behind |= len(entries) == MAX_ENTRIES_PER_READ
                follower.give(entries)
            elif follower.is_new:
                unknown.append(follower)
        await self._check(unknown)
        for follower in followers:
            follower.is_new = False

    async def _keep_sweeping(self) -> NoReturn:
        """Check on idle followers: notices get lost, and none says that a reply expired or was lost."""
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            self._silent.clear()
            idle = [follower for follower in self._all() if follower.is_waiting and follower.is_idle]
            for follower in self._all():
                follower.is_idle = True
            with _failing(idle):
                for start in range(0, len(idle), MAX_REPLIES_PER_CALL):
                    await self._check(idle[start : start + MAX_REPLIES_PER_CALL])

    async def _check(self, followers: list[_Follower]) -> None:
        asked = [(follower, follower.answer) for follower in followers if follower.is_waiting]
        if not asked:
            return
        statuses = await self._store.check([follower.reply_id for follower, _ in asked])
        for (follower, answer), status in zip(asked, statuses, strict=True):
            if follower.answer is not answer:
                continue
            if status is None:
                follower.give(ReplyNotFound())
            elif status.length > follower.cursor.number:
                self._wake(follower)
            elif status.state == "ended" or (status.state == "paused" and follower.cursor != status.end):
                # A running reply's worker sends again what a failover lost. A paused one has no worker.
                follower.give(status)


@contextmanager
def _failing(followers: list[_Follower]) -> Iterator[None]:
    """If Redis stays away, fail these followers and let the reader go on."""
    try:
        yield
    except QueueUnavailable as error:
        for follower in followers:
            follower.give(QueueUnavailable(str(error)))
