"""Turns a request's `reasoning_effort` and `chat_template_kwargs` into a template's own variables."""

from worker.prompting.formats import probes
from worker.prompting.formats.probes import Prober
from worker.protocol import JsonObject, WorkParameters

_EFFORT = "reasoning_effort"
# The variables with which templates turn thinking on and off.
_SWITCHES: list[tuple[JsonObject, JsonObject]] = [
    ({"enable_thinking": True}, {"enable_thinking": False}),
    ({"thinking": True}, {"thinking": False}),
    ({"reasoning": True}, {"reasoning": False}),
    ({"thinking_mode": "thinking"}, {"thinking_mode": "chat"}),
    ({"thinking_budget": -1}, {"thinking_budget": 0}),
]


class TemplateArguments:
    """Knows which variables one template reads. `thinks` says whether its model reasons at all."""

    def __init__(self, prober: Prober, *, thinks: bool) -> None:
        self._prober = prober
        self._thinks = thinks
        programs = prober.renderer.program, prober.renderer.tool_program
        self._variables = {name for program in programs for name in program.variables}
        self._knows_none = "none" in prober.renderer.program.constants
        working = [(on, off) for on, off in _SWITCHES if self._prompt(on) not in ("", self._prompt(off))]
        self._on, self._off = working[0] if working else ({}, {})
        self._is_off_by_default = self._prompt(self._on) != self._prompt({})

    def of(self, parameters: WorkParameters) -> tuple[JsonObject, list[str]]:
        """The variables, and the names of the options that this template cannot honour. Blocks."""
        given, effort = parameters.chat_template_kwargs, parameters.reasoning_effort
        for_effort, is_honoured = self._for_effort(effort) if effort else ({}, True)
        dropped = [] if is_honoured else [_EFFORT]
        if not given.keys() <= self._variables:
            dropped.append("chat_template_kwargs")
        return for_effort | given, dropped

    def _for_effort(self, effort: str) -> tuple[JsonObject, bool]:
        """The variables that come nearest to the effort, and whether they reach it."""
        if effort != "none":
            level = self._level(effort)
            return self._on | level, bool(level) or self._is_off_by_default
        off = self._off | (self._level("none") if self._knows_none else {})
        return (off, True) if off or not self._thinks else (self._level("low"), False)

    def _level(self, effort: str) -> JsonObject:
        level: JsonObject = {_EFFORT: effort}
        return level if _EFFORT in self._variables and self._prompt(level) else {}

    def _prompt(self, arguments: JsonObject) -> str:
        return self._prober.render([probes.ASKING], arguments=arguments)
