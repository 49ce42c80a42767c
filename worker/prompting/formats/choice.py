"""Chooses a model's response format: the operator's, else the checkpoint's, else what its template shows."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from worker.errors import ConfigError
from worker.prompting.formats.checkpoint import from_response_template
from worker.prompting.formats.known import CALL_SYNTAXES, THOUGHT_SYNTAXES
from worker.prompting.formats.responses import ResponseFormat

# Each name sets one half of a format, and leaves the other as it was found.
_BY_NAME: dict[str, dict[str, Any]] = {
    **{name: {"calls": syntax} for name, syntax in CALL_SYNTAXES.items()},
    # A wrapper such as `<answer>` is plain text, unless the model's own template has it.
    **{name: {"thought": replace(syntax, wrapper=())} for name, syntax in THOUGHT_SYNTAXES.items()},
    "prompted": {"calls": None},
    "no-reasoning": {"thought": None},
}


def choose_format(detected: ResponseFormat, own: object, choice: str | None) -> tuple[ResponseFormat, str]:
    """The format, and where it comes from. `own` is the checkpoint's template. Raises `ConfigError`."""
    names = [name.strip() for name in choice.split(",")] if choice else []
    if choice and not all(name in _BY_NAME for name in names):
        return _completed(_loaded(_read(choice), repr(choice)), detected), "--response-template"
    format, origin = detected, "the chat template"
    changes = {half: syntax for name in names for half, syntax in _BY_NAME[name].items()}
    if own and len(changes) < 2:
        format, origin = _completed(_loaded(own, "the checkpoint's"), detected), "the checkpoint"
    return (replace(format, **changes), "--response-template") if changes else (format, origin)


def describe(format: ResponseFormat, origin: str) -> str:
    """A sentence for the log and for `doctor`."""
    reasoning = f"Reasoning is read as {format.thought.name}" if format.thought else "No reasoning is read"
    tools = format.calls.name if format.calls else "prompted, the worker's own format"
    return f"{reasoning}, and tool calls as {tools}, going by {origin}."


def _completed(format: ResponseFormat, detected: ResponseFormat) -> ResponseFormat:
    """A response template says only how to read. How to begin a call or an answer comes from the probes."""
    calls, thought = format.calls, format.thought
    if calls and detected.calls:
        calls = replace(calls, example=detected.calls.example)
    if thought and detected.thought:
        thought = replace(thought, after=detected.thought.after, answer=detected.thought.answer)
    # Without a field for them, a model's calls or thoughts would be shown as its answer.
    skips = (*format.skips, *(detected.thought.skips if thought and detected.thought else ()))
    return ResponseFormat(calls=calls or detected.calls, thought=thought or detected.thought, skips=skips)


def _read(path: str) -> object:
    try:
        return json.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        raise ConfigError(
            f"--response-template {path!r} is neither a readable JSON file nor a list of these names: "
            f"{', '.join(_BY_NAME)}."
        ) from None


def _loaded(template: object, whose: str) -> ResponseFormat:
    try:
        return from_response_template(template)
    except (ValueError, TypeError) as error:
        problem = f"Cannot use {whose} response template: {str(error).rstrip('.')}."
        raise ConfigError(f"{problem} Give another --response-template.") from None
