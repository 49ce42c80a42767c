"""Which models there are, and how their queues stand."""

import math
from collections.abc import Sequence
from time import monotonic

from worker.client import Client
from worker.errors import InvalidRequest
from worker.gateway.errors import ModelNotFound
from worker.gateway.limiter import CallLimiter
from worker.gateway.options import GatewayOptions
from worker.queue.status import QueueStatus

PLACEHOLDERS = frozenset({"tgi", "dummy"})
"""What `text-generation` and `huggingface_hub` send in place of a model's name."""
SCAN_INTERVAL = 60.0
LISTING_LIFETIME = 1.0


class Catalog:
    def __init__(self, client: Client, limiter: CallLimiter, options: GatewayOptions) -> None:
        self.default = options.model
        self._client = client
        self._limiter = limiter
        self._queues = frozenset(options.queue)
        self._listed: list[str] = []
        self._listed_at = -math.inf
        self._seen: set[str] = set()
        self._scanned_at = -math.inf

    @property
    def configured(self) -> frozenset[str]:
        """Models whose jobs wait even while no worker serves them."""
        return self._queues | {self.default} if self.default else self._queues

    async def names(self) -> list[str]:
        self._listed = await self._limiter.through(self._client.models())
        self._listed_at = monotonic()
        return sorted({*self._listed, *self.configured})

    async def status(self, models: Sequence[str] | None) -> list[QueueStatus]:
        return await self._limiter.through(self._client.status(models))

    async def resolve(self, asked: str | None) -> str:
        is_listed = asked in self._listed and monotonic() - self._listed_at < LISTING_LIFETIME
        if asked is not None and (is_listed or asked in self.configured):
            return asked
        is_unnamed = asked is None or asked in PLACEHOLDERS
        if is_unnamed and self.default:
            return self.default
        names = await self.names()
        if asked is not None and asked in names:
            return asked
        served = f"Served now: {', '.join(names) or 'nothing'}."
        if not is_unnamed:
            raise ModelNotFound(f"no worker serves {asked}. {served}", field="model")
        if not names:
            raise ModelNotFound("no worker is running.", field="model")
        if len(names) > 1:
            raise InvalidRequest(f"name one, or start the gateway with --model. {served}", field="model")
        return names[0]

    async def queues(self) -> list[QueueStatus]:
        """Those with jobs and no workers too. Only a scan finds them, so they are remembered."""
        if monotonic() - self._scanned_at > SCAN_INTERVAL:
            self._scanned_at = monotonic()
            self._seen |= {queue.model for queue in await self.status(None)}
        queues = await self.status([*await self.names(), *self._seen])
        self._seen = {q.model for q in queues if q.workers or q.waiting or q.running or q.poisoned}
        return [queue for queue in queues if queue.model in self._seen | self.configured]
