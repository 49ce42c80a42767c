"""Keeps the ledger up to date for one gateway, and clears up after gateways that died."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import TypeVar

from worker._util.background import Background
from worker.client import Client, servers_of
from worker.errors import ChatWorkerError, QueueUnavailable
from worker.queue.layout import Queue
from worker.queue.ledger import MAX_RESERVATIONS_PER_CALL, Balance, Ledger, Reservation
from worker.queue.settlement import settle_ended
from worker.telemetry.logs import log_exception

T = TypeVar("T")

SWEEP_INTERVAL = 1.0
MAX_CALLS_AT_ONCE = 12
"""The reservations that nobody waits for, in each part of the ledger. So many keep up with the submits."""
_RETRY_DELAY = 0.1
_REST_PER_HUNDRED_OPEN = 0.1


@dataclass
class _CatchUp:
    """Lets the requests of one account share a look at all of its reservations."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    began_at: float = 0.0
    rest: float = 0.0
    """For how long after that refusals start no other. It bounds what a flood of them costs."""


@dataclass
class _Batch:
    """The reservations that gather while others of the same queue are being settled."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: list[Reservation] = field(default_factory=list)


class LedgerAway(Exception):
    """The ledger failed within a submit. A `QueueUnavailable` there would be blamed on the queue."""


class Accounts:
    """A gateway's way to the ledger. Call `close`."""

    def __init__(self, client: Client, *, outage_timeout: float) -> None:
        self._client = client
        self._outage_timeout = outage_timeout
        self._watched: set[Queue] = set()
        self._away: set[Queue] = set()
        """The parts of the ledger that failed the last reservation, and have not answered since."""
        self._sweeps, self._writes = Background(), Background()
        self._places: dict[Queue, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, MAX_CALLS_AT_ONCE)
        )
        self._last_reserving: dict[str, asyncio.Task[None]] = {}
        self._batches: dict[tuple[Queue, Queue], _Batch] = defaultdict(_Batch)
        self._catch_ups: dict[str, _CatchUp] = defaultdict(_CatchUp)

    def ledger(self, account: str) -> Ledger:
        return Ledger(servers_of(self._client), account)

    def watch(self, accounts: Iterable[str]) -> None:
        """From now on, settle the replies of these accounts that end, whichever gateway took them."""
        for ledger in map(self.ledger, accounts):
            if ledger.part not in self._watched:
                self._watched.add(ledger.part)
                self._sweeps.start(self._keep_sweeping(ledger))

    async def wait_for_ledger(self, account: str) -> None:
        """If an account's part of the ledger was away, wait until it answers. Raises `QueueUnavailable`.

        Call this before a submit, so that the wait takes no place from other keys' submits.
        """
        ledger = self.ledger(account)
        if ledger.part in self._away:
            await ledger.balance()
            self._away.discard(ledger.part)

    async def reserve_now(self, account: str, reserve: Callable[[], Awaitable[T]]) -> T:
        """Make a reservation that a submit waits for. Raises `LedgerAway`."""
        part = self.ledger(account).part
        if part not in self._away:
            with suppress(QueueUnavailable):
                return await reserve()
            self._away.add(part)
        raise LedgerAway

    def reserve_later(
        self, account: str, reserve: Callable[[], Awaitable[object]], after: asyncio.Task[None] | None
    ) -> asyncio.Task[None]:
        """Make a reservation that nobody waits for. It is tried again while Redis is away."""
        task = self._writes.start(self._keep_reserving(self.ledger(account).part, reserve, after))
        self._last_reserving[account] = task
        return task

    def settle_later(
        self, reservations: Sequence[Reservation], after: asyncio.Task[None] | None
    ) -> asyncio.Task[None]:
        """As `settle`, once the task that makes these reservations is done. If it fails, a sweep does it."""
        return self._writes.start(self._settle_with_others(reservations, after))

    async def settle(self, reservations: Sequence[Reservation]) -> None:
        """Settle those of these that no longer pay for an open reply. Their submits are over."""
        await settle_ended(servers_of(self._client), reservations, were_submitted=True)

    async def catch_up(self, account: str, *, may_rest: bool = False) -> None:
        """Settle all of an account's replies that have ended by now, without waiting for a sweep."""
        state, asked_at = self._catch_ups[account], monotonic()
        async with state.lock:
            if asked_at >= state.began_at + (state.rest if may_rest else 0):
                state.began_at = monotonic()
                reservations = await self.ledger(account).list_open()
                state.rest = len(reservations) // 100 * _REST_PER_HUNDRED_OPEN
                with suppress(QueueUnavailable):  # The replies in a queue that is away stay reserved.
                    await settle_ended(servers_of(self._client), reservations)

    async def balance(self, account: str, user: str | None) -> Balance:
        """The balance of an account or of its user, with every reply that has ended."""
        if account in self._last_reserving:
            await asyncio.wait([self._last_reserving[account]], timeout=SWEEP_INTERVAL)
        await self.catch_up(account)
        return await self.ledger(account).balance(user)

    async def close(self, timeout: float) -> None:
        """Give the writes that are under way this long to reach Redis."""
        await self._sweeps.stop()
        await self._writes.wait(timeout)
        await self._writes.stop()

    async def _keep_reserving(
        self, part: Queue, reserve: Callable[[], Awaitable[object]], after: asyncio.Task[None] | None
    ) -> None:
        give_up_at = monotonic() + self._outage_timeout
        if after is not None:
            await asyncio.wait([after])
        async with self._places[part]:
            while monotonic() < give_up_at:
                try:
                    await reserve()
                    return
                except QueueUnavailable:
                    await asyncio.sleep(_RETRY_DELAY)
                except Exception as error:
                    log_exception("Recording a key's use failed", error)
                    return

    async def _settle_with_others(
        self, reservations: Sequence[Reservation], after: asyncio.Task[None] | None
    ) -> None:
        if after is not None:
            await asyncio.wait([after])
        first = reservations[0]
        batch = self._batches[self.ledger(first.account).part, Queue.of_reply(first.reply_id)]
        batch.waiting += reservations
        async with batch.lock:
            taken, batch.waiting = batch.waiting, []
            with suppress(ChatWorkerError):
                await self.settle(taken)

    async def _keep_sweeping(self, ledger: Ledger) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            try:
                await self._sweep(ledger)
            except ChatWorkerError:
                pass  # Requests report what is wrong with Redis.
            except Exception as error:
                log_exception("Settling reservations failed", error)

    async def _sweep(self, ledger: Ledger) -> None:
        while due := await ledger.take_due():
            await settle_ended(servers_of(self._client), due)
            if len(due) < MAX_RESERVATIONS_PER_CALL:
                return
