"""Runs one round of tool calls, each at most once however many workers die."""

import asyncio
from collections.abc import Sequence

from worker.errors import ChatWorkerError, Refusal
from worker.plugins.base import Hooks
from worker.protocol import ToolCall, ToolCallResponse, UncheckedCall
from worker.protocol.items import CallItem
from worker.protocol.state import UNKNOWN_OUTCOME
from worker.reply.journal import Journal
from worker.reply.tools.caller import MAX_RESULT_CHARS, ToolCaller
from worker.reply.tools.toolset import Toolset

MAX_CALLS_AT_ONCE = 16


class ToolRound:
    """The calls that one pass of the model made, and the hooks around them."""

    def __init__(
        self,
        journal: Journal,
        toolset: Toolset,
        hooks: Hooks,
        *,
        takes_images: bool = False,
        max_result_chars: int = MAX_RESULT_CHARS,
    ) -> None:
        self._journal = journal
        self._toolset = toolset
        self._caller = ToolCaller(
            journal, toolset, hooks, takes_images=takes_images, max_result_chars=max_result_chars
        )
        self._places = asyncio.Semaphore(MAX_CALLS_AT_ONCE)

    async def run(self, written: Sequence[UncheckedCall], rounds: int) -> list[ToolCall]:
        """Log a result for each call that is ours to answer and has none. Returns the caller's calls.

        `rounds` is how many rounds came before this one.
        """
        state, for_caller = self._journal.state, []
        try:
            async with asyncio.TaskGroup() as running:
                for index, unchecked in enumerate(written):
                    call, problem = self._toolset.check(unchecked, rounds, index)
                    interrupted = call.id in state.calls
                    if not (interrupted or problem or call.name in self._toolset.ours):
                        for_caller.append(call)
                    elif call.id not in state.results:
                        # A call waits before it is logged, or a death would leave its outcome unknown.
                        await self._places.acquire()
                        if not interrupted:
                            await self._admit(call, problem)
                        task = running.create_task(
                            self._answer(state.calls[call.id], interrupted=interrupted)
                        )
                        task.add_done_callback(lambda _: self._places.release())
        except* ChatWorkerError as errors:
            raise errors.exceptions[0] from None
        return for_caller

    async def _admit(self, call: ToolCall, problem: str | None) -> None:
        """Ask the hooks about a call, and log it before it runs, so that no other worker starts it again."""
        if problem is None:
            try:
                call = await self._caller.hooked(call)
                if await self._caller.needs_approval(call):
                    problem = "This call needs the user's approval, and this reply cannot ask for it."
            except Refusal as refusal:
                problem = str(refusal)
        await self._journal.commit(
            ToolCallResponse(request_id=self._journal.state.id, call=call, refusal=problem)
        )

    async def _answer(self, admitted: CallItem, *, interrupted: bool) -> None:
        call, tool = admitted.call, self._toolset.ours.get(admitted.call.name)
        if admitted.refusal is not None:
            await self._caller.fail(call, "refused", f"Error: {admitted.refusal}")
        elif tool is None or (interrupted and not tool.spec.idempotent):
            await self._caller.fail(call, "unknown", UNKNOWN_OUTCOME)
        elif await self._caller.run(call) is not None:
            await self._caller.fail(call, "refused", "Error: this reply cannot ask the user a question.")
