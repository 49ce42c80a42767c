"""What holds for TGI on both of its APIs, the native one and OpenAI's."""

from typing import Any

from worker.backends.remote.errors import COMMON_WORDING
from worker.backends.remote.values import Json
from worker.protocol import Grammar

TGI_WORDING = (
    *COMMON_WORDING,
    # Its OpenAI routes put the status 422 on every failure, so only the words tell them apart.
    r"(?-i:^(?P<refusal>Input validation|Template|Missing|Tool))",
    r"(?P<overflow>`inputs`.*tokens)",
    r"must be <= (?P<context>\d{1,9})\. Given: (?P<prompt>\d{1,9}) `inputs`",
)

MAX_GRAMMAR_TOKENS = 1024
"""From 3.0, TGI goes on past this many tokens in a new request, in which a grammar would start over."""

_VISION_TASKS = ("image-text-to-text", "image-to-text", "visual-question-answering", "any-to-any")
_JSON_MODE_DEPTH = 3
_STRING = r'"([^"\\\x00-\x1F]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_SCALAR = rf"{_STRING}|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null"


def tgi_grammar(grammar: Grammar) -> dict[str, object]:
    """The grammar as TGI takes it. A schema needs `properties` there, so "any object" becomes a regex."""
    if grammar.value == {"type": "object"}:
        return {"type": "regex", "value": _object_pattern(_JSON_MODE_DEPTH)}
    return {"type": grammar.type, "value": grammar.value}


def _object_pattern(depth: int) -> str:
    member = f"{_STRING}: ?({_value_pattern(depth - 1)})"
    return rf"\{{({member}(, ?{member})*)?\}}"


def _value_pattern(depth: int) -> str:
    if not depth:
        return _SCALAR
    item = f"({_value_pattern(depth - 1)})"
    return rf"{_SCALAR}|{_object_pattern(depth)}|\[({item}(, ?{item})*)?\]"


def within_tgi_range(mass: float) -> float:
    """TGI reads a probability mass as a 32-bit float, and refuses one that rounds to 0 or 1."""
    return min(max(mass, 1e-30), 0.9999999)


def tgi_media(info: Json) -> frozenset[str]:
    """What TGI takes besides text, by the task of its model on the hub. A model from a folder has none."""
    return frozenset({"image"} if info.get("model_pipeline_tag") in _VISION_TASKS else ())


def without_image_links(value: Any) -> Any:
    """A text, or a JSON value, in which TGI finds no image to fetch.

    With a vision model it downloads whatever URL stands in `![](...)`, anywhere in the prompt, and it does
    not always say that it has such a model. An invisible character between the brackets prevents that.
    """
    match value:
        case str():
            return value.replace("![](", "![\u200b](")
        case list():
            return [without_image_links(item) for item in value]
        case dict():
            return {without_image_links(key): without_image_links(item) for key, item in value.items()}
    return value
