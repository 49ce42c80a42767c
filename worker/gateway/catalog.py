"""Which models there are, and how their queues stand."""

import math
from time import monotonic

from worker.client import Client
from worker.coordinators.redis.status import QueueStatus
from worker.errors import InvalidRequest
from worker.gateway.failures import ModelNotFound
from worker.gateway.options import GatewayOptions

PLACEHOLDERS = frozenset({"tgi", "dummy"})
"""What `text-generation` and `huggingface_hub` send in place of a model's name."""
SCAN_INTERVAL = 60.0


class Catalog:
    def __init__(self, client: Client, options: GatewayOptions) -> None:
        self.default = options.model
        self._client = client
        self._queues = frozenset(options.queues)
        self._seen: set[str] = set()
        self._scanned_at = -math.inf

    @property
    def configured(self) -> frozenset[str]:
        """Models whose jobs wait even while no worker serves them."""
        return self._queues | {self.default} if self.default else self._queues

    async def names(self) -> list[str]:
        return sorted({*await self._client.models(), *self.configured})

    async def resolve(self, asked: str | None) -> str:
        if asked is not None and asked in self.configured:
            return asked
        is_unnamed = asked is None or asked in PLACEHOLDERS
        if is_unnamed and self.default:
            return self.default
        names = await self.names()
        if asked is not None and asked in names:
            return asked
        served = f"Served now: {', '.join(names) or 'nothing'}."
        if not is_unnamed:
            raise ModelNotFound(f"model: no worker serves {asked}. {served}")
        if not names:
            raise ModelNotFound("model: no worker is running.")
        if len(names) > 1:
            raise InvalidRequest(f"model: name one, or start the gateway with --model. {served}")
        return names[0]

    async def queues(self) -> list[QueueStatus]:
        """Those with jobs and no workers too. Only a scan finds them, so they are remembered."""
        if monotonic() - self._scanned_at > SCAN_INTERVAL:
            self._scanned_at = monotonic()
            self._seen |= {queue.model for queue in await self._client.status()}
        queues = await self._client.status([*await self.names(), *self._seen])
        self._seen = {q.model for q in queues if q.workers or q.waiting or q.running or q.poisoned}
        return [queue for queue in queues if queue.model in self._seen | self.configured]
