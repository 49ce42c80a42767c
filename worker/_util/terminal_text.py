"""Keeps the text of models and tools from driving the terminal, or from misleading its reader."""

import json
import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HIDDEN_CHARACTERS = re.compile(r"[\x7f-\x9f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")
"""The controls that JSON leaves as they are, the marks that reorder text, and the invisible tags."""


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


def as_json(value: object) -> str:
    """JSON with hidden characters spelled out, so that the user approves what will really run."""
    text = json.dumps(value, ensure_ascii=False)
    return _HIDDEN_CHARACTERS.sub(lambda found: json.dumps(found[0]).strip('"'), text)
