"""A reply's tool calls, as Open-Assistant's web interface shows them. No I/O."""

import json
from typing import Any, assert_never

from worker.protocol import GeneratedTextResponse, PluginEntry, ToolCall, WorkRequest, events

# These limits keep `used_plugin` within what the longest reply leaves of a frame.
MAX_REPORTED_CHARS = 2048
MAX_MONOLOGUE_ENTRIES = 64

ToolEvent = events.AttemptStarted | events.ToolCallResponse | events.ToolResultResponse


class PluginReport:
    """Describes one job's tool calls. frames.py then cuts the texts short and makes them fit to store."""

    def __init__(self, request: WorkRequest) -> None:
        plugins = request.parameters.plugins
        self._plugins = [plugin for plugin in plugins if isinstance(plugin, PluginEntry) and plugin.enabled]
        self._question = request.input if isinstance(request.input, str) else request.input[-1].content
        self._max_depth = request.parameters.plugin_max_depth
        self._calls: dict[str, ToolCall] = {}
        self._last_result: events.ToolResultResponse | None = None

    def progress(self, event: ToolEvent) -> dict[str, str] | None:
        """The event's `plugin_intermediate` frame, if it has one."""
        match event:
            case events.AttemptStarted():
                has_plugins = self._plugins and "plugins" not in event.dropped_options
                return _intermediate("thinking...") if has_plugins and not self._calls else None
            case events.ToolCallResponse(call=call):
                self._calls[call.id] = call
                return _intermediate(f"Using {call.name}", call)
            case events.ToolResultResponse():
                if event.call_id not in self._calls:
                    return None
                self._last_result, call = event, self._calls[event.call_id]
                return _intermediate(f"{call.name} {'failed' if event.failed else 'answered'}", call)
            case _:
                assert_never(event)

    def used_plugin(self, final: GeneratedTextResponse) -> dict[str, Any] | None:
        """The final frame's `used_plugin`. It has room for one plugin, so several are named together."""
        if not self._plugins:
            return None
        monologue, heard, depth = [], [self._question], 0
        for step in final.steps:
            if step.role == "assistant":
                said = filter(None, [step.content, *map(_written, step.tool_calls)])
                monologue += ["In: " + "\n".join(heard), "Out: " + "\n".join(said)]
                heard, depth = [], depth + 1
            else:
                heard.append(step.content)
        monologue += ["In: " + "\n".join(heard), "Out: " + final.messages[-1]["content"]]
        problem = self._problem(final, depth)
        last = self._last_result
        return {
            "name": ", ".join(map(_name_of, self._plugins)),
            "url": self._plugins[0].url,
            "trusted": False,  # The entry's own flag is the end user's claim, which we cannot vouch for.
            "execution_details": {
                "inner_monologue": monologue[-MAX_MONOLOGUE_ENTRIES:],
                "final_tool_output": last.content if last else "",
                # The whole prompt may hold what the operator's hooks added, which is not for end users.
                "final_prompt": self._question,
                "final_generation_assisted": last is not None and not last.failed,
                "achieved_depth": depth,
                "error_message": problem,
                "status": "failure" if problem else "success",
            },
        }

    def _problem(self, final: GeneratedTextResponse, depth: int) -> str:
        if "plugins" in final.dropped_options:
            return "A plugin is not allowed on this worker, or could not be loaded."
        if self._last_result is not None and self._last_result.failed:
            return self._last_result.content
        if depth > 0 and depth >= self._max_depth:
            return f"The depth limit of {self._max_depth} was reached."
        return ""


def _intermediate(thought: str, call: ToolCall | None = None) -> dict[str, str]:
    # The protocol's names mislead: the input is what the model wrote, and the response is the arguments.
    return {
        "response_type": "plugin_intermediate",
        "text": "",
        "current_plugin_thought": thought,
        "current_plugin_action_taken": call.name if call else "",
        "current_plugin_action_input": _written(call) if call else "",
        "current_plugin_action_response": _arguments(call) if call else "",
    }


def _written(call: ToolCall) -> str:
    return f"Action: {call.name}\nAction Input: {_arguments(call)}"


def _arguments(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def _name_of(plugin: PluginEntry) -> str:
    name = (plugin.plugin_config or {}).get("name_for_human")
    return name if isinstance(name, str) and name else plugin.url
