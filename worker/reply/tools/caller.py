"""Runs one tool call: the hooks around it, the tool itself, and what is logged of its result."""

import asyncio
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Literal

from loguru import logger
from pydantic import JsonValue

from worker.errors import Refusal, ToolError
from worker.plugins.base import CallContext, Hooks, Question, Tool, ToolResult
from worker.prompting.cutting import cut
from worker.protocol import ToolCall, ToolResultResponse, media_of, storable
from worker.reply import hooks
from worker.reply.journal import Journal
from worker.reply.tools import results
from worker.reply.tools.toolset import Toolset
from worker.telemetry import metrics
from worker.telemetry.logs import log_exception
from worker.telemetry.traces import span

MAX_RESULT_CHARS = 8000
"""Unless the operator sets another limit."""
MAX_ERROR_CHARS = 1000

CallOutcome = Literal["ok", "error", "timeout", "refused", "denied", "unknown"]
"""How a call ended, as the metrics label it."""


class ToolCaller:
    """Runs calls to one reply's tools. Which of them may run, and when, is for `ToolRound` to say."""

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
        self._channel, self._mask = journal.channel, journal.channel.mask
        self._toolset = toolset
        self._hooks = hooks
        self._takes_images = takes_images
        self._max_result_chars = max_result_chars
        self._logging_images = asyncio.Lock()

    async def hooked(self, call: ToolCall) -> ToolCall:
        """The call, with the arguments that the hooks give it. Raises `Refusal`."""
        hooked = await hooks.before_call(self._hooks, call.model_copy(deep=True), self._channel)
        if hooked == call:
            return call
        if self._has_secret(hooked) and not self._has_secret(call):
            logger.warning(
                "A hook put a secret into the arguments of {}, which the reader and the model would see. "
                "Read context.secrets in the tool, or map the secret to a header with --tool-option.",
                call.name,
            )
            raise Refusal("A hook put a secret into the arguments, so the call was not made.")
        if self._toolset.problem(hooked):
            # The problem could quote what the hook added.
            logger.warning("A hook gave the tool {} arguments that do not fit its schema", call.name)
            raise Refusal("A hook changed the arguments, and they do not fit the tool's schema.")
        return hooked

    async def needs_approval(self, call: ToolCall) -> bool:
        """Whether the user has to agree first, as they do if the tool cannot tell. Raises `Refusal`."""
        spec = self._toolset.ours[call.name].spec
        if isinstance(spec.approval, bool):
            return spec.approval
        try:
            async with asyncio.timeout(spec.timeout), self._channel.of_call(call.id) as context:
                return await spec.approval(deepcopy(call.arguments), context)
        except Refusal as refusal:
            raise Refusal(storable(self._mask.text(str(refusal)))) from None
        except Exception as error:
            log_exception(f"The approval function of {call.name} failed, so the user is asked", error)
            return True

    async def run(
        self, call: ToolCall, answers: Sequence[JsonValue] = (), state: str = ""
    ) -> Question | None:
        """Run the tool once, and log its result. If it asks a question instead, nothing is logged."""
        about = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
        }
        with span(f"execute_tool {call.name}", about) as annotate:
            outcome, result = await self._invoke(self._toolset.ours[call.name], call, answers, state)
            annotate({"error.type": None if outcome == "ok" else outcome})
        if isinstance(result, Question):
            return result
        try:
            text = await hooks.after_call(self._hooks, call, await self._masked(result.text), self._channel)
        except Refusal as refusal:
            await self.fail(call, "refused", f"Error: {refusal}")
        else:
            await self._log(call, outcome, ToolResult(text, result.images))
        return None

    async def fail(self, call: ToolCall, outcome: CallOutcome, content: str) -> None:
        """Log why a call has no result."""
        await self._log(call, outcome, ToolResult(storable(content)))

    async def _invoke(
        self, tool: Tool, call: ToolCall, answers: Sequence[JsonValue], state: str
    ) -> tuple[CallOutcome, ToolResult | Question]:
        """Returns the outcome (`ok`, `error` or `timeout`), and what the model reads or the user is asked."""
        deadline = asyncio.timeout(tool.spec.timeout)
        try:
            async with deadline, self._channel.of_call(call.id, answers, state) as context:
                return "ok", await self._result(tool, call, context)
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

    async def _result(self, tool: Tool, call: ToolCall, context: CallContext) -> ToolResult | Question:
        result = await tool(deepcopy(call.arguments), context)  # The logged call is shown to the model again.
        if isinstance(result, Question):
            return await asyncio.to_thread(results.checked_question, result, self._mask)
        text, images = (result.text, result.images) if isinstance(result, ToolResult) else (result, ())
        return ToolResult(storable(text), list(images))

    async def _log(self, call: ToolCall, outcome: CallOutcome, result: ToolResult) -> None:
        metrics.TOOL_CALLS.labels(outcome).inc()
        limit = self._max_result_chars if outcome == "ok" else min(self._max_result_chars, MAX_ERROR_CHARS)
        text = await self._masked(result.text)  # Before the cut, which could leave half of a secret.
        if len(text) > limit:
            text = await asyncio.to_thread(cut, text, limit)
        result, state = ToolResult(text, result.images), self._journal.state
        event = partial(ToolResultResponse, request_id=state.id, call_id=call.id, failed=outcome != "ok")
        if not (result.images and self._takes_images):
            await self._journal.commit(event(content=results.as_text(result)))
            return
        async with self._logging_images:  # One result at a time, since all share the chat's limits.
            earlier = [image for logged in state.results.values() for image in logged.images]
            given = media_of(self._journal.job.request.input)
            content, images = await asyncio.to_thread(results.checked, result, [*given, *earlier])
            await self._journal.commit(event(content=self._mask.text(content), images=images))

    async def _masked(self, text: str) -> str:
        if self._mask and len(text) > MAX_RESULT_CHARS:
            return await asyncio.to_thread(self._mask.text, text)
        return self._mask.text(text)

    def _has_secret(self, call: ToolCall) -> bool:
        return self._mask.object(call.arguments) != call.arguments
