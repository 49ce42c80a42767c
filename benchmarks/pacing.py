"""Writes the streams of a model server's look-alike at a steady rate, with one timer for them all."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterator
from typing import NoReturn

TOKENS_PER_SECOND = 20
_PHASES: list[dict[asyncio.WriteTransport, Iterator[bytes]]] = [{} for _ in range(50)]


def pace(transport: asyncio.WriteTransport, writes: Iterator[bytes]) -> None:
    """Leave a stream to `keep_pace`, which gives it a millisecond of the period at random."""
    random.choice(_PHASES)[transport] = writes


async def keep_pace() -> NoReturn:
    due, phases = time.monotonic(), itertools.cycle(_PHASES)
    while True:
        streams = next(phases)
        for transport, remaining in list(streams.items()):
            if transport.is_closing() or (data := next(remaining, None)) is None:
                del streams[transport]
            else:
                transport.write(data)
        due += 1 / TOKENS_PER_SECOND / len(_PHASES)
        await asyncio.sleep(due - time.monotonic())
