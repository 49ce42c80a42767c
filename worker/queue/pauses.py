"""The caller's side of a paused reply: reading its requests, and deciding them."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from pydantic_core import from_json

from worker.errors import DecisionConflict, ReplyNotFound
from worker.protocol.decisions import Choice, Decision, Requests
from worker.protocol.state import Asked, ReplyState
from worker.queue.history import read_pages
from worker.queue.log import Cursor
from worker.queue.records import parse_decisions
from worker.queue.store import QueueStore


class PauseStore(QueueStore):
    """The requests and decisions of one queue's replies. Each call is safe to send twice."""

    async def read_decisions(self, reply_id: str) -> dict[int, Decision]:
        """A reply's decisions by their requests' numbers, whether or not its log has them yet."""
        reply, _ = self.queue.reply_keys(reply_id)
        [stored] = await self._servers.execute(self.queue, ("HGET", reply, "decisions"))
        return parse_decisions(stored)

    async def read_plugins(self, reply_id: str) -> list[str]:
        """The worker's tools that a reply's request names, as long as its input is kept."""
        [stored] = await self.read_requests([reply_id])
        request = await asyncio.to_thread(from_json, stored.request or b"{}")
        return [name for name in request.get("parameters", {}).get("plugins", ()) if isinstance(name, str)]

    async def read_requests_to_user(self, reply_id: str) -> Requests:
        """Raises `ReplyNotFound`."""
        [status] = await self.check([reply_id])
        if status is None:
            raise ReplyNotFound
        state = await self._read_state(reply_id, status.length)
        return Requests(state, await self.read_decisions(reply_id), has_ended=status.state == "ended")

    async def decide(self, reply_id: str, choices: Sequence[Choice]) -> ReplyState:
        """Store these decisions, all or none. Returns the reply as it was just before.

        Raises `ReplyNotFound`, and the errors of `Requests.accept`.
        """
        while True:  # It goes round again only after another decision, the reply's end or a failover.
            requests = await self.read_requests_to_user(reply_id)
            new = await asyncio.to_thread(_accepted, requests, choices)
            if not await self._store(reply_id, new):
                continue
            # A repeat stores nothing, and what it repeats was perhaps read from a master that is now gone.
            has_repeats = len(new) < len(choices)
            if not has_repeats or requests.decisions.items() <= (await self.read_decisions(reply_id)).items():
                return requests.state

    async def _read_state(self, reply_id: str, length: int) -> ReplyState:
        state = ReplyState(reply_id)
        async with aclosing(read_pages(self, {reply_id: length})) as pages:
            async for page in pages:
                for event in page.events(top_tokens=False):
                    state.apply(event)
        return state

    async def _store(self, reply_id: str, new: Sequence[tuple[Asked, Decision]]) -> bool:
        """With nothing new it still waits for a replica, since the first try may not have."""
        requests = [(str(asked.number), *map(str, Cursor.parse(asked.request.cursor))) for asked, _ in new]
        payloads = [decision.model_dump_json(exclude_defaults=True) for _, decision in new]
        arguments = {"id": reply_id, "requests": requests}
        return bool(await self._run("decide", arguments, [reply_id], payloads, durable=True))


def _accepted(requests: Requests, choices: Sequence[Choice]) -> list[tuple[Asked, Decision]]:
    """The choices that are no repeats, each with its request."""
    new: dict[int, tuple[Asked, Decision]] = {}
    for choice in choices:
        if (asked := requests.accept(choice)) is not None:
            _, first = new.setdefault(asked.number, (asked, choice.decision))
            if first != choice.decision:
                raise DecisionConflict("The request has two decisions for one call.")
    return list(new.values())
