"""Reads the logs of a worker that seems gone, in the time that the queue takes to be sure of that."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

from worker._util.background import Background
from worker.errors import QueueUnavailable, ReplyDamaged
from worker.protocol import Event
from worker.queue.history import read_pages
from worker.queue.log import Entry
from worker.queue.store import QueueStore

MAX_PRELOADED_ENTRIES = 2**16
"""About what can be read in that time. It also bounds the memory that a false alarm takes."""


class PreloadedLog(NamedTuple):
    """A whole log as it was at some time. It is still whole if the log ends at its last entry's cursor."""

    entries: list[Entry]
    events: list[Event]


class Preloader:
    """Holds the logs that this worker expects to take over. It only reads, so a false alarm does no harm."""

    def __init__(self, store: QueueStore, background: Background) -> None:
        self._store = store
        self._background = background
        self._reading: asyncio.Task[None] | None = None
        self._logs: dict[str, PreloadedLog] = {}

    def start(self, reply_ids: Sequence[str]) -> None:
        """Begin to read these replies' logs, unless some have been begun and not yet taken."""
        if self._reading is None:
            self._reading = self._background.start(self._read(reply_ids))

    def take(self) -> dict[str, PreloadedLog]:
        """Stop reading, and give up the logs that were read to their end."""
        if self._reading is not None:
            self._reading.cancel()
        logs, self._logs, self._reading = self._logs, {}, None
        return logs

    async def _read(self, reply_ids: Sequence[str]) -> None:
        with suppress(QueueUnavailable, ReplyDamaged):  # The loader reads the rest, and reports faults.
            statuses = zip(reply_ids, await self._store.check(reply_ids), strict=True)
            lengths = {reply_id: status.length for reply_id, status in statuses if status}
            log, count = PreloadedLog([], []), 0
            async with aclosing(read_pages(self._store, lengths)) as pages:
                async for page in pages:
                    log.events.extend(page.events(top_tokens=False))
                    log.entries.extend(page.entries)
                    if len(log.entries) == lengths[page.reply_id]:
                        self._logs[page.reply_id], log = log, PreloadedLog([], [])
                    count += len(page.entries)
                    if count >= MAX_PRELOADED_ENTRIES:
                        return
