"""A reply as a response object, and as the events that build it. No I/O.

The events are a pure function of a response's `Head` and its log, so every gateway numbers them alike.

A response cannot wait, so a reply that pauses for approvals is several: one for each *segment* between its
pauses. Each but the last is completed with the requests that were pending.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Self, assert_never

from pydantic_core import to_json

from worker.errors import ChatWorkerError, ContextOverflow, ReplyDiverged
from worker.gateway import errors
from worker.gateway.apis.openai.render import scored_token
from worker.gateway.apis.responses import ids
from worker.gateway.apis.responses.output import (
    ApprovalRequestOutput,
    FunctionCallOutput,
    McpCallOutput,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from worker.gateway.bodies import Json
from worker.gateway.history import public_id
from worker.gateway.view import Update, notices
from worker.protocol import (
    ApprovalRequest,
    ErrorResponse,
    Final,
    GeneratedTextResponse,
    PausedResponse,
    TokenResponse,
    Usage,
)
from worker.protocol.items import (
    CallItem,
    Delta,
    Ended,
    Item,
    ItemDone,
    ItemStarted,
    ReasoningItem,
    ResultItem,
    Retracted,
    TextItem,
)
from worker.protocol.state import ReplyState

UNKNOWN_PLUGIN = "worker"
"""The `server_label` of a tool whose plugin no worker has named."""
MAX_UNCOUNTED_HEAD_BYTES = 2**18
"""Above the instructions and tools of real agents, whose streams the budget is not to limit."""
_OPENAI_CODES = {ContextOverflow.code: "context_length_exceeded"}


@dataclass(frozen=True, kw_only=True)
class Head:
    """What is known of a response when it is created."""

    fields: Json
    """The fields of the response object that never change."""
    labels: dict[str, str]
    """The workers' tools that it may use, each with the name of its plugin."""
    spellings: dict[str, str]
    dropped_options: list[str]
    with_logprobs: bool = False
    turn: str | None = None
    """The id of the turn that has its input, if it is stored."""
    thread_bytes: int = 0
    """The size of that turn and of all before it."""
    segment: int = 0
    """How many of its reply's pauses come before it."""

    def of_segment(self, reply_id: str, segment: int) -> Self:
        """The head of a later response of the same reply, which runs on with the first request's options."""
        if not segment:
            return self
        previous = {"previous_response_id": ids.response_id(reply_id, segment - 1)}
        return replace(self, fields=self.fields | previous, segment=segment)

    @property
    def is_background(self) -> bool:
        return bool(self.fields["background"])

    def counted_bytes(self) -> int:
        """How much of the gateway's budget for bodies a reader takes for as long as it holds this."""
        size = len(to_json(self))
        return size if size > MAX_UNCOUNTED_HEAD_BYTES else 0


def response_object(head: Head, reply_id: str, outcome: Json, ended_at: float | None = None) -> Json:
    """The response, given the fields that change as it runs."""
    blank = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))
    if ended_at is not None and outcome["status"] == "completed":
        blank["completed_at"] = max(int(ended_at), head.fields["created_at"])
    about = {"id": ids.response_id(reply_id, head.segment), "object": "response"}
    return {**about, **head.fields, **blank, **outcome}


def render_error(failure: errors.Failure) -> tuple[int, Json]:
    """An error in OpenAI's shape. Clients know an overflow by OpenAI's code for it."""
    return errors.render_error(failure._replace(code=_OPENAI_CODES.get(failure.code, failure.code)))


class ResponseRenderer:
    """Folds one reply's updates into a response. Give `events` each of them, in order, from the first.

    The `output` is always that of the reply as it stands. When a worker retracts text, what replaces it is
    passed over for as long as it says the same. Where it differs, the old item is withdrawn: it ends as
    incomplete, and the response is sent again without it. With `append_only`, which is for a client that
    just joins the deltas, `ReplyDiverged` is raised instead.

    All segments are folded, and only the head's has events.
    """

    def __init__(self, head: Head, reply_id: str, *, append_only: bool = False) -> None:
        self.head, self.reply_id, self._wants_append_only = head, reply_id, append_only
        self.state = ReplyState(reply_id)
        self.has_begun = False
        self.final: Final | None = None
        self.failure: ChatWorkerError | None = None
        self.paused: list[Json] = []
        """The outcome of each segment that has ended in a pause."""
        self.timeout = 0.0
        """How long the latest pause can last."""
        self._names = count()
        self._begin_segment(Usage())

    @property
    def is_over(self) -> bool:
        """Whether the head's response has ended."""
        return self.final is not None or len(self.paused) > self.head.segment

    def _begin_segment(self, earlier: Usage) -> None:
        self._is_own = len(self.paused) == self.head.segment
        self._append_only = self._wants_append_only and self._is_own
        self._earlier_usage = earlier
        self._indexes = count()
        self._shown: dict[int, OutputItem] = {}
        """By the index of the reply's item."""
        self._retracted: list[MessageOutput] = []
        """The messages that the client has, and that the reply has yet to reach again."""
        self._matched = 0
        """How many bytes of the latest message the reply has."""
        self._logprobs: list[Json] = []
        """Of the tokens whose text is held back."""

    def opening(self) -> Iterator[Json]:
        """The events that come before those of any update."""
        if self.head.is_background:
            yield self._snapshot("response.created", "queued")
            yield self._snapshot("response.queued", "queued")
        else:
            yield self._snapshot("response.created", "in_progress")

    def events(self, update: Update) -> Iterator[Json]:
        """The events for an update. Once the response is over, `closing` gives the last."""
        self.state, is_own = update.state, self._is_own
        if is_own and not self.has_begun:
            self.has_begun = True
            yield self._snapshot("response.in_progress", "in_progress")
        for event in self._fold(update):
            if is_own:
                yield event

    def _fold(self, update: Update) -> Iterator[Json]:
        if isinstance(update.event, PausedResponse):
            yield from self._pause(update.event)
        if self.head.with_logprobs:
            self._note_logprobs(update)
        for change in update.changes:
            match change:
                case Delta(item=TextItem() as item):
                    yield from self._say(item, change.text)
                case Delta():
                    thought = self._shown[change.item.index]
                    assert isinstance(thought, ReasoningOutput)
                    yield thought.grow(change.text)
                case ItemStarted():
                    yield from self._start(change.item, update)
                case ItemDone():
                    yield from self._finish(change.item, update)
                case Retracted():
                    yield from self._retract(change.items)
                case Ended():
                    yield from self._end(change.final)
                case _:
                    assert_never(change)
        if isinstance(update.event, TokenResponse) and update.event.finish_reason:
            self._logprobs = []  # Those that are left spell a call or a stop sequence.

    def closing(self, ended_at: float | None) -> Iterator[Json]:
        """The events that end the stream of a response that is over, or has been given a `failure`."""
        response = response_object(self.head, self.reply_id, self.outcome(), ended_at)
        if self.failure is not None and response["status"] == "failed":
            error = self._error(self.failure)
            # The specification nests these fields, and OpenAI has them at the top.
            yield {**error, "type": "error", "error": error}
        # There is no event for a cancelled response.
        kind = "failed" if response["status"] == "cancelled" else response["status"]
        yield {"type": f"response.{kind}", "response": response}

    def outcome(self) -> Json:
        """The fields of the response object that change as it runs."""
        if self.head.segment < len(self.paused):
            return self.paused[self.head.segment]
        return self.latest_outcome()

    def latest_outcome(self) -> Json:
        """The outcome of the reply's latest segment."""
        final = self.final
        fields: Json = {"output": [item.json() for item in self._shown.values()]}
        if final is not None:
            fields["usage"] = _usage(final.usage, self._earlier_usage)
        if self.failure is not None:
            error = self._error(self.failure)
            return fields | {"status": "failed", "error": {name: error[name] for name in ("code", "message")}}
        if not isinstance(final, GeneratedTextResponse):
            return fields | {"status": "in_progress"}
        fields |= notices(final, dropped=self.head.dropped_options)
        if final.finish_reason == "length":
            return fields | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return fields | {"status": "cancelled" if final.finish_reason == "cancelled" else "completed"}

    def _snapshot(self, kind: str, status: str) -> Json:
        shown = self._shown.values() if self._is_own else ()
        outcome = {"status": status, "output": [item.json() for item in shown]}
        return {"type": kind, "response": response_object(self.head, self.reply_id, outcome)}

    def _error(self, error: ChatWorkerError) -> Json:
        details: Json = render_error(errors.describe(error, self.head.spellings))[1]["error"]
        return details

    def _note_logprobs(self, update: Update) -> None:
        event = update.event
        if isinstance(event, TokenResponse) and not (event.reasoning or event.in_thought):
            answer = (token for token in update.tokens if token.generated and token.spelling is None)
            self._logprobs += map(scored_token, answer)

    def _start(self, item: Item, update: Update) -> Iterator[Json]:
        match item:
            case TextItem() if self._retracted:
                self._shown[item.index] = message = self._retracted.pop(0)
                self._matched, message.logprobs = 0, []
            case TextItem():
                self._matched = 0
                yield from self._show(item, MessageOutput, "msg")
            case ReasoningItem():
                yield from self._show(item, ReasoningOutput, "rs")
            case CallItem():
                yield from self._withdraw()
                yield from self._call(item, update)
            case ResultItem():
                call = self._shown.get(self.state.calls[item.call_id].index)
                if isinstance(call, McpCallOutput):
                    call.result = item
                    yield from call.close("failed" if item.failed else "completed")
            case _:
                assert_never(item)

    def _show(self, item: Item, kind: type[OutputItem], prefix: str, **fields: object) -> Iterator[Json]:
        fields.setdefault("id", ids.item_id(prefix, self.reply_id, next(self._names)))
        self._shown[item.index] = shown = kind(index=next(self._indexes), **fields)  # type: ignore[arg-type]
        yield from shown.open()

    def _call(self, item: CallItem, update: Update) -> Iterator[Json]:
        """Show a call, unless it is a broken one that was not meant for the workers' tools."""
        call, labels = item.call, self.head.labels
        if item.for_caller:
            assert isinstance(update.event, GeneratedTextResponse)
            yield from self._show(
                item, FunctionCallOutput, "fc", call=call, call_id=public_id(update.event, call)
            )
            yield from self._shown[item.index].close("completed")
        elif item.refusal is None or call.name in labels or call.id in self.state.asked:
            own_id, label = ids.item_id("mcp", self.reply_id, call.id), labels.get(call.name, UNKNOWN_PLUGIN)
            request_id = ids.item_id("mcpr", self.reply_id, call.id) if call.id in self.state.asked else None
            yield from self._show(
                item, McpCallOutput, "mcp", id=own_id, call=call, label=label, approval_request_id=request_id
            )

    def _pause(self, event: PausedResponse) -> Iterator[Json]:
        """End the segment with all the approvals that are pending, and begin the next."""
        yield from self._withdraw()
        output = list(self._shown.values())
        for asked in self.state.pending:
            if isinstance(asked.request, ApprovalRequest):
                call = asked.request.call
                request = ApprovalRequestOutput(
                    id=ids.item_id("mcpr", self.reply_id, call.id),
                    index=next(self._indexes),
                    call=call,
                    label=self.head.labels.get(call.name, UNKNOWN_PLUGIN),
                )
                output.append(request)
                yield from request.open()
                yield from request.close("completed")
        outcome: Json = {"status": "completed", "output": [item.json() for item in output]}
        if dropped := self.head.dropped_options:
            outcome["dropped_options"] = sorted(dropped)
        self.paused.append(outcome | {"usage": _usage(event.usage, self._earlier_usage)})
        self.timeout = event.timeout
        self._begin_segment(event.usage)

    def _say(self, item: TextItem, text: str) -> Iterator[Json]:
        message = self._shown[item.index]
        assert isinstance(message, MessageOutput)
        logprobs, self._logprobs = self._logprobs, []
        message.logprobs += logprobs
        data = text.encode()
        had = message.utf8[self._matched : self._matched + len(data)]
        self._matched += len(data)
        if not data.startswith(had) or (len(had) < len(data) and not message.is_open):
            yield from self._replace(item)
        elif len(had) < len(data):
            yield message.grow(data[len(had) :].decode(), logprobs)

    def _finish(self, item: Item, update: Update) -> Iterator[Json]:
        if not isinstance(item, TextItem | ReasoningItem):
            return
        message = self._shown[item.index]
        if isinstance(message, MessageOutput) and self._matched < len(message.utf8):
            self._append_only &= not isinstance(update.event, ErrorResponse)  # That error says more.
            yield from self._replace(item)
        reason = getattr(update.event, "finish_reason", None)
        is_cut = reason in ("length", "cancelled") or isinstance(update.event, ErrorResponse)
        yield from self._shown[item.index].close("incomplete" if is_cut else "completed")

    def _retract(self, items: list[Item]) -> Iterator[Json]:
        shown = [self._shown.pop(item.index) for item in items if item.index in self._shown]
        self._retracted[:0] = [item for item in shown if isinstance(item, MessageOutput)]
        self._logprobs = []
        for item in shown:
            if not isinstance(item, MessageOutput):
                yield from item.close("incomplete")

    def _replace(self, item: TextItem | ReasoningItem) -> Iterator[Json]:
        """Withdraw the message that this item turned out not to be, and show the item's text so far."""
        old = self._shown.pop(item.index)
        assert isinstance(old, MessageOutput)
        logprobs, old.logprobs = old.logprobs, []
        self._retracted.insert(0, old)
        yield from self._withdraw()
        yield from self._show(item, MessageOutput, "msg")
        new = self._shown[item.index]
        assert isinstance(new, MessageOutput)
        new.logprobs = list(logprobs)
        yield new.grow(item.text, logprobs)

    def _withdraw(self) -> Iterator[Json]:
        """Take back the messages that the reply has not reached again, and now never will."""
        if not self._retracted:
            return
        if self._append_only:
            raise ReplyDiverged
        while self._retracted:
            yield from self._retracted.pop(0).close("incomplete")
        yield self._snapshot("response.in_progress", "in_progress")

    def _end(self, final: Final) -> Iterator[Json]:
        self._append_only &= not isinstance(final, ErrorResponse)
        yield from self._withdraw()
        for item in self._shown.values():
            yield from item.close("incomplete")
        self.final = final
        self.failure = errors.error_of(final) if isinstance(final, ErrorResponse) else None


def _usage(usage: Usage, earlier: Usage) -> Json:
    """What a reply has used beyond its `earlier` segments."""
    prompt = (usage.prompt_tokens or 0) - (earlier.prompt_tokens or 0)
    completion = usage.completion_tokens - earlier.completion_tokens
    cached = (usage.cached_tokens or 0) - (earlier.cached_tokens or 0)
    fields = {
        "input_tokens": prompt,
        "output_tokens": completion,
        "total_tokens": prompt + completion,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens - earlier.reasoning_tokens},
    }
    return fields | {"estimated": True} if usage.estimated else fields
