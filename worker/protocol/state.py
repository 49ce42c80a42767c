"""Folds a reply's events into its items. No I/O.

Workers, gateways and the terminal all read a log through this one class, so they agree on what it means.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import assert_never

from worker.errors import ChatWorkerError
from worker.protocol import events as ev
from worker.protocol.items import (
    CallItem,
    Change,
    Delta,
    Ended,
    GrowingItem,
    Item,
    ItemDone,
    ItemStarted,
    ReasoningItem,
    ResultItem,
    Retracted,
    TextItem,
)
from worker.protocol.messages import IMAGE_NOTE, Message, ToolCall
from worker.protocol.values import storable

UNKNOWN_OUTCOME = "Error: the call was interrupted, and it is not known whether it took effect."
PASS_SEPARATOR = "\n\n"
"""A worker puts it between the texts of two passes that would run together."""


@dataclass(slots=True)
class _PassUsage:
    """What is known of one pass's tokens, besides how many it generated."""

    prompt: int | None = None
    estimated_prompt: int | None = None
    cached: int | None = None
    reasoning: int = 0


@dataclass(slots=True)
class Asked:
    """A request to the user, and what the log says of it."""

    number: int
    """Its place among the reply's requests, from 1."""
    request: ev.UserRequest
    decision: ev.DecisionResponse | None = None
    decided_after: int = 0
    """How many pauses came before the decision."""


class ReplyState:
    """What a reply's events add up to so far. Give `apply` each of them, in order, from the first.

    A reply is made in passes of the model: one, or more if it calls tools. What a finished pass made is
    settled. The items of the open pass are retracted if a worker has to make that pass again.
    """

    def __init__(self, reply_id: str, events: Iterable[ev.Event] = ()) -> None:
        self.id = reply_id
        self._next_index = 0
        self._clear()
        for event in events:
            self.apply(event)

    def _clear(self) -> None:
        self.items: list[Item] = []
        self.calls: dict[str, CallItem] = {}
        self.results: dict[str, ResultItem] = {}
        self.asked: dict[str, list[Asked]] = {}
        """The requests about each call, in order: its approval, if it needed one, and then its questions."""
        self.pauses = self._request_count = 0
        self.endings: list[ev.TokenResponse] = []
        """The event that ended each finished pass."""
        self.attempt: ev.AttemptStarted | None = None
        self.rewrite: ev.RewrittenPromptResponse | None = None
        self.prompt_scores: tuple[ev.ScoredToken, ...] = ()
        self.tokens = self.settled_tokens = self._settled_items = 0
        self._usages = [_PassUsage()]
        """For each pass, the open one included."""
        self._first_digest = ""
        """Of the prompt under which the open pass began."""
        self._prompt_changed = self._model_changed = False
        self._chars_to_resend = 0
        """How much settled text a reset took from readers of events, and the worker has yet to send again."""

    def apply(self, event: ev.Event) -> list[Change]:
        """Take the next event into account, and say how it changed the items."""
        match event:
            case ev.TokenResponse():
                return self._add_token(event)
            case ev.ReasoningResponse():
                return self._grow(ReasoningItem, event.text)
            case ev.ToolCallResponse():
                call = CallItem(call=event.call, after_passes=len(self.endings), refusal=event.refusal)
                self.calls[event.call.id] = call
                return self._add_whole(call)
            case ev.ToolResultResponse():
                result = ResultItem(
                    call_id=event.call_id, content=event.content, failed=event.failed, images=event.images
                )
                self.results[event.call_id] = result
                return self._add_whole(result)
            case ev.ResetResponse():
                return self._retract(event.from_start)
            case ev.GeneratedTextResponse() | ev.ErrorResponse():
                return self._end(event)
            case ev.AttemptStarted():
                if self.attempt and self.tokens:
                    self._model_changed |= not _has_same_model(self.attempt, event)
                self.attempt = event
                usage = self._usages[-1]
                usage.prompt = event.prompt_tokens or usage.prompt
                usage.estimated_prompt = event.estimated_prompt_tokens
                if self.tokens == self.settled_tokens:
                    self._first_digest = event.prompt_digest
            case ev.ApprovalRequest() | ev.InputRequest():
                self._request_count += 1
                self.asked.setdefault(event.call_id, []).append(Asked(self._request_count, event))
            case ev.DecisionResponse():
                if event.call_id in self.asked:  # A reader that began at a cursor may lack the request.
                    asked = self.asked[event.call_id][-1]
                    asked.decision, asked.decided_after = event, self.pauses
            case ev.PausedResponse():
                self.pauses += 1
            case ev.ProgressResponse() | ev.DataResponse():
                pass
            case ev.RewrittenPromptResponse():
                self.rewrite = event
            case ev.PromptTokensResponse():
                self.prompt_scores = event.tokens
            case _:
                assert_never(event)
        return []

    @property
    def text(self) -> str:
        """The answer so far, which is the text of the token events since the last reset."""
        text = _joined(self.items, TextItem)
        return text[: len(text) - self._chars_to_resend]

    @property
    def reasoning(self) -> str:
        return _joined(self.items, ReasoningItem)

    @property
    def pending(self) -> list[Asked]:
        """The requests for which the log has no decision."""
        return [asked[-1] for asked in self.asked.values() if asked[-1].decision is None]

    @property
    def open_text(self) -> str:
        """The answer's text from the open pass, which a reset would take back."""
        return _joined(self.items[self._settled_items :], TextItem)

    @property
    def text_to_resend(self) -> str:
        """The settled text that a worker owes to readers after a reset."""
        return _joined(self.items, TextItem) if self._chars_to_resend else ""

    @property
    def usage(self) -> ev.Usage:
        passes = self._usages
        return ev.Usage(
            _total(usage.prompt or usage.estimated_prompt for usage in passes),
            self.tokens,
            cached_tokens=_total(usage.cached for usage in passes),
            reasoning_tokens=min(sum(usage.reasoning for usage in passes), self.tokens),
            estimated=any(usage.estimated_prompt and not usage.prompt for usage in passes),
        )

    def turns(self, tool_calls: Sequence[ToolCall] = (), *, with_images: bool = False) -> list[Message]:
        """The reply as messages: each round of calls with its results, and then the assistant's last turn.

        `tool_calls` are the calls to the caller's own tools, which end that last turn. A result has a note
        in place of each image, except `with_images`.
        """
        rounds: dict[int, tuple[list[Item], list[ToolCall]]] = {}
        before: list[Item] = []
        for item in self.items:
            if not isinstance(item, CallItem):
                before.append(item)
            elif not item.for_caller:
                rounds.setdefault(item.after_passes, (before, []))[1].append(item.call)
                before = []
        messages = []
        for passes, (items, logged) in rounds.items():
            calls = self._in_written_order(logged, is_latest=passes == len(self.endings))
            messages.append(self._turn(items, calls, passes))
            messages += [self._result(call, with_images) for call in calls]
        # The last pass's server data goes with one turn only, and that may have been a round's.
        last_pass = 0 if len(self.endings) in rounds else len(self.endings)
        return [*messages, self._turn(before, tool_calls, last_pass)]

    def success(self, reason: ev.FinishReason, calls: Sequence[ToolCall] = ()) -> ev.GeneratedTextResponse:
        """The final event for a reply that ends here, with these calls to the caller's tools."""
        *steps, last = self.turns(calls)
        is_parted = bool(steps) and last.content.startswith(PASS_SEPARATOR)
        if is_parted:
            last = last.map_text(lambda text: text.removeprefix(PASS_SEPARATOR))
        return ev.GeneratedTextResponse(
            request_id=self.id,
            text=self.text,
            finish_reason=reason,
            stop_sequence=self.endings[-1].stop_sequence if self.endings else None,
            usage=self.usage,
            seed=self.attempt.seed if self.attempt else None,
            dropped_options=self.attempt.dropped_options if self.attempt else (),
            reasoning=self.reasoning,
            tool_calls=tuple(calls),
            steps=tuple(steps),
            last_turn=last if last.reasoning or last.server_data or is_parted else None,
            dropped_messages=self.attempt.dropped_messages if self.attempt else 0,
            model_changed=self._model_changed,
            prompt_changed=self._prompt_changed or self._open_prompt_changed,
        )

    def failure(self, error: ChatWorkerError) -> ev.ErrorResponse:
        """The final event for a reply that fails here."""
        field = error.field if isinstance(error.field, str) else None  # A plugin's error may have its own.
        return ev.ErrorResponse(
            request_id=self.id,
            text=self.text,
            error=storable(str(error)),
            code=error.code,
            retryable=error.retryable,
            field=field and storable(field),
            usage=self.usage,
            seed=self.attempt.seed if self.attempt else None,
        )

    @property
    def _open_prompt_changed(self) -> bool:
        latest = self.attempt.prompt_digest if self.attempt else ""
        return bool(self._first_digest and latest) and latest != self._first_digest

    def _in_written_order(self, logged: list[ToolCall], *, is_latest: bool) -> list[ToolCall]:
        """A round's calls as the model wrote them. One that waited for approval was logged late.

        In the latest round, others may be waiting still. They are left out, but they count as places.
        """
        places = {
            call_id: first.request.position
            for call_id, (first, *_) in self.asked.items()
            if isinstance(first.request, ev.ApprovalRequest)
        }
        waiting = [place for call_id, place in places.items() if is_latest and call_id not in self.calls]
        calls = [call for call in logged if call.id not in places]
        for call in sorted((call for call in logged if call.id in places), key=lambda call: places[call.id]):
            calls.insert(places[call.id] - sum(place < places[call.id] for place in waiting), call)
        return calls

    def _turn(self, items: Sequence[Item], calls: Sequence[ToolCall], passes: int) -> Message:
        """One turn of the assistant. Only one with calls keeps its reasoning, since models drop the rest."""
        return Message(
            role="assistant",
            content=_joined(items, TextItem),
            tool_calls=list(calls),
            reasoning=_joined(items, ReasoningItem) if calls else "",
            server_data=(self.endings[passes - 1].server_data or {}) if passes else {},
        )

    def _result(self, call: ToolCall, with_images: bool) -> Message:
        result = self.results.get(call.id)
        message = Message(
            role="tool", content=result.content if result else UNKNOWN_OUTCOME, tool_call_id=call.id
        )
        if result is None or not result.images:
            return message
        if with_images:
            return message.with_parts([result.content, *result.images])
        return message.with_parts(filter(None, [result.content, *[IMAGE_NOTE] * len(result.images)]))

    def _add_token(self, event: ev.TokenResponse) -> list[Change]:
        self.tokens += event.generated + event.unseen_tokens
        if event.reasoning or event.in_thought:
            self._usages[-1].reasoning += 1
        text = event.text
        if owed := self._chars_to_resend:
            text, self._chars_to_resend = text[owed:], max(owed - len(text), 0)
        changes = self._grow(TextItem, text)
        if event.finish_reason:
            changes += self._close_item()
            self.endings.append(event)
            self._settle_usage(event)
            self._prompt_changed |= self._open_prompt_changed
            self.settled_tokens, self._settled_items, self._first_digest = self.tokens, len(self.items), ""
        return changes

    def _settle_usage(self, ending: ev.TokenResponse) -> None:
        """Take the server's counts for the pass that has ended, and begin those of the next."""
        usage = self._usages[-1]
        usage.prompt = ending.prompt_tokens or usage.prompt
        # After a continuation, a server has cached the reply so far too, and counts only the new reasoning.
        if ending.cached_tokens is not None:
            usage.cached = min(ending.cached_tokens, usage.prompt or usage.estimated_prompt or 0)
        usage.reasoning = max(usage.reasoning, ending.reasoning_tokens or 0)
        self._usages.append(_PassUsage())

    def _grow(self, kind: type[TextItem | ReasoningItem], text: str) -> list[Change]:
        if not text:
            return []
        changes: list[Change] = []
        item = self.items[-1] if self.items else None
        if not isinstance(item, kind) or item.done:
            item = kind()
            changes = self._start(item)
        item.utf8 += text.encode()
        changes.append(Delta(item, text))
        return changes

    def _start(self, item: Item) -> list[Change]:
        changes = self._close_item()
        item.index, self._next_index = self._next_index, self._next_index + 1
        self.items.append(item)
        return [*changes, ItemStarted(item)]

    def _close_item(self) -> list[Change]:
        """Mark the last item as done. It is the only one that can still be growing."""
        if not self.items or self.items[-1].done:
            return []
        self.items[-1].done = True
        return [ItemDone(self.items[-1])]

    def _add_whole(self, item: CallItem | ResultItem) -> list[Change]:
        changes = self._start(item) + self._close_item()
        self._settled_items = len(self.items)
        return changes

    def _retract(self, from_start: bool) -> list[Change]:
        kept = 0 if from_start else self._settled_items
        retracted = self.items[kept:]
        del self.items[kept:]
        if from_start:
            self._clear()
        self.tokens, self._usages[-1].reasoning = self.settled_tokens, 0
        self._first_digest = self.attempt.prompt_digest if self.attempt else ""
        self._chars_to_resend = len(_joined(self.items, TextItem))
        return [Retracted(retracted)]

    def _end(self, final: ev.Final) -> list[Change]:
        changes = self._close_item()
        for call in final.tool_calls if isinstance(final, ev.GeneratedTextResponse) else ():
            changes += self._add_whole(CallItem(call=call, after_passes=len(self.endings), for_caller=True))
        return [*changes, Ended(final)]


def _has_same_model(one: ev.AttemptStarted, other: ev.AttemptStarted) -> bool:
    """Whether two attempts ran on one model. Those of the first release have only the fingerprint."""
    names = {one.model, other.model} - {None}
    return one.fingerprint == other.fingerprint and len(names) < 2


def _joined(items: Iterable[Item], kind: type[GrowingItem]) -> str:
    return "".join(item.text for item in items if isinstance(item, kind))


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
