"""Reads what logs already hold, a page at a time, so that a long one never stalls the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, suppress
from time import monotonic
from typing import NamedTuple

from worker._util.background import Background
from worker.errors import QueueUnavailable, ReplyDamaged, ReplyNotFound
from worker.protocol import AttemptStarted, Event, Final
from worker.protocol.state import ReplyState
from worker.queue.layout import VERDICT
from worker.queue.log import Entry, events_of, stored_final, verdict_final
from worker.queue.store import QueueStore

MAX_ENTRIES_PER_PAGE = 256
"""A page is decoded in one go."""
MAX_ENTRIES_PER_READ = 8192
"""A read is one round trip, with pages of any number of logs."""
MAX_BUSY_SECONDS = 0.01


class Page(NamedTuple):
    """A run of one log's entries."""

    reply_id: str
    numbers: range
    entries: list[Entry]

    def events(self, *, top_tokens: bool = True) -> list[Event]:
        """Raises `ReplyDamaged` if an entry is missing or unreadable."""
        if len(self.entries) != len(self.numbers):
            raise ReplyDamaged
        return events_of(self.entries, self.reply_id, top_tokens=top_tokens)


async def read_pages(store: QueueStore, lengths: Mapping[str, int]) -> AsyncGenerator[Page, None]:
    """The first so many entries of each reply's log, log by log from the shortest.

    Other tasks run between pages, however long the caller works on them. Raises `QueueUnavailable` if a
    failover rewrites a log meanwhile.
    """
    previous, busy_since = None, monotonic()
    async with aclosing(_read_ahead(store, lengths)) as pages:
        async for page in pages:
            _, numbers, entries = page
            # Entries that are missing, or not ours, are damage, which decoding reports.
            is_whole = len(entries) == len(numbers) and all(
                entry.author for entry in (entries[0], entries[-1])
            )
            if is_whole and numbers[0] > 1 and previous and entries[0].follows != previous.attempt:
                raise QueueUnavailable("Redis failed over while the reply was being read.")
            previous = entries[-1] if is_whole else None
            yield page
            if monotonic() - busy_since > MAX_BUSY_SECONDS:
                await asyncio.sleep(0)
                busy_since = monotonic()


async def read_shown(
    store: QueueStore, reply_id: str, length: int, *, top_tokens: bool
) -> AsyncGenerator[list[Event], None]:
    """The events that a reader would get from the first `length` entries of a log, in pages."""
    state = ReplyState(reply_id)
    async with aclosing(read_pages(store, {reply_id: length})) as pages:
        async for page in pages:
            events = page.events(top_tokens=top_tokens)
            for event in events:
                state.apply(event)
            if page.entries[-1].kind == VERDICT:
                events.append(verdict_final(page.entries[-1], state))
            yield [event for event in events if not isinstance(event, AttemptStarted)]


async def read_final(store: QueueStore, reply_id: str, last: Entry) -> Final:
    """The final event of a reply that has ended. Raises `ReplyNotFound` if it is deleted meanwhile."""
    final = (await read_finals(store, {reply_id: last}))[reply_id]
    if last.kind == VERDICT and not final.text and await store.check([reply_id]) == [None]:
        raise ReplyNotFound
    return final


async def read_finals(store: QueueStore, last_entries: Mapping[str, Entry]) -> dict[str, Final]:
    """The final events of replies that have ended. Only for a verdict is the log read, to add up its text."""
    lengths = {reply_id: last.number for reply_id, last in last_entries.items() if last.kind == VERDICT}
    states = {reply_id: ReplyState(reply_id) for reply_id in lengths}
    async for page in read_pages(store, lengths):
        try:
            for event in page.events(top_tokens=False) if page.reply_id in states else ():
                states[page.reply_id].apply(event)
        except ReplyDamaged:
            del states[page.reply_id]
    finals = {}
    for reply_id, last in last_entries.items():
        if last.kind == VERDICT:
            finals[reply_id] = verdict_final(last, states.get(reply_id) or ReplyState(reply_id))
        else:
            finals[reply_id] = ReplyState(reply_id).failure(ReplyDamaged())
            with suppress(ReplyDamaged):
                finals[reply_id] = stored_final(last, reply_id)
    return finals


async def _read_ahead(store: QueueStore, lengths: Mapping[str, int]) -> AsyncGenerator[Page, None]:
    """The pages of these logs. Each round trip is under way while the pages of the last are worked on."""

    async def read(ranges: list[tuple[str, range]]) -> list[Page]:
        found = await store.read_ranges(ranges)
        return [Page(*place, entries) for place, entries in zip(ranges, found, strict=True)]

    background = Background()
    pages: list[Page] = []
    try:
        for ranges in _reads(lengths):
            reading = background.start(read(ranges))
            for page in pages:
                yield page
            pages = await reading
    finally:
        await background.stop()
    for page in pages:
        yield page


def _reads(lengths: Mapping[str, int]) -> Iterator[list[tuple[str, range]]]:
    """The pages of these logs, packed into round trips."""
    ranges: list[tuple[str, range]] = []
    count = 0
    for reply_id in sorted(lengths, key=lengths.__getitem__):
        numbers = range(1, lengths[reply_id] + 1)
        for start in range(0, len(numbers), MAX_ENTRIES_PER_PAGE):
            ranges.append((reply_id, numbers[start : start + MAX_ENTRIES_PER_PAGE]))
            count += len(ranges[-1][1])
            if count >= MAX_ENTRIES_PER_READ:
                yield ranges
                ranges, count = [], 0
    if ranges:
        yield ranges
