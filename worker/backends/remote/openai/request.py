"""A request, spelled in a dialect."""

import json
from typing import Any

from worker.backends.remote.openai.dialects import Dialect, Route
from worker.errors import InvalidRequest, UnsupportedOption
from worker.interface import GenerateStreamParameters, GenerateStreamRequest
from worker.protocol import Message, NamedTool


def option_fields(route: Route, parameters: GenerateStreamParameters) -> dict[str, Any]:
    """Raises `UnsupportedOption`. Sends no stops: a server would strip one, and not say that it had."""
    given = parameters.normalized()
    values = {name: value for name, value in given if value is not None and value is not False}
    values.pop("logprobs", None)
    if not given.do_sample:
        values["temperature"] = 0
    if given.logprobs or given.top_n_tokens:
        values["logprobs"] = given.top_n_tokens or 0
    if given.grammar:
        values[given.grammar.type] = given.grammar.value
    for name, title in (
        ("logprobs", "log-probabilities"),
        ("json", "JSON grammar"),
        ("regex", "regex grammar"),
    ):
        if name in values and name not in route.options:
            raise UnsupportedOption(f"The model server has no {title} for this kind of request.")
    fields = dict(route.always)
    for name, spell in route.options.items():
        if name in values:
            fields |= spell(values[name])
    return fields


def input_fields(route: Route, request: GenerateStreamRequest, so_far: str) -> dict[str, Any]:
    """Raises `InvalidRequest` if the server cannot go on after `so_far`."""
    if so_far and route.continuation is None:
        raise InvalidRequest("The model server cannot continue this kind of reply.")
    fields = dict(route.continuation or {}) if so_far else {}
    if isinstance(request.inputs, str):
        return fields | {"prompt": request.inputs + so_far}
    messages = [_message(message) for message in request.inputs]
    if so_far:
        if messages[-1]["role"] == "assistant":
            raise InvalidRequest("The model server cannot continue a reply to an assistant's message.")
        messages.append({"role": "assistant", "content": so_far})
    return fields | {"messages": messages}


def tool_fields(dialect: Dialect, request: GenerateStreamRequest) -> dict[str, Any]:
    """Raises `UnsupportedOption`."""
    tools, choice = request.tools, request.tool_choice
    if not tools or (choice == "none" and choice not in dialect.tool_choices):
        return {}
    if isinstance(choice, NamedTool) and "named" not in dialect.tool_choices:
        tools, choice = tuple(tool for tool in tools if tool.name == choice.name), "required"
    fields: dict[str, Any] = {
        "tools": [{"type": "function", "function": tool.model_dump()} for tool in tools]
    }
    if isinstance(choice, NamedTool):
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif choice not in dialect.tool_choices:
        raise UnsupportedOption("the model server cannot be made to call a tool", field="tool_choice")
    else:
        fields["tool_choice"] = choice
    if not request.parallel_tool_calls:
        fields["parallel_tool_calls"] = False
    return fields


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, Message):
        raise TypeError("this backend takes its input as messages or text")
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        fields["content"] = message.content or None
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in message.tool_calls
        ]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    return fields
