"""Compares the use that a gateway reports for each tenant with the finals of that tenant's replies."""

import asyncio
from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple

import aiohttp

from harness.chaos.readers import WITHOUT_KEY, key_of
from harness.waiting import DEADLINE
from worker.queue.finished import FinishedReply

LIMITS = {"a": "tokens_per_day = 1_000_000_000_000\n", "b": "requests_per_minute = 1_000_000\n"}
"""What some tenants' keys have besides, so that their requests wait for a reservation. None is reached."""


class Use(NamedTuple):
    """One tenant's tokens, each as prompt and completion."""

    recorded: tuple[int, int]
    in_finals: tuple[int, int]
    reservations_left: int

    @property
    def is_right(self) -> bool:
        return self.recorded == self.in_finals and not self.reservations_left


def is_recorded_use(redis_key: str) -> bool:
    """Whether this is one of the keys that are meant to outlast a run, by a day."""
    return "}:use:" in redis_key


async def audit(gateway: aiohttp.ClientSession, tenant: str, finished: Iterable[FinishedReply]) -> Use:
    """Call this once every reply has ended. A submit that Redis never got keeps its reservation a while."""
    give_up_at = monotonic() + DEADLINE
    while True:
        async with gateway.get("/v1/usage", headers={"X-Api-Key": key_of(tenant)}) as response:
            reported = (await response.json()).get("usage")
        if (reported and not reported["open_replies"]) or monotonic() > give_up_at:
            break
        await asyncio.sleep(0.2)
    usages = [it.final.usage for it in finished if it.tenant == tenant and it.user != WITHOUT_KEY]
    return Use(
        recorded=(reported["day"]["prompt_tokens"], reported["day"]["completion_tokens"]),
        in_finals=(sum(it.prompt_tokens or 0 for it in usages), sum(it.completion_tokens for it in usages)),
        reservations_left=reported["open_replies"] or reported["reserved_tokens"],
    )
