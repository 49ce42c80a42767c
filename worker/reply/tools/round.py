"""Runs one round of tool calls, each at most once however many workers die."""

import asyncio
from collections.abc import Sequence
from functools import partial

from loguru import logger

from worker.errors import ChatWorkerError, Refusal, ToolError
from worker.plugins.base import CallContext, Hooks, Tool, ToolResult
from worker.prompting.fitting import marked_cut
from worker.protocol import (
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
    UncheckedCall,
    media_of,
    storable,
)
from worker.protocol.items import CallItem
from worker.protocol.state import UNKNOWN_OUTCOME
from worker.reply import hooks
from worker.reply.journal import Journal
from worker.reply.tools import results
from worker.reply.tools.toolset import Toolset
from worker.telemetry import metrics
from worker.telemetry.logs import log_exception
from worker.telemetry.traces import span

MAX_CALLS_AT_ONCE = 16
MAX_RESULT_CHARS = 8000
MAX_ERROR_CHARS = 1000


class ToolRound:
    """The calls that one pass of the model made, and the hooks around them."""

    def __init__(
        self, journal: Journal, toolset: Toolset, hooks: Hooks, *, takes_images: bool = False
    ) -> None:
        self._journal = journal
        self._toolset = toolset
        self._hooks = hooks
        self._takes_images = takes_images
        self._logging_images = asyncio.Lock()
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
                call = await self._hooked(call)
            except Refusal as refusal:
                problem = storable(str(refusal))
        await self._journal.commit(
            ToolCallResponse(request_id=self._journal.state.id, call=call, refusal=problem)
        )

    async def _hooked(self, call: ToolCall) -> ToolCall:
        hooked = await hooks.before_call(self._hooks, call.model_copy(deep=True), self._context(call))
        if hooked != call and self._toolset.problem(hooked):
            # The problem could quote what the hook added, such as a secret.
            logger.warning("A hook gave the tool {} arguments that do not fit its schema", call.name)
            raise Refusal("A hook changed the arguments, and they do not fit the tool's schema.")
        return hooked

    async def _answer(self, admitted: CallItem, *, interrupted: bool) -> None:
        call, tool = admitted.call, self._toolset.ours.get(admitted.call.name)
        images: Sequence[bytes | str] = ()
        if admitted.refusal is not None:
            outcome, content = "refused", f"Error: {admitted.refusal}"
        elif tool is None or (interrupted and not tool.spec.idempotent):
            outcome, content = "unknown", UNKNOWN_OUTCOME
        else:
            outcome, result = await self._invoke(tool, call)
            try:
                content = await hooks.after_call(self._hooks, call, result.text, self._context(call))
                images = result.images
            except Refusal as refusal:
                outcome, content = "refused", f"Error: {storable(str(refusal))}"
        metrics.TOOL_CALLS.labels(outcome).inc()
        content = marked_cut(content, MAX_RESULT_CHARS if outcome == "ok" else MAX_ERROR_CHARS)
        await self._log(call, ToolResult(content, images), failed=outcome != "ok")

    async def _log(self, call: ToolCall, result: ToolResult, *, failed: bool) -> None:
        state = self._journal.state
        event = partial(ToolResultResponse, request_id=state.id, call_id=call.id, failed=failed)
        if not (result.images and self._takes_images):
            await self._journal.commit(event(content=results.as_text(result)))
            return
        async with self._logging_images:  # One result at a time, since all share the chat's limits.
            earlier = [image for logged in state.results.values() for image in logged.images]
            given = media_of(self._journal.job.request.input)
            content, images = await asyncio.to_thread(results.checked, result, [*given, *earlier])
            await self._journal.commit(event(content=content, images=images))

    async def _invoke(self, tool: Tool, call: ToolCall) -> tuple[str, ToolResult]:
        about = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
        }
        with span(f"execute_tool {call.name}", about) as annotate:
            outcome, result = await invoke(tool, call, self._context(call))
            annotate({"error.type": None if outcome == "ok" else outcome})
        return outcome, result

    def _context(self, call: ToolCall) -> CallContext:
        request = self._journal.job.request
        return CallContext(
            call_id=call.id,
            reply_id=request.id,
            tenant=request.tenant,
            user=request.user,
            metadata=request.metadata,
        )


async def invoke(tool: Tool, call: ToolCall, context: CallContext) -> tuple[str, ToolResult]:
    """Run a tool once. Returns the outcome (`ok`, `error` or `timeout`), and what the model reads."""
    deadline = asyncio.timeout(tool.spec.timeout)
    try:
        async with deadline:
            # A copy, since the logged call is shown to the model again.
            result = await tool(call.model_copy(deep=True).arguments, context)
            text, images = (result.text, result.images) if isinstance(result, ToolResult) else (result, ())
            return "ok", ToolResult(storable(text), list(images))
    except ToolError as error:
        return "error", ToolResult(f"Error: {storable(str(error))}")
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) is not None and task.cancelling():
            raise
        if deadline.expired():
            logger.warning("The tool {} timed out", call.name)
            return "timeout", ToolResult(
                f"Error: no result within {tool.spec.timeout:g} s. It may still take effect."
            )
        log_exception(f"The tool {call.name} failed", error)
        return "error", ToolResult(f"Error: the tool failed with {type(error).__name__}.")
