"""Several servers of one model, behind one backend."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from random import random
from typing import Self

from loguru import logger

from worker._util.background import Background
from worker._util.backoff import jittered_delays
from worker.backends.base import Backend
from worker.errors import BackendError, BackendOverloaded, BackendUnavailable, ConfigError
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse, Route
from worker.protocol import Message

FIRST_COOLDOWN_SECONDS = 1.0
MAX_COOLDOWN_SECONDS = 30.0
MAX_RETRY_AFTER_SECONDS = 600.0
FIRST_PROBE_TIMEOUT = 1.0
STALL_SECONDS = 0.5
"""A stream that is given up after this much silence counts as stalled, and its retry goes elsewhere."""

_MAX_CONVERSATIONS = 10_000
_OPENING_LENGTH = 256
# A prefix cache is worth this much imbalance: a factor, and more streams where it is known to be warm.
_TOLERATED_LOAD = 1.25
_TOLERATED_STREAMS = 4


def _cooldowns() -> Iterator[float]:
    return jittered_delays(FIRST_COOLDOWN_SECONDS, MAX_COOLDOWN_SECONDS)


@dataclass(eq=False)
class _Server:
    """One member of a pool, with its load and its health."""

    name: str
    backend: Backend
    streams: int = 0
    chosen_at: float = 0
    capabilities: Capabilities | None = None
    """The last that it declared, even if it is down now."""
    problem: BaseException | None = None
    """Why its last probe failed."""
    probe: asyncio.Task[None] | None = None
    cooling_down: bool = False
    """It failed a stream, and has not passed a probe since `cooldown_ends`."""
    cooldown_ends: float = 0
    cooldowns: Iterator[float] = field(default_factory=_cooldowns)
    retry_at: float = 0
    """From its Retry-After, which holds even when no other server is left."""

    @cached_property
    def id(self) -> str:
        """What a `Route` calls it. It is short, since the queue stores it for each turn."""
        return _digest(self.name.encode())[:4].hex()

    @property
    def healthy(self) -> bool:
        return self.capabilities is not None and self.problem is None


class Pool(Backend):
    """A backend that spreads streams over several others, and leaves out those that fail.

    Like any backend it makes one attempt. The caller's retry is what reaches another server.
    """

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        """The keys name the servers in logs, and must be the same on every worker."""
        self._servers = [_Server(name, backend) for name, backend in backends.items()]
        self._routes: OrderedDict[bytes, Route] = OrderedDict()
        """For the requests that come without one, by their conversation."""
        self._entered = AsyncExitStack()
        self._probes = Background()
        self._first: Capabilities | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for server in self._servers:
                await stack.enter_async_context(server.backend)
            self._entered = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._probes.stop()
        await self._entered.aclose()

    async def ready(self) -> Capabilities:
        """What all the servers can do. A silent one delays this only while no other is known to be well."""
        is_first_call = self._servers[0].probe is None
        probes = set()
        for server in self._servers:
            if server.probe is None or server.probe.done():
                server.probe = self._probes.start(self._probe(server))
            probes.add(server.probe)
        if is_first_call:
            await asyncio.wait(probes, timeout=FIRST_PROBE_TIMEOUT)
        # A server that has just failed a stream may be back with another model, so its probe is awaited.
        while not any(it.healthy and (it.probe not in probes or not it.cooling_down) for it in self._servers):
            if not probes:
                problems = [server.problem for server in self._servers if server.problem]
                raise next((it for it in problems if isinstance(it, BackendError)), problems[0])
            _, probes = await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)
        declared = [server.capabilities for server in self._servers if server.capabilities]
        self._first = self._first or declared[0]
        return _common(self._first, declared)

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        route = request.route or self._own_route(_conversation(request))
        server = self._choose(request, route)
        route.server, route.has_failed = server.id, False
        server.streams += 1
        server.chosen_at = heard_at = time.monotonic()
        try:
            async with aclosing(server.backend.stream(request)) as items:
                async for item in items:
                    if item.details is not None:
                        server.cooldowns = _cooldowns()
                    yield item
                    heard_at = time.monotonic()
        except asyncio.CancelledError:
            if time.monotonic() - heard_at >= STALL_SECONDS:
                route.server, route.has_failed = server.id, True
            raise
        except BackendError as error:
            route.server, route.has_failed = server.id, True
            raise self._cool_down(server, error) from None
        finally:
            server.streams -= 1

    async def _probe(self, server: _Server) -> None:
        started = time.monotonic()
        try:
            capabilities = await server.backend.ready()
            if server.capabilities and capabilities.fingerprint != server.capabilities.fingerprint:
                raise BackendUnavailable("The model server now runs another model.")
        except Exception as problem:
            if server.problem is None:
                shown = problem if isinstance(problem, BackendError | ConfigError) else type(problem).__name__
                logger.warning("Leaving out {}: {}", server.name, shown)
            server.problem = problem
            return
        if server.problem is not None:
            logger.info("{} is back.", server.name)
        models = {other.capabilities.model_id for other in self._servers if other.capabilities}
        if models and capabilities.model_id not in models:
            logger.warning("{} serves {}, unlike the servers before it.", server.name, capabilities.model_id)
        server.capabilities, server.problem = capabilities, None
        server.cooling_down = server.cooling_down and started < server.cooldown_ends

    def _choose(self, request: GenerateStreamRequest, route: Route) -> _Server:
        now = time.monotonic()
        healthy = [server for server in self._servers if server.healthy]
        if not healthy:
            raise BackendUnavailable("None of the model servers can be reached.")
        willing = [server for server in healthy if server.retry_at <= now]
        if not willing:
            wait = min(server.retry_at for server in healthy) - now
            raise BackendOverloaded("Every model server is overloaded.", retry_after=wait)
        # One bad job can put every server in cooldown, and that must not stop the others.
        candidates = [server for server in willing if not server.cooling_down] or willing
        last = next((it for it in self._servers if it.id == (route.server or route.last_server)), None)
        if route.has_failed:
            candidates = [server for server in candidates if server is not last] or candidates

        tolerated = min(server.streams for server in candidates) * _TOLERATED_LOAD
        if last in candidates and last.streams <= tolerated + _TOLERATED_STREAMS:
            return last
        if request.route is not None:
            # The queue will remember the choice, so even chats that open alike can take turns.
            return min(candidates, key=lambda server: (server.streams, server.chosen_at, random()))
        # Every worker ranks the servers alike for a conversation, so they agree with no shared state.
        conversation = _conversation(request)
        return max(
            (server for server in candidates if server.streams <= tolerated),
            key=lambda server: _digest(conversation + server.name.encode()),
        )

    def _own_route(self, conversation: bytes) -> Route:
        route = self._routes.setdefault(conversation, Route())
        self._routes.move_to_end(conversation)
        if len(self._routes) > _MAX_CONVERSATIONS:
            self._routes.popitem(last=False)
        return route

    def _cool_down(self, server: _Server, error: BackendError) -> BackendError:
        """Starts the server's cooldown, and returns the error as it stands for the whole pool."""
        now = time.monotonic()
        if not server.cooling_down:  # When a server dies all its streams fail, which is one failure.
            logger.warning("Avoiding {} for a while: {}", server.name, error.code)
            server.cooling_down, server.cooldown_ends = True, now + next(server.cooldowns)
        another_is_free = any(
            other.healthy and not other.cooling_down and other.retry_at <= now for other in self._servers
        )
        if not isinstance(error, BackendOverloaded):
            return BackendUnavailable(str(error)) if another_is_free and not error.retryable else error
        server.retry_at = max(server.retry_at, now + min(error.retry_after or 0, MAX_RETRY_AFTER_SECONDS))
        if another_is_free:
            return BackendOverloaded(str(error), retry_after=0)
        wait = min((other.retry_at for other in self._servers if other.healthy), default=-math.inf) - now
        return BackendOverloaded(str(error), retry_after=wait if wait > 0 else None)


def _common(first: Capabilities, declared: list[Capabilities]) -> Capabilities:
    """What all of `declared` can do, under the name and fingerprint of `first`."""
    return replace(
        first,
        options=frozenset.intersection(*(other.options for other in declared)),
        continues_from=first.continues_from if all(other.continues_from for other in declared) else None,
        continues_grammar=all(other.continues_grammar for other in declared),
        continues_reasoning=all(other.continues_reasoning for other in declared),
        media=frozenset.intersection(*(other.media for other in declared)),
        max_input_tokens=min(filter(None, (other.max_input_tokens for other in declared)), default=None),
        max_total_tokens=min(filter(None, (other.max_total_tokens for other in declared)), default=None),
    )


def _conversation(request: GenerateStreamRequest) -> bytes:
    """A digest of the request's `conversation`, or else of the input's opening, which later turns share."""
    length = 1 if isinstance(next(iter(request.inputs), None), Message) else _OPENING_LENGTH
    return _digest((request.conversation or repr(request.inputs[:length])).encode())


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
