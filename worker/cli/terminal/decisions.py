"""Asks the user to approve a call, or to answer a tool's question."""

import json
from typing import Any

from pydantic import JsonValue

from worker._util.terminal_text import as_json, printable
from worker.cli.terminal.editor import Editor
from worker.cli.terminal.printing import say
from worker.client import Client
from worker.errors import CallNotFound, DecisionConflict, InvalidRequest, ReplyEnded
from worker.protocol import events as ev

_YES, _NO = ("y", "yes"), ("n", "no")


async def decide(client: Client, editor: Editor, request: ev.UserRequest) -> None:
    """Ask the user, and send the decision. Ctrl-D denies, and Ctrl-C raises `Interrupted`."""
    try:
        try:
            if isinstance(request, ev.ApprovalRequest):
                await _approve(client, editor, request)
            else:
                await _answer(client, editor, request)
        except EOFError:
            await client.deny(request.request_id, request.call_id, cursor=request.cursor)
    except (CallNotFound, DecisionConflict, ReplyEnded) as error:
        say(str(error), "red")  # It timed out, or was decided elsewhere, while we asked.


async def _approve(client: Client, editor: Editor, request: ev.ApprovalRequest) -> None:
    say(f"[approval] {request.call.name} {as_json(request.call.arguments)}", "bold")
    typed = ""
    while not typed:
        typed = (await editor.ask("Run it? y, n, or a reason not to: ")).strip()
    if typed.lower() in _YES:
        await client.approve(request.request_id, request.call_id, cursor=request.cursor)
    else:
        reason = "" if typed.lower() in _NO else typed
        await client.deny(request.request_id, request.call_id, reason, cursor=request.cursor)


async def _answer(client: Client, editor: Editor, request: ev.InputRequest) -> None:
    say(f"[question] {request.question}", "bold")
    say("Ctrl-D declines.")
    while True:
        answer = await _read_answer(editor, request.schema)
        try:
            return await client.answer(request.request_id, request.call_id, answer, cursor=request.cursor)
        except InvalidRequest as error:
            say(str(error), "red")


async def _read_answer(editor: Editor, schema: dict[str, Any]) -> JsonValue:
    """A line for each property of an object, of which empty ones are left out, or else a single line."""
    if "properties" not in schema:
        return parse_value(await editor.ask(_prompt("Answer", schema)), schema)
    answer: dict[str, JsonValue] = {}
    for name, described in schema["properties"].items():
        own = described if isinstance(described, dict) else {}
        typed = await editor.ask(_prompt(name, own))
        if typed.strip():
            answer[name] = parse_value(typed, own)
    return answer


def _prompt(name: str, schema: dict[str, Any]) -> str:
    hint = ", ".join(map(str, schema.get("enum", ()))) or " or ".join(_types(schema))
    return printable(f"{name} ({hint.replace('boolean', 'y or n')}): " if hint else f"{name}: ")


def parse_value(typed: str, schema: dict[str, Any]) -> JsonValue:
    """What the user means by a line. Text that does not fit stays text, for the schema's check to explain."""
    text, types = typed.strip(), _types(schema)
    if "string" in types or text in schema.get("enum", ()):
        return text
    if "boolean" in types and text.lower() in (*_YES, *_NO):
        return text.lower() in _YES
    try:
        value: JsonValue = json.loads(text)
    except ValueError:
        return text
    return value


def _types(schema: dict[str, Any]) -> list[str]:
    """The JSON types that a schema names, other than null."""
    named = schema.get("type", [])
    types = [named] if isinstance(named, str) else list(named)
    for choice in schema.get("anyOf", ()):
        types += _types(choice) if isinstance(choice, dict) else []
    return [name for name in types if name != "null"]
