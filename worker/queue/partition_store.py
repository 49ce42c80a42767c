"""The part of the store that only a model with partitions needs."""

from collections.abc import Sequence
from typing import Literal

from worker.queue.layout import ADMITTING_KEY, digest
from worker.queue.partitions import Sighting
from worker.queue.store import QueueStore, milliseconds


class PartitionStore(QueueStore):
    """One partition. Each call is safe to send twice."""

    async def ping(self) -> None:
        """Return once it answers. Unlike PING, this fails where the cluster does not serve its slot."""
        await self._servers.execute(self.queue, ("EXISTS", self.queue.prefix + "state"))

    async def look_for(self, keys: Sequence[str]) -> Sighting:
        """What it knows of the conversation whose last turn had one of these keys."""
        return Sighting(*await self._run("look_for", {"keys": keys}))

    async def mark_partitioned(self, lifetime: float) -> None:
        """For so many seconds, refuse the submits of clients that know of no partitions."""
        await self._run("mark_partitioned", {"lifetime": milliseconds(lifetime)})

    async def survey(self, worker: str) -> Literal["needy", "served", "empty"]:
        """Whether it needs this worker's help, and otherwise whether it holds anything."""
        state: Literal["needy", "served", "empty"] = await self._run("survey", {"worker": worker})
        return state

    async def line_up(self, tenant: str, ticket: str, lifetime: float) -> int:
        """Put a submit in its tenant's line. Returns how many jobs the submits before it bring."""
        arguments = {"tenant": digest(tenant), "ticket": ticket, "lifetime": milliseconds(lifetime)}
        return int(await self._run("line_up", arguments))

    async def leave_line(self, tenant: str, ticket: str) -> None:
        line = self.queue.prefix + ADMITTING_KEY + digest(tenant)
        await self._servers.execute(self.queue, ("ZREM", line, ticket))
