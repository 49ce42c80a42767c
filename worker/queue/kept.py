"""What a gateway keeps in Redis beside replies, so that its callers can read and continue them later.

The queue looks into none of it, and all of it counts against the tenant's share of memory.

- An *attachment* is submitted with a reply, and stays with it.
- A *summary* is added once the reply has ended. It stands in for the log, which can then expire sooner.
- A *turn* is what one request adds to a thread, and names the turn before it. So a thread takes memory in
  proportion to its length, however it branches. All turns of a thread are in the queue of its first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from worker.errors import ReplyNotFound
from worker.queue.layout import digest
from worker.queue.store import QueueStore, milliseconds
from worker.queue.submission import share_exceeded


class KeptReply(NamedTuple):
    """What is kept beside one reply."""

    attachment: str
    summary: str | None
    ended_at: float | None
    """In seconds since 1970, by Redis's clock."""


class Turn(NamedTuple):
    """A turn that is to be stored."""

    id: str
    parent: str | None
    content: bytes
    tenant: str
    keep_for: float | None
    """As its reply is submitted with, like `deadline`."""
    deadline: float | None


class KeptStore(QueueStore):
    """The attachments, summaries and turns in one queue. Each call is safe to send twice."""

    async def read_kept(
        self, reply_ids: Sequence[str], tenant: str | None, *, renew: bool = False
    ) -> dict[str, KeptReply]:
        """Those of these replies that have an attachment and, if a tenant is given, are that tenant's.

        With `renew`, their retention starts again.
        """
        rows = await self._run("read_kept", {"ids": reply_ids, "tenant": tenant, "renew": renew}, reply_ids)
        return {
            reply_id: KeptReply(row[0], row[1], _time_of(row[2]))
            for reply_id, row in zip(reply_ids, rows, strict=True)
            if row
        }

    async def summarize(self, reply_id: str, cursor: str, summary: bytes) -> float | None:
        """Store the summary of a reply whose final event has this cursor. Returns when the reply ended."""
        entry = await self._run("summarize", {"id": reply_id, "cursor": cursor}, [reply_id], [summary])
        return _time_of(entry)

    async def add_turn(self, turn: Turn) -> None:
        """Raises `QueueFull` past the tenant's share, and `ReplyNotFound` if the parent is gone."""
        memory, memory_used = (await self._servers.reach(self.queue)).memory()
        arguments = {
            "id": turn.id,
            "parent": turn.parent,
            "tenant": digest(turn.tenant),
            "keep_for": turn.keep_for and milliseconds(turn.keep_for),
            "deadline": turn.deadline and milliseconds(turn.deadline),
            "memory": memory or None,
            "memory_used": memory_used,
        }
        match await self._run("add_turn", arguments, payloads=[turn.content]):
            case ["missing"]:
                raise ReplyNotFound
            case ["memory", limit]:
                raise share_exceeded(limit, "this model")

    async def keep_turn(self, turn_id: str, keep_for: float | None, deadline: float) -> None:
        """Keep a turn that exists as if it had just been added, with these fields of `Turn`."""
        lifetime = {"keep_for": keep_for and milliseconds(keep_for), "deadline": milliseconds(deadline)}
        await self._run("add_turn", {"id": turn_id, **lifetime})

    async def read_turns(self, last: str) -> list[str]:
        """The thread that ends in this turn, from its start. Empty if it has expired."""
        turns: list[str] = await self._run("read_turns", {"id": last})
        return turns[::-1]

    async def release_turn(self, turn_id: str) -> None:
        """Say that a turn's reply is gone. The turn stays for as long as later ones need it."""
        await self._run("release_turn", {"id": turn_id})


def _time_of(finished_entry: str | None) -> float | None:
    return int(finished_entry.partition("-")[0]) / 1000 if finished_entry else None
