"""The tools of one reply: which are on offer, and whether a call to one is sound. No I/O."""

import hashlib
from collections.abc import Mapping, Sequence

from pydantic import ValidationError
from pydantic_core import from_json

from worker.errors import InvalidRequest
from worker.plugins.base import Tool
from worker.protocol import NamedTool, ToolCall, ToolDefinition, UncheckedCall, WorkRequest, storable
from worker.protocol.argument_check import ArgumentCheck

MAX_CALLS_PER_PASS = 128
_MAX_PROBLEM_CHARS = 400


class Toolset:
    """The worker's tools that the job may use, and the caller's own.

    Compiling many schemas takes a while, so make one in a thread. Raises `InvalidRequest`.
    `birth` is the job's, and makes its call ids differ from those of an earlier reply with its id.
    """

    def __init__(self, request: WorkRequest, ours: Mapping[str, Tool], birth: str = "") -> None:
        self._birth = birth
        self.ours = ours
        self._request_id = request.id
        self._parameters = parameters = request.parameters
        self._theirs = [] if isinstance(request.input, str) else parameters.tools
        self._all: list[ToolDefinition] = [*(tool.spec for tool in ours.values()), *self._theirs]
        self._checks = {tool.name: _compile(tool) for tool in self._all}
        if len(self._checks) < len(self._all):
            raise InvalidRequest("two tools have the same name", field="tools")
        named = [plugin for plugin in parameters.plugins if isinstance(plugin, str)]
        if unknown := set(parameters.require_approval) - {*ours, *named}:
            # A misspelt name must not let a call run unasked.
            problem = f"{min(unknown)} is none of the worker's tools that this request may use"
            raise InvalidRequest(problem, field="require_approval")
        choice = parameters.tool_choice
        if isinstance(choice, NamedTool) and choice.name not in self._checks:
            raise InvalidRequest("it names no tool of this request", field="tool_choice")
        if choice not in ("auto", "none") and not self.offered(0):
            raise InvalidRequest(
                "it needs a chat with tools, or plugins and a plugin_max_depth", field="tool_choice"
            )

    def offered(self, rounds: int) -> list[ToolDefinition]:
        """The tools on offer to the pass that follows so many rounds of calls."""
        choice, depth = self._parameters.tool_choice, self._parameters.plugin_max_depth
        if choice == "none" or rounds > depth:
            return []
        tools = self._all if rounds < depth else self._theirs
        if isinstance(choice, NamedTool) and rounds == 0:
            return [tool for tool in tools if tool.name == choice.name]
        return tools

    def demands_call(self, rounds: int) -> bool:
        """Whether that pass must call a tool. Only the first can be made to, or no answer would come."""
        return rounds == 0 and self._parameters.tool_choice not in ("auto", "none")

    def accept(
        self, written: Sequence[UncheckedCall], rounds: int, *, can_remake: bool
    ) -> tuple[UncheckedCall, ...] | None:
        """The calls to log as a pass's ending, or `None` where no tool is on offer.

        With `can_remake`, a pass with no sound call logs none, and the next makes one under a grammar.
        Otherwise broken calls are kept, and the model is told what is wrong with each.
        """
        if not self.offered(rounds):
            return None
        if not self._parameters.parallel_tool_calls:
            written = [next((call for call in written if not self.check(call, rounds, 0)[1]), written[0])]
        calls = tuple(
            UncheckedCall(
                name=storable(call.name),
                arguments=storable(call.arguments),
                server_data=call.server_data,
                id=self._call_id(self._birth, rounds, index) if self._birth else "",
            )
            for index, call in enumerate(written)
        )
        return () if can_remake and all(self.check(call, rounds, 0)[1] for call in calls) else calls

    def check(self, written: UncheckedCall, rounds: int, index: int) -> tuple[ToolCall, str | None]:
        """The call, and what to tell the model if it cannot be made."""
        call_id = written.id or self._call_id(rounds, index)
        call = ToolCall(id=call_id, name=written.name[:64] or "unknown", server_data=written.server_data)
        names = [tool.name for tool in self.offered(rounds)]
        if not written.name:
            return call, "That call could not be read. Write it again, in the format that you were given."
        if written.name not in names:
            return call, f"There is no such tool. Choose from: {', '.join(names)}"[:_MAX_PROBLEM_CHARS]
        try:
            call = ToolCall(**dict(call, name=written.name, arguments=from_json(written.arguments or "{}")))
        except (ValueError, ValidationError):
            return call, "The arguments are not a JSON object."
        if index >= MAX_CALLS_PER_PASS:
            return call, f"One turn can make at most {MAX_CALLS_PER_PASS} calls. Make this one in the next."
        return call, self.problem(call)

    def problem(self, call: ToolCall) -> str | None:
        """What is wrong with the call's arguments, by its tool's schema."""
        problem = self._checks[call.name].problem(call.arguments)
        return problem and problem[:_MAX_PROBLEM_CHARS]

    def _call_id(self, *place: object) -> str:
        """An id that is the same on every worker. The first release makes it from round and index."""
        return (
            "call_" + hashlib.sha256(" ".join(map(str, (self._request_id, *place))).encode()).hexdigest()[:24]
        )


def _compile(tool: ToolDefinition) -> ArgumentCheck:
    try:
        return ArgumentCheck(tool.parameters)
    except ValueError as error:
        reason = str(error).partition("\n")[0][:_MAX_PROBLEM_CHARS]
        raise InvalidRequest(
            f"the parameters of {tool.name} are not a JSON schema: {reason}", field="tools"
        ) from None
