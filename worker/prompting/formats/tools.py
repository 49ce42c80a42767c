"""Writes tools, calls and results as text, for a template that has no place for them. No I/O.

This is also our own tool format, for a model that has none. The grammar of a call is here too.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import regex

from worker.prompting.escaping import MarkerEscaper
from worker.prompting.formats.calls import CallSyntax, JsonCalls, PythonCalls
from worker.prompting.formats.known import HERMES
from worker.prompting.renderer import described, shown_arguments
from worker.protocol import Grammar, Message, TextPart, ToolCall, ToolDefinition

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
RESULT_START, RESULT_END = "<tool_response>", "</tool_response>"
MADE_UP_RESULT = regex.compile(f"{RESULT_START}.*?{RESULT_END}")
"""A small model may write one in its answer."""

TAGS = MarkerEscaper((CALL_START, CALL_END, RESULT_START, RESULT_END))
_OUR_EXAMPLE = f'{CALL_START}\n{{"name": "the tool\'s name", "arguments": {{...}}}}\n{CALL_END}'
_OUR_RESULTS = f"Its result will follow in {RESULT_START} tags."
_AFTER_RESULTS = "Now answer my question in plain words, if this is enough."


def with_instructions(chat: Sequence[Message], text: str) -> list[Message]:
    """The chat with `text` at the end of its system prompt."""
    if chat[0].role == "system":
        return [chat[0].joined(text, "\n\n"), *chat[1:]]
    return [Message(role="system", content=text), *chat]


def with_listing(
    chat: Sequence[Message], tools: Sequence[ToolDefinition], syntax: CallSyntax | None = None
) -> list[Message]:
    """The chat with the tools in its system prompt, and how to call one in this syntax, or else in ours."""
    listing = "\n".join(_json(described(tool)) for tool in tools)
    example = syntax.example if syntax and syntax.example else _OUR_EXAMPLE
    results = "Its result will follow." if syntax else _OUR_RESULTS
    return with_instructions(
        chat,
        f"You can use these tools:\n{listing}\n\nTo use one, write\n{example}\n"
        f"and stop. {results} Once you know enough, answer in plain words.",
    )


def has_calls(chat: Sequence[Message]) -> bool:
    return any(message.tool_calls or message.role == "tool" for message in chat)


def without_tool_roles(chat: Sequence[Message], tools: Sequence[ToolDefinition]) -> list[Message]:
    """The chat in our own format: tools, calls and results written out in system, assistant and user turns.

    With no tool on offer the calls are left out, since a small model would only repeat them.
    """
    if not tools and not has_calls(chat):
        return list(chat)
    escaped = [TAGS.message(message) for message in chat]
    if not tools:
        spoken = [message for message in escaped if message.content or not message.tool_calls]
        return results_as_text([message.model_copy(update={"tool_calls": []}) for message in spoken])
    plain = results_as_text(calls_as_text(escaped))
    if chat[-1].role == "tool":
        plain[-1] = plain[-1].joined(_AFTER_RESULTS, "\n")
    return with_listing(plain, [TAGS.tool(tool) for tool in tools])


def calls_as_text(chat: Sequence[Message], syntax: CallSyntax | None = None) -> list[Message]:
    """The chat with each turn's calls at the end of its text: in this syntax if we can, else in ours."""
    syntax = syntax if syntax and isinstance(syntax.body, JsonCalls | PythonCalls) else HERMES
    return [
        message.model_copy(update={"tool_calls": []}).joined(_written(message.tool_calls, syntax), "")
        if message.tool_calls
        else message
        for message in chat
    ]


def _written(calls: Sequence[ToolCall], syntax: CallSyntax) -> str:
    """The syntax's example, with these calls in place of its own."""
    example = syntax.example
    if isinstance(syntax.body, JsonCalls):
        before, after = example.partition("{")[0], example.rpartition("}")[2]
        key = "parameters" if '"parameters"' in example else "arguments"
        bodies = [_json({"name": call.name, key: shown_arguments(call)}) for call in calls]
    else:
        before, after = syntax.lead, example.rpartition(")")[2]
        bodies = [_as_python(call) for call in calls]
    if after.lstrip().startswith("]"):
        return before + ", ".join(bodies) + after
    return "\n".join(before + body + after for body in bodies)


def _as_python(call: ToolCall) -> str:
    arguments = ", ".join(f"{key}={_json(value)}" for key, value in shown_arguments(call).items())
    return f"{call.name}({arguments})"


def results_as_text(chat: Sequence[Message]) -> list[Message]:
    """The chat with each run of results as one turn of the user's."""
    plain: list[Message] = []
    for is_result, run in groupby(chat, lambda message: message.role == "tool"):
        if is_result:
            before = [plain.pop()] if plain and plain[-1].role == "user" else []
            plain.append(merged([*before, *map(result_as_text, run)], "\n"))
        else:
            plain += run
    return plain


def result_as_text(result: Message) -> Message:
    as_user = {"role": "user", "tool_call_id": None}
    if parts := result.parts:
        message = result.model_copy(update=as_user)
        # Only between two texts does a line break come by itself.
        after_start, before_end = ("" if isinstance(it, TextPart) else "\n" for it in (parts[0], parts[-1]))
        return message.with_parts([RESULT_START + after_start, *parts, before_end + RESULT_END])
    return result.model_copy(update=as_user | {"content": f"{RESULT_START}\n{result.content}\n{RESULT_END}"})


def merged(messages: Sequence[Message], separator: str) -> Message:
    """The first message, going on with the text and media of the others, in linear time."""
    first, *others = messages
    if not others:
        return first
    if any(message.parts for message in others):
        parts = [part for it in others for part in it.parts or [TextPart(type="text", text=it.content)]]
        return first.joined(Message.model_validate({"role": first.role, "parts": parts}), separator)
    return first.joined(separator.join(message.content for message in others), separator)


def call_grammar(tools: Sequence[ToolDefinition]) -> Grammar:
    """The grammar of one call, to one of these tools, with arguments that fit its schema."""
    definitions: dict[str, Any] = {}
    calls = []
    for number, tool in enumerate(tools):
        place = f"#/$defs/tool{number}"
        schema = {"type": "object", **_moved(tool.parameters, place)}
        for name in ("$schema", "$id"):
            schema.pop(name, None)
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            # Left open, a small model makes up arguments without end.
            schema.setdefault("additionalProperties", False)
        definitions[f"tool{number}"] = schema
        calls.append(_object(name={"type": "string", "enum": [tool.name]}, arguments={"$ref": place}))
    # TGI takes only a schema that has `properties` at its top.
    top = calls[0] if len(calls) == 1 else _object(function={"anyOf": calls})
    return Grammar.model_construct(type="json", value={**top, "$defs": definitions})


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _moved(schema: Any, place: str) -> Any:
    """The schema with its references pointing to where it now stands."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = place + target[1:]
    return moved


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
