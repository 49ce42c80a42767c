"""The ledger: what each API key and its users have used, and what their open replies have reserved.

An *account* is a key's id. On a cluster its balances are in another slot than its replies, so no script can
change both. A reservation therefore names its reply before that is queued, and the reply names its *payer*.
From those two, any process can settle a reservation, whoever ended the reply. See settlement.py.
"""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from pydantic_core import to_json

from worker.protocol import Usage
from worker.queue.connection.servers import Servers
from worker.queue.layout import Queue, digest
from worker.queue.partitions import spread
from worker.queue.store import milliseconds

MAX_RESERVATIONS_PER_CALL = 256
_PARTS = 16  # An account's first hex digit picks one.
_MAX_CLIENT_TIMEOUT = 300.0
_SUBMIT_MARGIN = 2.0

Window = Literal["minute", "day"]
WINDOW_SECONDS: dict[Window, int] = {"minute": 60, "day": 86400}


class Reservation(NamedTuple):
    """Names the tokens that are set aside for one reply."""

    account: str
    nonce: str
    """Tells the request that made a reply from a repeat of it, which has the same reply id."""
    reply_id: str

    @classmethod
    def for_replies(cls, account: str, reply_ids: Sequence[str]) -> list[Self]:
        nonce = secrets.token_hex(6)
        return [cls(account, nonce, reply_id) for reply_id in reply_ids]

    @classmethod
    def parse(cls, name: str) -> Self:
        return cls(*name.split(":"))

    @property
    def payer(self) -> str:
        """What the reply stores, if this is the reservation that pays for it."""
        return f"{self.account}:{self.nonce}"

    @property
    def name(self) -> str:
        return f"{self.payer}:{self.reply_id}"


class Slot(NamedTuple):
    """What was used within a sixtieth of a window."""

    seconds_left: float
    """Until it no longer counts."""
    requests: int
    prompt_tokens: int
    completion_tokens: int


class Balance(NamedTuple):
    """How a key, or one of its users, stands."""

    open_replies: int
    reserved_tokens: int
    used: Mapping[Window, Sequence[Slot]]
    """Each window's slots, oldest first."""


class Ceiling(NamedTuple):
    """A condition for a reservation: so far, at most `most` is taken of the limit with this name."""

    limit: str
    of_user: bool
    most: int


class Ledger:
    """The part of the ledger that holds an account. Each call is safe to send twice.

    There are sixteen parts, so that they spread over a cluster, and a gateway can still watch them all.
    """

    def __init__(self, servers: Servers, account: str) -> None:
        self._servers = servers
        self._account = account
        self.part = spread(Queue("usage"), _PARTS)[int(account[0], 16)]

    async def reserve(
        self,
        reservations: Sequence[Reservation],
        *,
        user: str | None,
        tokens: int,
        requests: int,
        ceilings: Sequence[Ceiling],
        replaces: Sequence[Reservation] = (),
    ) -> tuple[bool, list[Balance]]:
        """Set `tokens` aside for each reply, unless a ceiling is passed. Queue the replies right away.

        Returns whether it was done and, if there are ceilings, the key's balance and then the user's.
        Reservations that take the place of open ones, which are `replaces`, are never refused.
        """
        # A submit first looks for its server, and Redis then accepts it for as long again.
        submit_time = 2 * min(self._servers.timeout or 0, _MAX_CLIENT_TIMEOUT) + _SUBMIT_MARGIN
        is_done, rows = await self._run(
            "reserve",
            durable=True,
            names=[each.name for each in reservations],
            replaces=[each.name for each in replaces],
            user=_stored_name(user),
            tokens=tokens,
            requests=requests,
            ceilings=[(2 if it.of_user else 1, it.limit, it.most) for it in ceilings],
            submit_ms=milliseconds(submit_time),
        )
        return bool(is_done), [_balance(*row) for row in rows]

    async def settle(
        self, used: Mapping[Reservation, Usage], absent: Sequence[Reservation], *, is_certain: bool = False
    ) -> None:
        """Replace reservations by what their replies used. One that was settled before is passed over.

        Those whose reply is `absent` cost nothing, not even a request. They are kept for as long as their
        submit could still arrive, unless that `is_certain` to be over.
        """
        rows = [
            (each.name, usage.prompt_tokens or 0, usage.completion_tokens) for each, usage in used.items()
        ]
        names = [each.name for each in absent]
        await self._run("settle", durable=True, used=rows, absent=names, is_certain=is_certain)

    async def take_due(self) -> list[Reservation]:
        """Some reservations to look at now, of any account in this part."""
        names = await self._run("take_due", count=MAX_RESERVATIONS_PER_CALL)
        return [Reservation.parse(name.decode()) for name in names]

    async def list_open(self) -> list[Reservation]:
        return [Reservation.parse(name.decode()) for name in await self._run("list_open")]

    async def balance(self, user: str | None = None) -> Balance:
        """The key's balance, or that of one of its users."""
        return _balance(*(await self._run("read", user=_stored_name(user)))[-1])

    async def _run(self, action: str, *, durable: bool = False, **arguments: object) -> Any:
        given = to_json({"action": action, "account": self._account, **arguments})
        # The first key of a durable call has to be a hash.
        keys = [f"{self.part.prefix}reservations:{self._account}", self.part.prefix + "due"]
        return await self._servers.run("ledger", self.part, keys, [given], durable=durable)


def _stored_name(user: str | None) -> str:
    return "-" if user is None else digest(user)


def _balance(now_ms: int, open_replies: int, reserved_tokens: int, *windows: list[list[int]]) -> Balance:
    used = {
        window: [Slot(seconds - (now_ms - last_ms) / 1000, *counts) for last_ms, *counts in slots]
        for (window, seconds), slots in zip(WINDOW_SECONDS.items(), windows, strict=True)
    }
    return Balance(open_replies, reserved_tokens, used)
