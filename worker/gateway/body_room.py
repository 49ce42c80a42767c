"""Bounds the bytes of requests that a gateway holds at once. No I/O."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field

SMALL_REQUEST_BYTES = 2**16
"""A request up to this size never waits. Its connection's buffers take as much anyway."""
MAX_BODIES = 12
MAX_BODIES_PER_TENANT = 4
MAX_LARGE_UPLOADS = 3


@dataclass(eq=False, slots=True)
class Reservation:
    """One request's part of a `BodyRoom`."""

    tenant: str
    size: int = 0
    is_granted: bool = False
    locks: list[asyncio.Lock | asyncio.Semaphore] = field(default_factory=list)
    """What it holds in order to be larger than `size`."""


class BodyRoom:
    """Room for so many bodies of the largest size, of which one tenant gets only a part.

    A request that does not fit waits unread, so TCP holds its sender back. Requests get their turn in order,
    except that those of a tenant whose share is full let other tenants pass.

    One request at a time may overdraw the room: one that is larger than a share, or that grows when there
    is no room. It never waits again, so requests that all want to grow cannot block each other for ever.

    A body that is still arriving gets no overdraft, since its sender decides how long that takes. Its raw
    bytes take one of a few places for large uploads instead, of which a tenant may have one.
    """

    def __init__(self, max_body: int) -> None:
        self._max_total = MAX_BODIES * max_body
        self._max_share = MAX_BODIES_PER_TENANT * max_body
        self._total = 0
        self._shares: Counter[str] = Counter()
        self._waiting: dict[Reservation, asyncio.Event] = {}  # in order of arrival
        self._overdraft = asyncio.Lock()
        self._uploads = asyncio.Semaphore(MAX_LARGE_UPLOADS)
        self._uploading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by tenant

    async def reserve(self, reservation: Reservation, size: int, *, is_arriving: bool = False) -> bool:
        """Make the reservation cover `size` bytes, and return whether that took a wait.

        Call `release` afterwards, even if this is cancelled.
        """
        last_lock = self._uploads if is_arriving else self._overdraft
        if size <= max(reservation.size, SMALL_REQUEST_BYTES) or last_lock in reservation.locks:
            return False
        has_waited = False
        if not reservation.is_granted:
            reservation.size = min(size, self._max_share)
            granted = self._waiting[reservation] = asyncio.Event()
            self._grant()
            has_waited = not granted.is_set()
            await granted.wait()
        growth, share = size - reservation.size, self._shares[reservation.tenant]
        if growth <= min(self._max_share - share, self._max_total - self._total):
            self._count(reservation.tenant, growth)
            reservation.size = size
            return has_waited
        for lock in [self._uploading[reservation.tenant], last_lock] if is_arriving else [last_lock]:
            has_waited |= lock.locked()
            await lock.acquire()
            reservation.locks.append(lock)
        return has_waited

    def release(self, reservation: Reservation, *, keep: int = 0) -> None:
        """Give its room, except for `keep` bytes, to the requests that wait. A second call does nothing."""
        if not reservation.size:
            return
        size = min(keep, reservation.size) if reservation.is_granted else 0
        self._waiting.pop(reservation, None)
        if reservation.is_granted:
            self._count(reservation.tenant, size - reservation.size)
        while reservation.locks:
            reservation.locks.pop().release()
        reservation.size, reservation.is_granted = size, size > 0
        self._grant()

    def _grant(self) -> None:
        full: set[str] = set()
        for reservation in list(self._waiting):
            tenant, size = reservation.tenant, reservation.size
            if tenant in full or self._shares[tenant] + size > self._max_share:
                full.add(tenant)
            elif self._total + size > self._max_total:
                return
            else:
                self._waiting.pop(reservation).set()
                self._count(tenant, size)
                reservation.is_granted = True

    def _count(self, tenant: str, size: int) -> None:
        self._total += size
        self._shares[tenant] += size
