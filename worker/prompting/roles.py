"""Rewrites a chat, as little as it can, until a template shows all of it. No I/O.

Templates refuse or silently drop much that OpenAI's API accepts: a second system message, two user turns in
a row, two calls in a turn, text beside a call. Which they drop can depend on the rest of the chat. So a
stand-in of the same shape is rendered, with a word of its own in each message, and those words are counted.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

from worker.prompting.formats import tools as tool_format
from worker.prompting.formats.calls import CallSyntax
from worker.prompting.formats.probes import Prober
from worker.prompting.formats.tools import merged
from worker.protocol import Message, ToolCall

Repair = Callable[[Sequence[Message]], list[Message]]

_USER_FILLER = Message(role="user", content="Continue.")
_ASSISTANT_FILLER = Message(role="assistant", content="Noted.")
_NO_RESULT = "There is no result."
_MAX_REMEMBERED_MESSAGES = 512
_TWO_EXCHANGES = ["user", "assistant", "user", "assistant", "user"]
_WORD = re.compile(r"Zq\d+x\d*")


class _Shape(NamedTuple):
    """All about a message that decides whether a template takes it."""

    role: str
    has_text: bool
    has_reasoning: bool
    call_ids: tuple[int, ...]
    answers: int


class RoleRepairer:
    """Finds and makes the repairs that one template needs. `syntax` is how its model spells calls."""

    def __init__(self, prober: Prober, syntax: CallSyntax | None) -> None:
        self._prober = prober
        calls_as_text = partial(tool_format.calls_as_text, syntax=syntax)
        self._fallbacks: list[list[Repair]] = [
            [],
            [calls_as_text],
            [calls_as_text, tool_format.results_as_text],
            [calls_as_text, tool_format.results_as_text, _as_transcript],
        ]
        self._remembered_plan = lru_cache(256)(self._plan)

    def repaired(self, chat: Sequence[Message], *, has_tools: bool) -> list[Message]:
        """The chat in a form that the template shows whole, if there is one. Blocks."""
        chat = _order_results(chat)
        shapes = _shapes(_sample(chat))
        plan = self._remembered_plan if len(shapes) <= _MAX_REMEMBERED_MESSAGES else self._plan
        return _apply(plan(shapes, has_tools), chat)

    def _plan(self, shapes: tuple[_Shape, ...], has_tools: bool) -> list[Repair]:
        chat = [_stand_in(index, shape) for index, shape in enumerate(shapes)]
        words = {message.content for message in chat if message.content}
        words |= {call.name for message in chat for call in message.tool_calls}
        verdicts: list[tuple[list[Message], bool]] = []

        def works(repairs: list[Repair]) -> bool:
            repaired = _apply(repairs, chat)
            for earlier, verdict in verdicts:  # Most repairs leave a given chat as it is.
                if earlier == repaired:
                    return verdict
            text = self._prober.render(repaired, with_tool=has_tools)
            # After a result, some models go on in the turn that made the call.
            follows_result = any(message.role == "tool" for message in repaired[-1:])
            is_ready = follows_result or text.rstrip().endswith(self._prober.generation_prompt)
            verdicts.append((repaired, is_ready and words <= set(_WORD.findall(text))))
            return verdicts[-1][1]

        if works([]):
            return []
        for fallback in self._fallbacks:
            if works(repairs := [*_CALL_REPAIRS, *fallback, *_TURN_REPAIRS]):
                break
        for repair in _MOST_INTRUSIVE_FIRST:
            if works(fewer := [other for other in repairs if other is not repair]):
                repairs = fewer
        return repairs


def _apply(repairs: Sequence[Repair], chat: Sequence[Message]) -> list[Message]:
    for repair in repairs:
        chat = repair(chat)
    return list(chat)


def _sample(chat: Sequence[Message]) -> list[Message]:
    """The chat without the plain exchanges in its middle, of which a few tell as much as a thousand."""
    sample: list[Message] = []
    for message in chat:
        sample.append(message)
        if [it.role for it in sample[-5:]] == _TWO_EXCHANGES and all(map(_is_plain, sample[-5:])):
            del sample[-3:-1]
    return sample


def _is_plain(message: Message) -> bool:
    return bool(message.content) and not message.tool_calls


def _shapes(chat: Sequence[Message]) -> tuple[_Shape, ...]:
    numbers: dict[str | None, int] = {}
    return tuple(
        _Shape(
            role=message.role,
            has_text=bool(message.content) or message.role != "assistant",
            has_reasoning=bool(message.reasoning),
            call_ids=tuple(numbers.setdefault(call.id, len(numbers)) for call in message.tool_calls),
            answers=numbers.get(message.tool_call_id, -1),
        )
        for message in chat
    )


def _stand_in(index: int, shape: _Shape) -> Message:
    calls = [ToolCall(id=str(number), name=f"Zq{index}x{number}") for number in shape.call_ids]
    return Message.model_validate(
        {
            "role": shape.role,
            "content": f"Zq{index}x" if shape.has_text else "",
            "reasoning": "Hm." if shape.has_reasoning else "",
            "tool_calls": calls,
            "tool_call_id": str(shape.answers) if shape.role == "tool" else None,
        }
    )


def _order_results(chat: Sequence[Message]) -> list[Message]:
    """Results in a row take the order of their calls, since most templates show no id to match them by."""
    ordered: list[Message] = []
    for is_result, run in groupby(chat, lambda message: message.role == "tool"):
        calls = ordered[-1].tool_calls if ordered else []
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda it: places.get(it.tool_call_id, len(calls)) if is_result else 0)
    return ordered


def pair_results(chat: Sequence[Message]) -> list[Message]:
    """Each call's result comes right after its turn, in order. A result without a call becomes text."""
    paired: list[Message] = []
    places: dict[str | None, int] = {}
    for message in chat:
        if message.role == "tool" and message.tool_call_id in places:
            paired[places.pop(message.tool_call_id)] = message
            continue
        paired.append(tool_format.result_as_text(message) if message.role == "tool" else message)
        for call in message.tool_calls:
            places[call.id] = len(paired)
            paired.append(Message(role="tool", content=_NO_RESULT, tool_call_id=call.id))
    return paired


def _one_call_a_turn(chat: Sequence[Message]) -> list[Message]:
    """Each call after a turn's first gets a turn of its own, before its result."""
    single: list[Message] = []
    waiting: dict[str | None, ToolCall] = {}
    for message in pair_results(chat):
        if message.role == "tool" and (call := waiting.pop(message.tool_call_id, None)):
            single.append(Message(role="assistant", content="", tool_calls=[call]))
        waiting |= {call.id: call for call in message.tool_calls[1:]}
        single.append(message.model_copy(update={"tool_calls": message.tool_calls[:1]}))
    return single


def _text_before_calls(chat: Sequence[Message]) -> list[Message]:
    """The text beside a turn's calls gets a turn of its own."""
    apart: list[Message] = []
    for message in chat:
        if message.content and message.tool_calls:
            apart.append(message.model_copy(update={"tool_calls": [], "reasoning": ""}))
            apart.append(message.model_copy(update={"content": "", "parts": []}))
        else:
            apart.append(message)
    return apart


def join_system(chat: Sequence[Message]) -> list[Message]:
    """System messages in a row become one."""
    runs = groupby(chat, lambda message: message.role == "system")
    return [it for is_system, run in runs for it in ([merged(list(run), "\n\n")] if is_system else run)]


def no_system(chat: Sequence[Message]) -> list[Message]:
    return _system_as_user(chat, 0)


def no_later_system(chat: Sequence[Message]) -> list[Message]:
    return _system_as_user(chat, 1)


def _system_as_user(chat: Sequence[Message], start: int) -> list[Message]:
    """Each system message from `start` on becomes part of the user's turn beside it."""
    rewritten = list(chat[:start])
    for is_input, group in groupby(chat[start:], lambda message: message.role in ("system", "user")):
        run = list(group)
        if is_input and any(message.role == "system" for message in run):
            run = [merged(run, "\n\n").model_copy(update={"role": "user"})]
        rewritten += run
    return rewritten


def alternate(chat: Sequence[Message]) -> list[Message]:
    """The user begins, and user and assistant take turns. A turn that is missing is filled in."""
    spoken = [it for it in chat if it.role != "assistant" or it.content or it.parts or it.tool_calls]
    turns: list[Message] = []
    last = "assistant"
    for role, group in groupby(spoken, lambda it: "calls" if it.tool_calls else it.role):
        run = list(group)
        if role in ("assistant", "calls") and last == "assistant":
            turns.append(_USER_FILLER)
        elif role == "user" and last in ("calls", "tool"):
            turns.append(_ASSISTANT_FILLER)
        turns += [merged(run, "\n\n")] if role in ("user", "assistant") else run
        last = last if role == "system" else role
    return turns


def end_with_input(chat: Sequence[Message]) -> list[Message]:
    return list(chat) if chat and chat[-1].role in ("user", "tool") else [*chat, _USER_FILLER]


def _as_transcript(chat: Sequence[Message]) -> list[Message]:
    """The whole chat in one message, for a template that shows no more."""
    lines = [f"{message.role}: {message.content}" for message in chat]
    return [Message(role="user", content="\n\n".join(lines))]


_CALL_REPAIRS: list[Repair] = [pair_results, _one_call_a_turn, _text_before_calls]
_TURN_REPAIRS: list[Repair] = [join_system, no_later_system, no_system, alternate, end_with_input]
_MOST_INTRUSIVE_FIRST: list[Repair] = [
    *(no_system, no_later_system, _text_before_calls, _one_call_a_turn),
    *(pair_results, end_with_input, alternate, join_system),
]
