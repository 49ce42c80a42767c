"""Tests wait for events under a deadline. Set TEST_TIME_SCALE above 1 on a slow machine."""

import asyncio
import inspect
import os

SECOND = float(os.environ.get("TEST_TIME_SCALE", "1"))
DEADLINE = 30 * SECOND


async def until(condition, *, deadline=DEADLINE):
    """Poll a sync or async function until its result is true, and return that result."""
    async with asyncio.timeout(deadline):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await asyncio.sleep(0.005)


async def soon(awaitable, *, deadline=DEADLINE):
    async with asyncio.timeout(deadline):
        return await awaitable
