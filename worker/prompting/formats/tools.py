"""Our own way to show tools to a model whose template has none, and the grammar of a call."""

import json
from collections.abc import Sequence
from typing import Any

from worker.prompting.escaping import MarkerEscaper
from worker.protocol import Grammar, Message, ToolDefinition

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
RESULT_START, RESULT_END = "<tool_response>", "</tool_response>"

RESPONSE_TEMPLATE: dict[str, Any] = {
    "start_anchor": "\0",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {"open": CALL_START, "close": CALL_END, "repeats": True, "content": "text"},
        # A small model may go on to make up the result.
        "made_up": {"open": RESULT_START, "close": RESULT_END, "repeats": True, "content": "text"},
    },
}
"""This format as a response template, for transformers' parser."""

_TAGS = MarkerEscaper((CALL_START, CALL_END, RESULT_START, RESULT_END))
_INSTRUCTIONS = f"""You can use these tools:
{{tools}}

To use one, write
{CALL_START}
{{{{"name": "the tool's name", "arguments": {{{{...}}}}}}}}
{CALL_END}
and stop. Its result will follow in {RESULT_START} tags. Once you know enough, answer in plain words."""
_AFTER_RESULTS = "Now answer my question in plain words, if this is enough."


def with_instructions(chat: Sequence[Message], text: str) -> list[Message]:
    """The chat with `text` at the end of its system prompt."""
    if chat[0].role == "system":
        return [chat[0].joined(text, "\n\n"), *chat[1:]]
    return [Message(role="system", content=text), *chat]


def has_calls(chat: Sequence[Message]) -> bool:
    return any(message.tool_calls or message.role == "tool" for message in chat)


def without_tool_roles(chat: Sequence[Message], tools: Sequence[ToolDefinition]) -> list[Message]:
    """The chat with tools, calls and results written out in system, assistant and user turns.

    With no tool on offer the calls are left out, since a small model would only repeat them.
    """
    if not tools and not has_calls(chat):
        return list(chat)
    plain: list[Message] = []
    for message in map(_TAGS.message, chat):
        if message.role == "tool":
            result = message.model_copy(update={"role": "user", "tool_call_id": None})
            result = result.map_text(lambda text: f"{RESULT_START}\n{text}\n{RESULT_END}")
            plain.append(plain.pop().joined(result, "\n") if plain and plain[-1].role == "user" else result)
        elif tools or message.content or not message.tool_calls:
            calls = [
                f"{CALL_START}\n{_json({'name': call.name, 'arguments': call.arguments})}\n{CALL_END}"
                for call in (message.tool_calls if tools else ())
            ]
            plain.append(message.model_copy(update={"tool_calls": []}).joined("\n".join(calls), ""))
    if not tools:
        return plain
    if chat[-1].role == "tool":
        plain[-1] = plain[-1].joined(_AFTER_RESULTS, "\n")
    listing = "\n".join(_json(_TAGS.tool(tool).model_dump(exclude={"strict"})) for tool in tools)
    return with_instructions(plain, _INSTRUCTIONS.format(tools=listing))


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
