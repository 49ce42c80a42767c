"""Settles reservations by looking at their replies.

Workers have no part in this. So it makes no difference who ended a reply, or whether anybody read it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing, suppress

from worker.errors import QueueUnavailable, ReplyDamaged
from worker.protocol import Usage
from worker.protocol.state import ReplyState
from worker.queue.connection.servers import Servers
from worker.queue.history import read_finals, read_pages
from worker.queue.layout import Queue
from worker.queue.ledger import MAX_RESERVATIONS_PER_CALL, Ledger, Reservation
from worker.queue.records import ReplyStatus
from worker.queue.store import QueueStore


async def settle_ended(
    servers: Servers, reservations: Sequence[Reservation], *, were_submitted: bool = False
) -> None:
    """Settle those of these reservations whose replies have ended or do not exist.

    All are in one part of the ledger. `were_submitted` says that no submit is still on its way. If a queue is
    away, this raises `QueueUnavailable` after it has done the others.
    """
    by_queue: dict[Queue, list[Reservation]] = defaultdict(list)
    for reservation in reservations:
        by_queue[Queue.of_reply(reservation.reply_id)].append(reservation)

    async def settle(queue: Queue) -> None:
        for start in range(0, len(by_queue[queue]), MAX_RESERVATIONS_PER_CALL):
            batch = by_queue[queue][start : start + MAX_RESERVATIONS_PER_CALL]
            used, absent = await _outcomes(_PayerStore(servers, queue), batch)
            if used or absent:
                await Ledger(servers, batch[0].account).settle(used, absent, is_certain=were_submitted)

    for failure in await asyncio.gather(*map(settle, by_queue), return_exceptions=True):
        if failure is not None:
            raise failure


async def settle_before_deleting(servers: Servers, reply_id: str) -> None:
    """Charge a reply for what it has used so far, since its log is the only record of that."""
    store = _PayerStore(servers, Queue.of_reply(reply_id))
    [(payer, is_free)] = await store.read_payers([reply_id])
    if payer is None:
        return
    reservation = Reservation.parse(f"{payer}:{reply_id}")
    [status] = await store.check([reply_id])
    if status is not None:
        usages = {} if is_free else await _usages(store, {reply_id: status})
        with suppress(
            QueueUnavailable
        ):  # A shard that is lost must not keep a user's chat from being deleted.
            await Ledger(servers, reservation.account).settle(
                {reservation: usages.get(reply_id, Usage())}, []
            )


class _PayerStore(QueueStore):
    """A queue, with who pays for its replies."""

    async def read_payers(self, reply_ids: Sequence[str]) -> list[tuple[str | None, bool]]:
        """Each reply's payer, and whether the reply only counts a prompt's tokens, which is free."""
        commands = [("HMGET", self.queue.reply_keys(each)[0], "payer", "unlisted") for each in reply_ids]
        rows = await self._read_in_bulk(commands)
        return [(payer and payer.decode(), bool(unlisted)) for payer, unlisted in rows]


async def _outcomes(
    store: _PayerStore, reservations: Sequence[Reservation]
) -> tuple[dict[Reservation, Usage], list[Reservation]]:
    """What each reply that has ended has used, and the reservations that pay for no reply."""
    reply_ids = [each.reply_id for each in reservations]
    statuses = await store.check(reply_ids)  # This also ends those that are overdue or lost.
    payers = await store.read_payers(reply_ids)
    used, absent, ended = {}, [], {}
    for reservation, status, (payer, is_free) in zip(reservations, statuses, payers, strict=True):
        if status is None or payer != reservation.payer:
            absent.append(reservation)
        elif status.state == "ended":
            if is_free:
                used[reservation] = Usage()
            else:
                ended[reservation] = status
    usages = await _usages(store, {each.reply_id: status for each, status in ended.items()})
    return used | {each: usages[each.reply_id] for each in ended if each.reply_id in usages}, absent


async def _usages(store: QueueStore, statuses: dict[str, ReplyStatus]) -> dict[str, Usage]:
    """The usage of each reply's final event, or what its log adds up to while it is open."""
    endings = await store.read_endings([each for each, it in statuses.items() if it.state == "ended"])
    finals = await read_finals(store, {reply_id: ending.last for reply_id, ending in endings.items()})
    lengths = {reply_id: it.length for reply_id, it in statuses.items() if it.state != "ended"}
    states = {reply_id: ReplyState(reply_id) for reply_id in lengths}
    async with aclosing(read_pages(store, lengths)) as pages:
        async for page in pages:
            with suppress(ReplyDamaged):
                for event in page.events(top_tokens=False):
                    states[page.reply_id].apply(event)
    return {reply_id: it.usage for reply_id, it in (*finals.items(), *states.items())}
