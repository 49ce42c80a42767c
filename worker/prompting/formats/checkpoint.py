"""Reads one of transformers' response templates, as a checkpoint or an operator brings it, as a format.

The template says where each field begins and ends, and transformers parses a call's body. Streaming is left
to our reader, which stays linear and finds a call's end even if a string in it holds the closing marker.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import regex

from worker.prompting.formats.calls import BareText, Call, CallSyntax, calls_in
from worker.prompting.formats.notation import TAG, Pattern, Spelling, plain
from worker.prompting.formats.responses import ResponseFormat, ThoughtSyntax
from worker.prompting.formats.values import read_json

_NAME = "response-template"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TYPED_CONTENT = ("json", "python-call-list")
_MAX_CLOSINGS_TRIED = 16


@dataclass(frozen=True, eq=False)
class _FieldBody:
    """A call's body, as the template's `tool_calls` field describes it."""

    field: Any

    def read(self, text: str, opening: "regex.Match[str]", closes: Pattern) -> tuple[list[Call], int]:
        from transformers.utils.chat_parsing.content_parsers import process_field

        for body_end, closing in self._possible_ends(text, opening.end(), closes):
            captures = opening.groupdict() | (closing.groupdict() if closing else {})
            body = text[opening.end() : body_end]
            try:
                value = process_field(body, self.field, captures)
            except (ValueError, KeyError):
                continue
            calls = [(name, self._untyped(arguments)) for name, arguments in calls_in(value)]
            return calls, closing.end() if closing else body_end
        raise ValueError("no call could be read")

    def _possible_ends(
        self, text: str, start: int, closes: Pattern
    ) -> Iterator[tuple[int, "regex.Match[str] | None"]]:
        for closing in islice(closes.finditer(text, start), _MAX_CLOSINGS_TRIED):
            yield closing.start(), closing
        yield len(text), None
        if self.field.content == "json":  # The closing may hold the end token, which some servers leave out.
            yield read_json(text, start)[1], None

    def _untyped(self, arguments: Any) -> Any:
        is_typed = self.field.content in _TYPED_CONTENT or "value_parser_by" in self.field.content_args
        if is_typed or not isinstance(arguments, dict):
            return arguments
        return {key: BareText(it) if isinstance(it, str) else it for key, it in arguments.items()}


def from_response_template(template: Any) -> ResponseFormat:
    """Raises `ValueError` for something that is no response template. Imports transformers, so it blocks."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields = dict(load_response_template(template).fields)
    thought = calls = None
    reasoning = next((fields.pop(name) for name in _REASONING_FIELDS if name in fields), None)
    if reasoning and reasoning.open_re and reasoning.close_re and (opens := _streamable(_opens(reasoning))):
        thought = ThoughtSyntax(name=_NAME, opens=opens, closes=_closes(reasoning))
    if (field := fields.pop("tool_calls", None)) and field.open_re:
        endings = (_closes(field),) if field.close_re else ()
        calls = CallSyntax(name=_NAME, opens=(_opens(field),), body=_FieldBody(field), closes=endings)
    skips = [_opens(field) for field in fields.values() if field.open_re]
    skips += [_closes(field) for field in fields.values() if field.close_re]
    return ResponseFormat(thought=thought, calls=calls, skips=tuple(skips))


def _streamable(opens: Spelling) -> "Spelling | None":
    """An opening that looks ahead for the thought's end cannot be streamed. Any tag before that has to do."""
    before, lookahead, _ = plain(opens).partition("(?=")
    return next(iter(re.findall(TAG, before)), None) if lookahead else opens


def _opens(field: Any) -> Spelling:
    return _spelling(field.open_literals, field.open_re)


def _closes(field: Any) -> Spelling:
    return _spelling(field.close_literals, field.close_re)


def _spelling(literals: list[str] | None, pattern: Pattern) -> Spelling:
    """One literal stays text, so that the worker can also write it."""
    return literals[0] if literals and len(literals) == 1 and literals[0].strip() else pattern
