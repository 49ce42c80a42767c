"""Runs one round of tool calls, each at most once however many workers die, and none before its approval."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from worker.errors import ChatWorkerError, Refusal
from worker.plugins.base import Hooks
from worker.protocol import (
    ApprovalRequest,
    DecisionResponse,
    InputRequest,
    ToolCall,
    ToolCallResponse,
    UncheckedCall,
    UserRequest,
)
from worker.protocol.state import UNKNOWN_OUTCOME
from worker.reply.journal import Journal
from worker.reply.tools.caller import MAX_RESULT_CHARS, ToolCaller
from worker.reply.tools.toolset import Toolset

MAX_CALLS_AT_ONCE = 16
MAX_QUESTIONS_PER_CALL = 16
_CANNOT_APPROVE = "This call needs the user's approval, and this chat cannot ask for it. It was not made."
_CANNOT_ASK = "The tool has a question for the user, and this chat cannot ask it"


class ToolRound:
    """The calls that one pass of the model made, with the requests to the user that they lead to."""

    def __init__(
        self,
        journal: Journal,
        toolset: Toolset,
        hooks: Hooks,
        *,
        takes_images: bool = False,
        max_result_chars: int = MAX_RESULT_CHARS,
    ) -> None:
        self._journal, self._job, self._state = journal, journal.job, journal.state
        self._toolset = toolset
        self._caller = ToolCaller(
            journal, toolset, hooks, takes_images=takes_images, max_result_chars=max_result_chars
        )
        self._places = asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        self._running = 0
        self._requests: list[UserRequest] = []
        """Those that are yet to be logged. If no call is running, they wait to be written with the pause,
        so that whoever reads one finds the reply paused."""

    async def run(self, written: Sequence[UncheckedCall], rounds: int) -> list[ToolCall]:
        """Take each call that is ours as far as it goes: to its result, or to a request that is pending.

        Returns the caller's calls. `rounds` is how many rounds came before this one.
        """
        state, for_caller = self._state, []
        try:
            async with asyncio.TaskGroup() as running:
                for index, unchecked in enumerate(written):
                    call, problem = self._toolset.check(unchecked, rounds, index)
                    has_begun = call.id in state.calls or call.id in state.asked
                    if not (has_begun or problem or call.name in self._toolset.ours):
                        for_caller.append(call)
                    elif call.id not in state.results and not self._waits_for_user(call.id):
                        await self._start(call, problem, index - len(for_caller), running)
                if self._running:
                    await self._log_requests()
        except* ChatWorkerError as errors:
            raise errors.exceptions[0] from None
        await self._log_requests()
        return for_caller

    def _waits_for_user(self, call_id: str) -> bool:
        asked = self._state.asked.get(call_id)
        return bool(asked and asked[-1].decision is None and asked[-1].number not in self._job.decisions)

    async def _start(
        self, call: ToolCall, problem: str | None, position: int, running: asyncio.TaskGroup
    ) -> None:
        """Log that a call is about to run, so that no other worker starts it again, and then start it."""
        # A call waits before it is logged, or a death would leave its outcome unknown.
        await self._places.acquire()
        is_just_decided = await self._log_decision(call.id)
        interrupted = call.id in self._state.calls and not is_just_decided
        if call.id not in self._state.calls:
            event = await self._admission(call, problem)
            if isinstance(event, ApprovalRequest):
                self._requests.append(replace(event, position=position))
                self._places.release()
                return
            await self._journal.commit(event)
        self._running += 1
        running.create_task(self._finish(call.id, interrupted=interrupted))

    async def _log_decision(self, call_id: str) -> bool:
        """Log the decision about a call's latest request, if the log lacks it. Returns whether it did."""
        asked = self._state.asked.get(call_id)
        if not asked or asked[-1].decision is not None:
            return False
        fields = dict(self._job.decisions[asked[-1].number])
        await self._journal.commit(DecisionResponse(request_id=self._state.id, call_id=call_id, **fields))
        return True

    async def _admission(self, call: ToolCall, problem: str | None) -> ToolCallResponse | ApprovalRequest:
        """The event that starts a call, or refuses it, or asks the user about it."""
        reply_id = self._state.id
        try:
            if call.id in self._state.asked:
                [asked] = self._state.asked[call.id]
                assert isinstance(asked.request, ApprovalRequest)
                assert asked.decision is not None
                shown, arguments = asked.request.call, asked.decision.arguments
                call = shown if arguments is None else shown.model_copy(update={"arguments": arguments})
                call = await self._as_decided(call, asked.decision, is_changed=call != shown)
            elif problem is None:
                call = await self._caller.hooked(call)
                if await self._needs_approval(call):
                    schema = self._toolset.ours[call.name].spec.parameters
                    return ApprovalRequest(request_id=reply_id, call=call, schema=schema)
        except Refusal as refusal:
            problem = str(refusal)
        return ToolCallResponse(request_id=reply_id, call=call, refusal=problem)

    async def _needs_approval(self, call: ToolCall) -> bool:
        """Raises `Refusal` if it does, and nobody can be asked."""
        is_needed = call.name in self._job.request.parameters.require_approval
        is_needed = is_needed or await self._caller.needs_approval(call)
        if is_needed and ApprovalRequest.type not in self._job.pause_for:
            raise Refusal(_CANNOT_APPROVE)
        return is_needed

    async def _as_decided(self, call: ToolCall, decision: DecisionResponse, *, is_changed: bool) -> ToolCall:
        """The call to make after the user's decision. Raises `Refusal`."""
        if decision.outcome != "approved":
            raise Refusal(_denial(decision, "The user denied this call, so it was not made."))
        if call.name not in self._toolset.ours:
            raise Refusal("The tool is no longer available, so the call was not made.")
        if not is_changed:
            return call
        # The hooks have seen only the model's arguments, and the schema may have changed meanwhile.
        if problem := self._toolset.problem(call):
            raise Refusal(f"The user changed the arguments, and the call was not made. {problem}")
        return await self._caller.hooked(call)

    async def _finish(self, call_id: str, *, interrupted: bool) -> None:
        await self._answer(call_id, interrupted=interrupted)
        self._running -= 1
        self._places.release()
        if self._running:
            await self._log_requests()

    async def _answer(self, call_id: str, *, interrupted: bool) -> None:
        """Log the result of a call that has been logged, or else note its next question."""
        admitted, asked = self._state.calls[call_id], self._state.asked.get(call_id, [])
        call, tool = admitted.call, self._toolset.ours.get(admitted.call.name)
        decision = asked[-1].decision if asked else None
        is_denied = decision is not None and decision.outcome not in ("approved", "answered")
        if admitted.refusal is not None:
            await self._caller.fail(call, "denied" if is_denied else "refused", f"Error: {admitted.refusal}")
        elif decision is not None and is_denied:
            reason = _denial(decision, "The user declined to answer the tool's question, so it stopped.")
            await self._caller.fail(call, "denied", f"Error: {reason}")
        elif tool is None or (interrupted and not tool.spec.idempotent):
            await self._caller.fail(call, "unknown", UNKNOWN_OUTCOME)
        else:
            await self._run_tool(call)

    async def _run_tool(self, call: ToolCall) -> None:
        answers, note = [], ""
        for asked in self._state.asked.get(call.id, []):
            if isinstance(asked.request, InputRequest) and asked.decision is not None:
                answers.append(asked.decision.answer)
                note = asked.request.state
        if (question := await self._caller.run(call, answers, note)) is None:
            return
        if InputRequest.type not in self._job.pause_for:
            await self._caller.fail(call, "refused", f"Error: {_CANNOT_ASK}: {question.text}")
        elif len(answers) >= MAX_QUESTIONS_PER_CALL:
            problem = f"Error: the tool asked more than {MAX_QUESTIONS_PER_CALL} questions, and was stopped."
            await self._caller.fail(call, "error", problem)
        else:
            self._requests.append(
                InputRequest(
                    request_id=self._state.id,
                    call_id=call.id,
                    question=question.text,
                    schema=dict(question.schema),
                    state=question.state,
                )
            )

    async def _log_requests(self) -> None:
        while self._requests:
            await self._journal.send(self._requests.pop(0))


def _denial(decision: DecisionResponse, by_user: str) -> str:
    """What the model reads of a request that was not granted."""
    if decision.outcome == "timed_out":
        return "The user did not respond in time, so the call was denied."
    if decision.outcome == "over_limit":
        return "Too many chats are waiting for their users, so this one could not ask. The call was denied."
    return f"{by_user} Their reason: {decision.reason}" if decision.reason else by_user
