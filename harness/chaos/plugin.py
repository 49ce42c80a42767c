"""The plugin of a chaos run. Each run of a tool leaves a line in a file, whichever worker made it."""

import asyncio

import worker
from worker import tool

CALL_SECONDS = 0.1
# Under the last release it is the same tool as it was before the upgrade, which runs unasked.
_ASKS_FIRST = {"approval": True} if hasattr(worker, "Question") else {}


class Shop:
    def __init__(self, ledger: str) -> None:
        self._ledger = ledger

    @tool
    async def order(self, chat: str) -> str:
        """Place an order, which must never happen twice."""
        return await self._record("order", chat)

    @tool(idempotent=True)
    async def look_up(self, chat: str) -> str:
        """Look something up, which may happen again."""
        return await self._record("look_up", chat)

    @tool(**_ASKS_FIRST)
    async def refund(self, chat: str) -> str:
        """Refund an order, which must happen only once, and only if the user agrees."""
        return await self._record("refund", chat)

    async def _record(self, name: str, chat: str) -> str:
        with open(self._ledger, "a") as ledger:  # noqa: ASYNC230
            ledger.write(f"{name} {chat}\n")
        await asyncio.sleep(CALL_SECONDS)  # so that faults land between the effect and the result
        return result_of(name, chat)


def result_of(name: str, chat: str) -> str:
    return f"{name} is done for {chat}"
