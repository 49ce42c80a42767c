"""Jobs that never meet a queue, for trying tools."""

import asyncio
from collections.abc import Sequence

from worker.coordinators.base import Interruption
from worker.plugins.toolbox import PluginToolbox
from worker.protocol import Event, TokenResponse, ToolResultResponse, UncheckedCall, WorkRequest
from worker.reply.calls import Round
from worker.reply.journal import Journal
from worker.reply.toolset import Toolset


class TrialJob:
    """Keeps its events in a list."""

    history: Sequence[Event] = ()
    waited = 0.0
    can_reset = True

    def __init__(self, request: WorkRequest) -> None:
        self.request = request
        self.events: list[Event] = []

    async def send(self, event: Event) -> None:
        self.events.append(event)

    commit = send

    async def interrupted(self) -> Interruption:
        return await asyncio.Future[Interruption]()

    async def release(self) -> bool:
        return False


async def try_call(toolbox: PluginToolbox, request: WorkRequest, call: UncheckedCall) -> ToolResultResponse:
    """One call, with the checks, hooks and limits that it has in a reply."""
    journal = Journal(TrialJob(request))
    journal.note(TokenResponse(request_id=request.id, text="", finish_reason="tool_calls", calls=(call,)))
    await Round(journal, Toolset(request, {call.name: toolbox.tools[call.name]}), toolbox.hooks).run([call])
    [result] = journal.tally.results.values()
    return result
