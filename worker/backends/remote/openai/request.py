"""Spells a request in a server's dialect. No I/O."""

from typing import cast

from worker.backends.remote.openai.continuation import Continuation
from worker.backends.remote.openai.dialects import Dialect, Route
from worker.backends.remote.values import Json
from worker.errors import InvalidRequest, UnsupportedOption
from worker.interface import GenerateStreamParameters, GenerateStreamRequest
from worker.protocol import Message, NamedTool
from worker.protocol.openai_json import message_json


def option_fields(route: Route, parameters: GenerateStreamParameters) -> Json:
    """The job's options, without its stops: a server would strip one, and not say that it had.

    Raises `UnsupportedOption`.
    """
    given = parameters.normalized()
    values = {name: value for name, value in given if value is not None and value is not False}
    values.pop("logprobs", None)
    if not given.do_sample:
        values["temperature"] = 0
    if given.logprobs or given.top_n_tokens:
        values["logprobs"] = given.top_n_tokens or 0
    if given.grammar:
        values[given.grammar.type] = given.grammar.value
    for name, field in (("logprobs", "logprobs"), ("json", "grammar"), ("regex", "grammar")):
        if name in values and name not in route.options:
            raise UnsupportedOption(f"the model server has no {name} option on this route", field=field)
    fields = dict(route.always)
    for name, spell in route.options.items():
        if name in values:
            fields |= spell(values[name])
    return fields


def input_fields(route: Route, request: GenerateStreamRequest, continuation: Continuation) -> Json:
    """The prompt or the messages, with the reply so far. Raises `InvalidRequest` if that cannot go on."""
    if isinstance(request.inputs, str):
        fields: Json = {"prompt": request.inputs + request.generated_text}
        continues = bool(request.generated_text)
    else:
        messages = [message_json(message) for message in cast(list[Message], request.inputs)]
        fields, continues = {"messages": messages}, bool(continuation.prefill or continuation.thought)
        if continues:
            if messages[-1]["role"] == "assistant":
                raise InvalidRequest("The model server cannot continue a reply to an assistant's message.")
            thought = {"reasoning_content": continuation.thought} if continuation.thought else {}
            messages.append({"role": "assistant", "content": continuation.prefill} | thought)
    if not continues:
        return fields
    if route.continuation is None:
        raise InvalidRequest("The model server cannot continue this kind of reply.")
    return fields | dict(route.continuation)


def tool_fields(dialect: Dialect, request: GenerateStreamRequest) -> Json:
    """The tools, and which of them may be called. Raises `UnsupportedOption`."""
    tools, choice = request.tools, request.tool_choice
    if not tools or (choice == "none" and choice not in dialect.tool_choices):
        return {}
    if isinstance(choice, NamedTool) and "named" not in dialect.tool_choices:
        tools, choice = tuple(tool for tool in tools if tool.name == choice.name), "required"
    fields: Json = {"tools": [{"type": "function", "function": tool.model_dump()} for tool in tools]}
    if isinstance(choice, NamedTool):
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif choice not in dialect.tool_choices:
        raise UnsupportedOption("the model server cannot be made to call a tool", field="tool_choice")
    else:
        fields["tool_choice"] = choice
    if not request.parallel_tool_calls:
        fields["parallel_tool_calls"] = False
    return fields
