"""Compares what became of a reply with the undisturbed reply. No I/O."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from worker.protocol import (
    Event,
    Final,
    GeneratedTextResponse,
    ResetResponse,
    ToolCallResponse,
    ToolResultResponse,
)
from worker.protocol.items import ReasoningItem, Retracted
from worker.protocol.state import UNKNOWN_OUTCOME, ReplyState

FAILURES = ("lost", "duplicated", "differing", "hanging", "tool ran twice", "ran unapproved", "turned away")
OUTCOMES = (
    "identical",
    "thought again",
    "call of unknown outcome",
    "cancelled on request",
    "reset by a failover",
    "failed by a failover",
    *FAILURES,
)
ASKS_FIRST = "refund"
"""The tool that needs approval."""
ONLY_ONCE = ("order", ASKS_FIRST)
"""The tools that are not idempotent."""


class Call(NamedTuple):
    name: str
    arguments: dict
    result: str | None


@dataclass(frozen=True, kw_only=True)
class Expected:
    """An undisturbed reply."""

    tokens: Sequence[str]
    """The text that each generated token shows, which is none for reasoning and calls."""
    prompt_tokens: int
    thoughts: Sequence[Sequence[str]] = ()
    """For each pass, everything that the model may think in it."""
    calls: Sequence[Call] = ()


@dataclass(kw_only=True)
class Shown:
    """What a reader of the gateway holds when its stream has ended."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] | None = None
    """`None` on a route that does not show the workers' calls, and cannot take a thought back."""
    usage: tuple[int | None, int] | None = None
    error: str | None = None


@dataclass(kw_only=True)
class Evidence:
    """All that is known of one reply once it has ended."""

    read: list[Event] | Shown
    """What its reader got while it ran."""
    stored: list[Event]
    saved: Final
    """What the `finished` feed gave."""
    runs: Mapping[str, int] = field(default_factory=dict)
    """How often each tool really ran for it."""
    approved: bool = False
    """Its reader has sent an approval."""
    cancelled: bool = False
    met_failover: bool = False
    """Redis may then have lost the end of the log. That excuses a reset, an error and a second call."""


def judge(evidence: Evidence, expected: Expected) -> str:
    """One of `OUTCOMES`."""
    read, stored, final = evidence.read, evidence.stored, evidence.stored[-1]
    if evidence.runs.get(ASKS_FIRST) and not evidence.approved:
        return "ran unapproved"
    if ran_twice(evidence.runs) and not evidence.met_failover:
        return "tool ran twice"
    if sum(isinstance(event, Final) for event in stored) > 1:
        return "duplicated"
    has_failed = read.error if isinstance(read, Shown) else not isinstance(read[-1], GeneratedTextResponse)
    if has_failed or not isinstance(final, GeneratedTextResponse):
        return "failed by a failover" if evidence.met_failover else "lost"

    logs = [stored] if isinstance(read, Shown) else [stored, read]
    lost_text = any(map(_takes_back_more_than_thoughts, logs))
    if (lost_text and not evidence.met_failover) or evidence.saved != final:
        return "differing"
    was_cancelled = evidence.cancelled and final.finish_reason == "cancelled"
    for log in logs:
        if harm := _harm_in(log, final, expected, was_cancelled):
            return harm
    calls = _calls_of(ReplyState("", stored))
    if not _calls_are_right(calls, evidence, expected, was_cancelled):
        return "differing"
    if isinstance(read, Shown) and not _shows_the_same(read, evidence, calls):
        return "duplicated" if len(read.text) > len(final.text) else "differing"

    if lost_text:
        return "reset by a failover"
    if was_cancelled:
        return "cancelled on request"
    if any(call.result == UNKNOWN_OUTCOME for call in calls):
        return "call of unknown outcome"
    return "thought again" if _has_reset(stored) else "identical"


def ran_twice(runs: Mapping[str, int]) -> bool:
    return any(runs.get(name, 0) > 1 for name in ONLY_ONCE)


def _harm_in(
    log: list[Event], final: GeneratedTextResponse, expected: Expected, was_cancelled: bool
) -> str | None:
    """Compares the text, the reasoning and the usage of a log's events, and of its final."""
    state = ReplyState("", log)
    tokens = expected.tokens[: final.usage.completion_tokens] if was_cancelled else expected.tokens
    text = "".join(tokens)
    if len(state.text) > len(text) or state.tokens > len(tokens):
        return "duplicated"
    thoughts = ["".join(choice) for choice in itertools.product(*expected.thoughts)]
    is_right = (
        log[-1] == final
        and state.text == final.text == text
        and state.tokens == final.usage.completion_tokens == len(tokens)
        and state.reasoning == final.reasoning
        and _calls_of(state) == _calls_in_steps(final, state)
    )
    if was_cancelled:
        is_right &= any(thought.startswith(final.reasoning) for thought in thoughts)
    else:
        is_right &= final.reasoning in thoughts and final.usage.prompt_tokens == expected.prompt_tokens
    return None if is_right else "differing"


def _calls_are_right(calls: list[Call], evidence: Evidence, expected: Expected, was_cancelled: bool) -> bool:
    if len(calls) > len(expected.calls) or (len(calls) < len(expected.calls) and not was_cancelled):
        return False
    for call, right in zip(calls, expected.calls, strict=False):
        if call == right:
            if not (evidence.runs.get(call.name) or call.result.startswith("Error: ")):
                return False
        elif call == right._replace(result=UNKNOWN_OUTCOME):
            if call.name not in ONLY_ONCE or not _was_interrupted(evidence.stored, call.name):
                return False
        elif not (was_cancelled and call == right._replace(result=None)):
            return False
    return True


def _was_interrupted(log: list[Event], name: str) -> bool:
    """Whether a call and its result were written under different claims, whose number ends a cursor."""
    [begun] = [event for event in log if isinstance(event, ToolCallResponse) and event.call.name == name]
    [ended] = [e for e in log if isinstance(e, ToolResultResponse) and e.call_id == begun.call.id]
    return begun.cursor.rpartition("-")[2] != ended.cursor.rpartition("-")[2]


def _shows_the_same(shown: Shown, evidence: Evidence, calls: list[Call]) -> bool:
    """Whether a gateway's reader ended with what the log holds."""
    final = evidence.stored[-1]
    usage = (final.usage.prompt_tokens or 0, final.usage.completion_tokens)
    if (shown.text, shown.usage) != (final.text, usage):
        return False
    if shown.calls is not None:
        return (shown.reasoning, shown.calls) == (final.reasoning, calls)
    if not (_has_reset(evidence.stored) or evidence.met_failover):
        return shown.reasoning == final.reasoning
    # A thought that was given up stays in such a stream, before the one that stands.
    standing = [item for item in ReplyState("", evidence.stored).items if isinstance(item, ReasoningItem)]
    return all(item.text in shown.reasoning for item in standing)


def _takes_back_more_than_thoughts(log: list[Event]) -> bool:
    state = ReplyState("")
    for event in log:
        for change in state.apply(event):
            if isinstance(change, Retracted):
                kinds = {type(item) for item in change.items}
                if event.from_start or kinds != {ReasoningItem}:
                    return True
    return False


def _has_reset(log: list[Event]) -> bool:
    return any(isinstance(event, ResetResponse) for event in log)


def _calls_of(state: ReplyState) -> list[Call]:
    results = {call_id: result.content for call_id, result in state.results.items()}
    return [Call(item.call.name, item.call.arguments, results.get(key)) for key, item in state.calls.items()]


def _calls_in_steps(final: GeneratedTextResponse, state: ReplyState) -> list[Call]:
    """The calls by the final's own account. That makes up a result for a call that a cancel cut short."""
    results = {step.tool_call_id: step.content for step in final.steps if step.tool_call_id in state.results}
    calls = [call for step in final.steps for call in step.tool_calls]
    return [Call(call.name, call.arguments, results.get(call.id)) for call in calls]
