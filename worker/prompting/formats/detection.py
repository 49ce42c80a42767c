"""Finds how a model spells its reasoning and its calls, from its chat template.

A probe thought and a probe call are rendered, and the syntax that reads them back is taken. So a fine-tune
or a later release works without being known by name.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from worker.prompting.formats import notation, probes
from worker.prompting.formats.calls import CallSyntax
from worker.prompting.formats.inference import infer_calls, infer_thought, with_answer_frame
from worker.prompting.formats.known import CALL_SYNTAXES, THOUGHT_SYNTAXES
from worker.prompting.formats.probes import Prober
from worker.prompting.formats.responses import ResponseFormat, ResponseReader, ThoughtSyntax
from worker.prompting.renderer import Renderer
from worker.prompting.sandbox import RenderError

_CALL_ID_FORMS = list(dict.fromkeys(syntax.call_id for syntax in CALL_SYNTAXES.values()))


def detect_input(renderer: Renderer) -> Renderer:
    """The renderer with which the template shows a user's words. Raises `RenderError` if there is none."""
    for content_parts, lists_no_tools in product((False, True), repeat=2):
        candidate = replace(renderer, content_parts=content_parts, lists_no_tools=lists_no_tools)
        if probes.QUESTION in Prober(candidate).render([probes.ASKING]):
            return candidate
    renderer.render([probes.ASKING])
    raise RenderError("it leaves out the user's message")


def detect_thought(prober: Prober, source: str, vocabulary: Collection[str]) -> ThoughtSyntax | None:
    """Many templates never show an old thought. Then a marker in their source or tokenizer has to tell."""
    turns = [it.model_copy(update={"reasoning": probes.THOUGHT}) for it in (probes.ANSWERING, probes.CALLING)]
    shown = [prober.after_question(turn, with_tool=True) for turn in turns]
    written = [prober.written_by_model(turn) for turn in turns]
    known, history = THOUGHT_SYNTAXES.values(), prober.after_question(probes.ANSWERING)
    candidates = [
        *(it for it in known for turn in shown if _encloses_thought(it, turn)),
        *(it for it in known if any(text in source for text in it.telltales)),
        *(infer_thought(turn, prober.generation_prompt, history) for turn in written),
        *(it for it in known if any(text in vocabulary for text in it.telltales)),
    ]
    if (thought := next(filter(None, candidates), None)) is None:
        return None
    thought = with_answer_frame(thought, written[0], prober.written_by_model(probes.ANSWERING))
    return replace(thought, wrapper=tuple(it for it in thought.wrapper if notation.plain(it) in source))


def detect_calls(
    renderer: Renderer, thought: ThoughtSyntax | None, vocabulary: Collection[str]
) -> tuple[CallSyntax | None, Renderer]:
    """The syntax of the model's calls, and the renderer that writes earlier calls in it."""
    probers = [
        Prober(replace(renderer, call_id=call_id, text_arguments=text_arguments, null_content=null_content))
        for call_id, text_arguments, null_content in product(_CALL_ID_FORMS, (False, True), (False, True))
    ]
    for candidates in (_known, infer_calls):
        for prober in probers:
            turn = prober.written_by_model(probes.CALLING)
            for syntax in candidates(turn, _plain_turn(prober)) if probes.CALL.name in turn else ():
                if _reads_call(syntax, thought, turn):
                    return syntax, replace(prober.renderer, call_id=syntax.call_id)
    return _hinted_at(probers[0], vocabulary), renderer


def _known(turn: str, plain_turn: str) -> Iterator[CallSyntax]:
    """The known syntaxes that begin in the turn, earliest first. A tag before one becomes its section's."""
    found = [(it, notation.pattern(*it.starts).search(turn)) for it in CALL_SYNTAXES.values()]
    starts = {syntax: start.start() for syntax, start in found if start}
    for syntax in sorted(starts, key=starts.__getitem__):
        if extra := [
            tag for tag in re.findall(notation.TAG, turn[: starts[syntax]]) if tag not in plain_turn
        ]:
            yield replace(syntax, section=(extra[0], *syntax.section))
        yield syntax


def _hinted_at(prober: Prober, vocabulary: Collection[str]) -> CallSyntax | None:
    """For a template that presents tools, and never shows a call. Its instructions or its tokens may tell."""
    instructions = prober.render([probes.ASKING], with_tool=True)
    if probes.TOOL.name not in instructions:
        return None
    tags = {it: notation.markers([*it.section, *it.opens, *it.in_body]) for it in CALL_SYNTAXES.values()}
    most_tags_first = sorted(tags, key=lambda syntax: -len(tags[syntax]))
    candidates = [
        *(it for it in most_tags_first if all(tag in instructions for tag in tags[it])),
        *(it for it in most_tags_first if any(text in instructions for text in it.telltales)),
        *(it for it in most_tags_first if all(tag in vocabulary for tag in tags[it])),
    ]
    return next(iter(candidates), None)


def _plain_turn(prober: Prober) -> str:
    return prober.after_question(probes.ANSWERING) + prober.generation_prompt


def _encloses_thought(thought: ThoughtSyntax, turn: str) -> bool:
    return bool(notation.pattern(f"{thought.opens} {probes.THOUGHT} {thought.closes}").search(turn))


def _reads_call(syntax: CallSyntax, thought: ThoughtSyntax | None, turn: str) -> bool:
    reader = ResponseReader(ResponseFormat(thought=thought, calls=syntax), tools=[probes.TOOL])
    reader.feed(turn, special=False)
    reader.finish()
    read = [(call.name, call.arguments) for call in reader.calls]
    return read == [(probes.CALL.name, json.dumps(probes.CALL.arguments))]
