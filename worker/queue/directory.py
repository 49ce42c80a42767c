"""The directory: which models are being served, and over how many partitions.

It has copies on several shards, so that a model with partitions can be found while any one shard is down.
Only the workers of such models write to more than the first.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from pydantic_core import to_json

from worker.errors import QueueUnavailable
from worker.queue.connection.servers import Servers, ShardDown, persistently
from worker.queue.layout import DIRECTORY, MODELS_KEY, SIZES_KEY, Queue
from worker.queue.partitions import Partitioning, spread
from worker.queue.store import milliseconds

T = TypeVar("T")

COPIES = 3
MAX_AGE = 2.0
"""Seconds for which what the directory said of partitions is believed."""


class Directory:
    """The directory, and what this process last read in it. Calls raise `QueueUnavailable`."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._models: list[str] = []
        self._sizes: dict[str, dict[int, float]] = {}
        """For each model and size, the seconds since a worker of that size was live."""
        self._partitioned: dict[str, Partitioning] = {}
        self._read_at = -math.inf

    @property
    def partitioned(self) -> Mapping[str, Partitioning]:
        """The models that have partitions, or had them lately, as of the last read."""
        return self._partitioned

    async def models(self) -> list[str]:
        """The models that have a live worker, in one round trip while no shard is down."""
        await within_timeout(self._servers, self._read)
        return list(self._models)

    async def partitioning(self, model: str) -> Partitioning:
        await self.refresh()
        return self.last_read(model)

    def last_read(self, model: str) -> Partitioning:
        return self._partitioned.get(model) or Partitioning(Queue.of_model(model))

    async def refresh(self, max_age: float = MAX_AGE) -> None:
        """Read it again if that is due. A model without partitions does not need it, and so does not wait."""
        if monotonic() - self._read_at >= max_age:
            with suppress(ShardDown):
                await self._read()

    def unused_sizes(self, model: str, seconds: float) -> list[int]:
        """The model's known sizes that no worker has had for so long."""
        return [size for size, unused in self._sizes.get(model, {}).items() if unused > seconds]

    async def list_model(self, model: str, size: int, lifetime: float) -> None:
        """Keep a model among those that are being served, for so many seconds."""
        arguments = {"model": model, "size": size, "lifetime": milliseconds(lifetime)}
        copies = spread(DIRECTORY, COPIES if size > 1 else 1)
        answers = await ask_each(self._servers, copies, lambda copy: self._run(copy, arguments))
        self._note_sizes(next(iter(answers.values()))[1])

    async def unlist_model(self, model: str, size: int) -> None:
        await self._remove(MODELS_KEY, model, COPIES if size > 1 else 1)

    async def forget_size(self, model: str, size: int) -> None:
        """Say that the partitions of this size hold nothing any more."""
        await self._remove(SIZES_KEY, f"{size} {model}", COPIES)

    async def _remove(self, key: str, member: str, copies: int) -> None:
        await ask_each(
            self._servers,
            spread(DIRECTORY, copies),
            lambda copy: self._servers.execute(copy, ("ZREM", copy.prefix + key, member)),
        )

    async def _read(self) -> None:
        with suppress(ShardDown):
            async with self._servers.while_up(DIRECTORY):
                models, sizes = await self._run(DIRECTORY, {})
                self._models = sorted(name.decode() for name in models)
                self._note_sizes(sizes)
                return
        copies = await ask_each(self._servers, spread(DIRECTORY, COPIES)[1:], lambda it: self._run(it, {}))
        models, sizes = next(iter(copies.values()))
        self._note_sizes(sizes)
        if not sizes:
            raise ShardDown
        # The other copies know nothing of the models without partitions, so those stay as they were.
        self._models = sorted({*self._models} - self._sizes.keys() | {name.decode() for name in models})

    async def _run(self, copy: Queue, arguments: Mapping[str, object]) -> Any:
        keys = [copy.prefix + MODELS_KEY, copy.prefix + SIZES_KEY]
        return await self._servers.run("directory", copy, keys, [to_json(arguments)])

    def _note_sizes(self, listed: list[Any]) -> None:
        self._sizes = {}
        for member, unused_ms in zip(listed[::2], listed[1::2], strict=True):
            size, _, model = member.decode().partition(" ")
            self._sizes.setdefault(model, {})[int(size)] = unused_ms / 1000
        self._partitioned = {
            model: Partitioning(
                Queue.of_model(model),
                max((size for size, unused in sizes.items() if not unused), default=1),
                frozenset(sizes),
            )
            for model, sizes in self._sizes.items()
        }
        self._read_at = monotonic()


async def ask_each(
    servers: Servers, queues: Iterable[Queue], ask: Callable[[Queue], Awaitable[T]]
) -> dict[Queue, T]:
    """The answers of those queues whose shards are up, in order. Raises `QueueUnavailable` if none is."""
    asked = list(queues)
    if len(asked) == 1:
        return {asked[0]: await ask(asked[0])}

    async def ask_while_up(queue: Queue) -> T:
        async with servers.while_up(queue):
            return await ask(queue)

    async def ask_all() -> dict[Queue, T]:
        results = await asyncio.gather(*map(ask_while_up, asked), return_exceptions=True)
        answers: dict[Queue, T] = {}
        for queue, result in zip(asked, results, strict=True):
            if not isinstance(result, BaseException):
                answers[queue] = result
            elif not (isinstance(result, QueueUnavailable) and servers.is_down(queue)):
                raise result
        if not answers:
            raise ShardDown
        return answers

    return await within_timeout(servers, ask_all)


async def within_timeout(servers: Servers, attempt: Callable[[], Awaitable[T]]) -> T:
    """Try again while all the shards that would do are down, for as long as any other call would."""
    try:
        return await attempt()
    except ShardDown:
        if servers.timeout is None:
            raise
        return await persistently(attempt, servers.timeout)
