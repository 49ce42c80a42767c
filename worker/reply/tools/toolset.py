"""The tools of one reply: which are on offer, and whether a call to one is sound. No I/O."""

import hashlib
from collections.abc import Mapping, Sequence

from pydantic import ValidationError
from pydantic_core import from_json

from worker.errors import InvalidRequest
from worker.plugins.base import Tool
from worker.protocol import NamedTool, ToolCall, ToolDefinition, UncheckedCall, WorkRequest, storable
from worker.protocol.argument_check import ArgumentCheck

MAX_CALLS_AT_ONCE = 16
_MAX_PROBLEM_CHARS = 400


class Toolset:
    """The worker's tools that the job may use, and the caller's own.

    Making one takes a while if there are many. Raises `InvalidRequest`.
    """

    def __init__(self, request: WorkRequest, ours: Mapping[str, Tool]) -> None:
        self.ours = ours
        self._request_id = request.id
        self._parameters = parameters = request.parameters
        self._theirs = [] if isinstance(request.input, str) else parameters.tools
        self._all: list[ToolDefinition] = [*(tool.spec for tool in ours.values()), *self._theirs]
        self._checks = {tool.name: _compile(tool) for tool in self._all}
        if len(self._checks) < len(self._all):
            raise InvalidRequest("tools: two tools have the same name")
        choice = parameters.tool_choice
        if isinstance(choice, NamedTool) and choice.name not in self._checks:
            raise InvalidRequest("tool_choice: it names no tool of this request")
        if choice not in ("auto", "none") and not self.offered(0):
            raise InvalidRequest("tool_choice: it needs a chat with tools, or plugins and a plugin_max_depth")

    def offered(self, rounds: int) -> list[ToolDefinition]:
        """For the pass that follows so many rounds of calls."""
        choice, depth = self._parameters.tool_choice, self._parameters.plugin_max_depth
        if choice == "none" or rounds > depth:
            return []
        tools = self._all if rounds < depth else self._theirs
        if isinstance(choice, NamedTool) and rounds == 0:
            return [tool for tool in tools if tool.name == choice.name]
        return tools

    def demands_call(self, rounds: int) -> bool:
        """Only the first pass must call, or the model could never answer."""
        return rounds == 0 and self._parameters.tool_choice not in ("auto", "none")

    def vet(
        self, written: Sequence[UncheckedCall], rounds: int, *, sound_only: bool
    ) -> tuple[UncheckedCall, ...] | None:
        """The calls to act on, or `None` where no tool is on offer."""
        if not self.offered(rounds):
            return None
        calls = [
            UncheckedCall(name=storable(c.name), arguments=storable(c.arguments))
            for c in written[:MAX_CALLS_AT_ONCE]
        ]
        if sound_only:
            calls = [call for call in calls if self.check(call, rounds, 0)[1] is None]
        return tuple(calls if self._parameters.parallel_tool_calls else calls[:1])

    def check(self, written: UncheckedCall, rounds: int, index: int) -> tuple[ToolCall, str | None]:
        """The call, and what to tell the model if it cannot be made."""
        call = ToolCall(id=self._call_id(rounds, index), name=written.name[:64] or "unknown")
        names = [tool.name for tool in self.offered(rounds)]
        if not written.name:
            return call, "That call could not be read. Write a JSON object with a name and arguments."
        if written.name not in names:
            return call, f"There is no such tool. Choose from: {', '.join(names)}"[:_MAX_PROBLEM_CHARS]
        try:
            call = ToolCall(id=call.id, name=written.name, arguments=from_json(written.arguments or "{}"))
        except (ValueError, ValidationError):
            return call, "The arguments are not a JSON object."
        problem = self._checks[call.name].problem(call.arguments)
        return call, problem and problem[:_MAX_PROBLEM_CHARS]

    def _call_id(self, rounds: int, index: int) -> str:
        return "call_" + hashlib.sha256(f"{self._request_id} {rounds} {index}".encode()).hexdigest()[:24]


def _compile(tool: ToolDefinition) -> ArgumentCheck:
    try:
        return ArgumentCheck(tool.parameters)
    except ValueError as error:
        reason = str(error).partition("\n")[0][:_MAX_PROBLEM_CHARS]
        raise InvalidRequest(
            f"tools: the parameters of {tool.name} are not a JSON schema: {reason}"
        ) from None
