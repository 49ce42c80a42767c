"""Scripted models that call tools."""

import json
import re


def call(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def pieces(text):
    """Small enough that every tag is split between tokens."""
    return re.findall(r".{1,7}", text, re.DOTALL)


def turns(*texts):
    """A model that writes its next text for each result in the prompt."""
    return lambda request: pieces(texts[min(request.inputs.count("\n</tool_response>"), len(texts) - 1)])
