"""Works out a syntax that no known one reads, from how a template renders a probe. No I/O.

What is found here is a guess. `detection` keeps it only if it reads the probe back.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from worker.prompting.formats import probes
from worker.prompting.formats.calls import (
    EXAMPLE_KEY,
    EXAMPLE_NAME,
    EXAMPLE_VALUE,
    Arguments,
    Body,
    CallSyntax,
    JsonCalls,
    PythonCalls,
    Tags,
)
from worker.prompting.formats.notation import TAG, pattern
from worker.prompting.formats.probes import shared_start
from worker.prompting.formats.responses import ThoughtSyntax
from worker.prompting.formats.values import read_json

NAME = "inferred"
_MIN_OPENING_CHARS = 4
_MAX_OPENING_CHARS = 200
_TAG = re.compile(TAG)
(_KEY, _VALUE), (_SECOND_KEY, _SECOND_VALUE) = probes.CALL.arguments.items()
_ARGUMENTS = re.compile(f"(.*?){_KEY}(.+?){_VALUE}(.+?){_SECOND_KEY}(.+?){_SECOND_VALUE}(.+)", re.DOTALL)


def infer_thought(turn: str, prompt: str, plain_turn: str) -> ThoughtSyntax | None:
    """The markup around the probe's thought, in a turn that the model writes after `prompt`."""
    before, found, after = turn.partition(probes.THOUGHT)
    before, closes = before.strip(), _TAG.match(after.lstrip())
    tags = _TAG.findall(before or prompt)
    if not (found and closes and tags and (before or prompt).endswith(tags[-1])):
        return None
    # A tag that any turn has is not enough. Then the words before it tell a thought from an answer.
    opens = before if tags[-1] in plain_turn and closes[0] not in plain_turn else tags[-1]
    is_ordinary = opens in plain_turn and closes[0] not in plain_turn.partition(probes.ANSWER)[0]
    return None if is_ordinary else ThoughtSyntax(name=NAME, opens=opens, closes=closes[0])


def with_answer_frame(thought: ThoughtSyntax, thinking: str, answering: str) -> ThoughtSyntax:
    """The syntax with whatever markup a model writes around its answer, going by a turn of each kind."""
    before, _, after = answering.partition(probes.ANSWER)
    answer = pattern(thought.closes).split(before)[-1].lstrip()
    between = pattern(thought.closes).split(thinking.partition(probes.ANSWER)[0], 1)[-1]
    if probes.THOUGHT not in thinking or not _TAG.search(answer) or not between.endswith(answer):
        return thought
    between = between.removesuffix(answer)
    skips = [text.strip() for text in (between, answer, *_TAG.findall(after)[:1]) if text.strip()]
    return replace(thought, after=between, answer=answer, skips=(*thought.skips, *skips))


def infer_calls(turn: str, plain_turn: str) -> Iterator[CallSyntax]:
    """Syntaxes that may read the probe's call in `turn`. The tags of `plain_turn` are no part of a call."""
    scaffolding = set(_TAG.findall(plain_turn))
    before = turn.partition(probes.CALL.name)[0]
    start = max((tag.end() for tag in _TAG.finditer(before) if tag[0] in scaffolding), default=0)
    turn = turn[start:].lstrip()
    for opens, body, rest in _readings(turn):
        closing = _TAG.search(rest)
        closes = (closing[0],) if closing and closing[0] not in scaffolding else ()
        ending = next((tag.start() for tag in _TAG.finditer(rest) if tag[0] in scaffolding), len(rest))
        example = turn[: len(turn) - len(rest) + ending].strip()
        opens = opens.strip().replace(probes.CALL.id, "{word}").replace(probes.CALL.name, "{word}")
        if _MIN_OPENING_CHARS <= len(opens.partition("{name}")[0]) <= _MAX_OPENING_CHARS:
            yield _with_section(CallSyntax(name=NAME, opens=(opens,), body=body, closes=closes), example)


def _readings(turn: str) -> Iterator[tuple[str, Body, str]]:
    """Each way to see the call: its opening, its kind of body, and the text after that body."""
    before, _, after = turn.rpartition(probes.CALL.name)
    for bracket in re.finditer(r"[\[{]", before):
        with suppress(ValueError):
            yield before[: bracket.start()], JsonCalls(), turn[read_json(turn, bracket.start())[1] :]
    if after.startswith("("):
        yield before.rstrip().removesuffix("["), PythonCalls(), after.partition(")")[2]
    if not (parts := _ARGUMENTS.fullmatch(after)):
        return
    to_key, to_value, to_second_key, to_second_value, rest = parts.groups()
    opens = f"{before}{{name}}"
    if "{" in to_key:
        head = to_key.rpartition("{")[0]
        for is_json in (True, False):
            yield opens + head, Arguments(is_json), rest.partition("}")[2]
    if value_end := shared_start(to_second_key, rest):
        before_key = to_second_key[len(value_end) :].strip()
        key = f"{before_key}{{key}}{_either(to_value, to_second_value).rstrip()}"
        body = Tags(key, value_end.strip(), is_padded=to_value.endswith("\n"))
        yield opens + to_key.rstrip().removesuffix(before_key), body, rest[len(value_end) :]


def _either(one: str, other: str) -> str:
    """A spelling of both texts, such as of a tag that says which type its value has."""
    start = os.path.commonprefix([one, other])  # noqa: RUF071
    end = os.path.commonprefix([one[len(start) :][::-1], other[len(start) :][::-1]])[::-1]  # noqa: RUF071
    return one if one == other else f"{start}...{end}"


def _with_section(syntax: CallSyntax, example: str) -> CallSyntax:
    """The syntax with its example, and with the shorter opening that a turn's second call may have."""
    [opens] = map(str, syntax.opens)
    shown = {probes.CALL.name: EXAMPLE_NAME, _KEY: EXAMPLE_KEY, _VALUE: EXAMPLE_VALUE, _SECOND_KEY: "number"}
    for word, replacement in shown.items():
        example = example.replace(str(word), replacement)
    first = _TAG.match(opens)
    section = (first[0],) if first and "{" not in first[0] else ()
    # An opening that begins with any word would hold back every word of an answer.
    whole = f"^{opens}" if opens.startswith("{word}") else opens
    starts = [found.start() for found in re.finditer("<", opens.partition("{name}")[0]) if found.start()]
    shorter = [opens[start:] for start in starts if not opens.startswith("<|", start) or start == starts[0]]
    return replace(syntax, example=example, section=section, opens=(whole, *shorter))
