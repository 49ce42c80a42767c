"""Holds one request to the limits of its key and its user."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from worker.errors import ChatWorkerError, QueueUnavailable, TooManyOpenReplies
from worker.gateway.accounts import Accounts, LedgerAway
from worker.gateway.limits import Demand, Estimate, Limit, Refusal, Standing, rate_limit_headers, tokens_of
from worker.queue.ledger import Reservation
from worker.queue.submission import Submission

_SETTLE_TIMEOUT = 1.0

Send = Callable[..., Awaitable[list[str]]]
"""Queues the replies to one input, with more arguments for `Client.submit`, and returns their ids."""


class Meter:
    """Reserves tokens for the replies to one request, before they are queued.

    `user` is given if that user has a balance of its own. Without `limits` nothing can be refused, so the
    request does not wait for the ledger.
    """

    def __init__(
        self, accounts: Accounts, account: str, user: str | None, limits: Sequence[Limit], replies: int
    ) -> None:
        self.headers: dict[str, str] = {}
        """What the response says about the limits."""
        self._accounts, self._account, self._user, self._limits = accounts, account, user, limits
        self._counts_tokens = any(limit.counts_tokens for limit in limits)
        self._replies_to_come = replies
        self._requests = 1
        """How many requests the next reservation counts. Only the first of several inputs counts one."""
        self._reservations: list[Reservation] = []
        self._replaced: list[Reservation] = []
        self._reserving: asyncio.Task[None] | None = None

    async def submit(self, send: Send, *, may_repeat: bool) -> list[str]:
        """Queue one input's replies within the limits. Raises `RateLimited` or `TooManyOpenReplies`.

        A request that `may_repeat` an earlier one gets that one's replies, whatever the limits.
        """
        try:
            try:
                return await self._submit(send, may_repeat)
            except Refusal as refusal:
                if not refusal.is_for_open_replies:
                    raise
            await self._accounts.catch_up(self._account, may_rest=True)
            return await self._submit(send, may_repeat)
        except Refusal as refusal:
            if may_repeat:
                with suppress(TooManyOpenReplies):  # With this cap, only a repeat gets through.
                    return await send(max_open=0)
            self.headers |= refusal.headers()
            raise refusal.error() from None

    def replace(self, reply_ids: Sequence[str]) -> None:
        """Say that the next replies to be submitted take the place of these, which then cost nothing.

        If none are submitted, a sweep settles these as usual.
        """
        self._replaced = [each for each in self._reservations if each.reply_id in reply_ids]
        self._reservations = [each for each in self._reservations if each not in self._replaced]

    def settle_soon(self) -> asyncio.Task[None] | None:
        """Begin to settle the replies that have ended. A sweep finds the others. Safe to repeat."""
        reservations, self._reservations = self._reservations, []
        return self._accounts.settle_later(reservations, after=self._reserving) if reservations else None

    async def settle(self) -> None:
        """As `settle_soon`. Under a budget of tokens it waits, so that the next request sees what is left."""
        settling = self.settle_soon()
        if settling is not None and self._counts_tokens:
            await asyncio.wait([settling], timeout=_SETTLE_TIMEOUT)

    async def _submit(self, send: Send, may_repeat: bool) -> list[str]:
        made: list[Reservation] = []
        if self._limits:
            await self._accounts.wait_for_ledger(self._account)
        try:
            reply_ids = await send(before_queueing=partial(self._reserve, made))
        except LedgerAway:
            raise QueueUnavailable("The shard with this key's budget did not answer in time.") from None
        except QueueUnavailable:
            raise  # The submit may still arrive, so only a sweep can tell.
        except ChatWorkerError:
            await self._release_unused(made)
            raise
        self._reservations += made
        self._requests, self._replaced = 0, []
        self._replies_to_come = max(self._replies_to_come - len(reply_ids), 0)
        if may_repeat:
            await self._release_unused(made)
        return reply_ids

    async def _reserve(self, made: list[Reservation], submission: Submission) -> str:
        """Reserve for a submission's replies, add those to `made`, and return their payer.

        If the client moves a submission to another partition, the new reservations replace the old.
        """
        if made and made[0].reply_id == submission.ids[0]:
            return made[0].payer
        copies = len(submission.ids)
        of_one = tokens_of(submission.request)
        # Later inputs need room too, or the earlier ones would be started in vain.
        later = max(self._replies_to_come - copies, 0)
        for_later = later * submission.request.parameters.sampling_parameters.max_new_tokens
        of_all = Estimate._make(copies * tokens + for_later for tokens in of_one)
        demand = Demand(self._requests, copies + later, of_all)
        reservations = Reservation.for_replies(self._account, submission.ids)
        reserve = partial(
            self._accounts.ledger(self._account).reserve,
            reservations,
            user=self._user,
            tokens=of_one.most if self._counts_tokens else 0,
            requests=0 if made else self._requests,
            ceilings=[limit.ceiling(demand) for limit in self._limits if limit.need(demand)],
            replaces=[*self._replaced, *made],
        )
        if self._limits:
            is_done, balances = await self._accounts.reserve_now(self._account, reserve)
            standings = [Standing(limit, balances[limit.of_user]) for limit in self._limits if balances]
            self.headers |= rate_limit_headers(standings)
            if not is_done:
                raise Refusal(standings, demand)
        else:
            self._reserving = self._accounts.reserve_later(self._account, reserve, after=self._reserving)
        made[:] = reservations
        return reservations[0].payer

    async def _release_unused(self, reservations: Sequence[Reservation]) -> None:
        """Give back what was reserved for replies that were refused, or that an earlier request pays for."""
        if reservations and self._limits:
            with suppress(QueueUnavailable):
                await self._accounts.settle(reservations)
        elif reservations:
            self._accounts.settle_later(reservations, after=self._reserving)
