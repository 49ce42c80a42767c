"""Which models there are, and how their queues stand."""

import math
from time import monotonic

from worker.errors import InvalidRequest
from worker.gateway.auth import ANYONE, Caller
from worker.gateway.errors import Forbidden, ModelNotFound
from worker.gateway.options import GatewayOptions
from worker.gateway.service import ReplyService
from worker.queue.status import QueueStatus

PLACEHOLDERS = frozenset({"tgi", "dummy"})
"""What `text-generation` and `huggingface_hub` send in place of a model's name."""
SCAN_INTERVAL = 60.0
LISTING_LIFETIME = 1.0


class Catalog:
    """The models that the gateway takes requests for: those with a worker, and the configured ones."""

    def __init__(self, service: ReplyService, options: GatewayOptions) -> None:
        self.default = options.model
        self.configured = frozenset(filter(None, [*options.queue, options.model]))
        """The models whose jobs wait even while no worker serves them."""
        self._fallbacks = options.fallback
        self._service = service
        self._listed: list[str] = []
        self._listed_at = -math.inf
        self._seen: set[str] = set()
        self._scanned_at = -math.inf

    async def names(self, caller: Caller = ANYONE) -> list[str]:
        self._listed = await self._service.models()
        self._listed_at = monotonic()
        return sorted(filter(caller.may_use_model, {*self._listed, *self.configured}))

    async def resolve(self, asked: str | None, caller: Caller = ANYONE) -> str:
        """The model for a request that names this one, or none. Raises `ModelNotFound` or `Forbidden`.

        A caller learns nothing about the models that it may not use.
        """
        is_unnamed = asked is None or asked in PLACEHOLDERS
        if asked is not None and not caller.may_use_model(asked):
            if not is_unnamed:
                allowed = ", ".join(caller.models or ()) or "none"
                raise Forbidden(f"this key may not use {asked[:256]}. It may use: {allowed}.", field="model")
            asked = None
        if asked is not None and (self._is_known(asked) or asked in self._fallbacks):
            return asked
        if is_unnamed and self.default and caller.may_use_model(self.default):
            return self.default
        names = await self.names(caller)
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

    async def candidates(self, model: str, caller: Caller, *, may_move: bool) -> list[str]:
        """A resolved model and then its fallbacks, without any that is not served or not for this caller."""
        if model not in self._fallbacks:
            return [model]
        chain = [model]
        while may_move and (following := self._fallbacks.get(chain[-1])) and following not in chain:
            chain.append(following)
        served = chain if all(map(self._is_known, chain)) else await self.names()
        if usable := [name for name in chain if name in served and caller.may_use_model(name)]:
            return usable
        raise ModelNotFound(f"no worker serves {model}.", field="model")

    async def queues(self) -> list[QueueStatus]:
        """All queues that are in use. Only a scan finds one with jobs and no worker, so it is remembered."""
        if monotonic() - self._scanned_at > SCAN_INTERVAL:
            self._scanned_at = monotonic()
            self._seen |= {queue.model for queue in await self._service.status(None)}
        queues = await self._service.status([*await self.names(), *self._seen])
        self._seen = {q.model for q in queues if q.workers or q.waiting or q.running or q.poisoned}
        return [queue for queue in queues if queue.model in self._seen | self.configured]

    def _is_known(self, model: str) -> bool:
        """Whether a model is sure to take requests, without asking Redis."""
        is_fresh = monotonic() - self._listed_at < LISTING_LIFETIME
        return model in self.configured or (is_fresh and model in self._listed)
