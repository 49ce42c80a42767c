"""A reply as renderers see it: event by event, as a stream that can only grow, or whole. No I/O."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import assert_never, cast

from typing_extensions import TypedDict

from worker.errors import ContentFiltered, ReplyDiverged, ReplyFailed, UnsupportedOption
from worker.protocol import (
    OPTION_NAMES,
    ErrorResponse,
    Event,
    GeneratedTextResponse,
    ResetResponse,
    ScoredToken,
    TokenResponse,
)
from worker.protocol.events import FinishReason
from worker.protocol.items import (
    Change,
    Delta,
    Ended,
    ItemDone,
    ItemStarted,
    ReasoningItem,
    Retracted,
    TextItem,
)
from worker.protocol.state import ReplyState

MIN_LOGPROB = -9999.0
_BLANK_STATE = ReplyState("")


@dataclass(slots=True)
class ShownToken:
    """A token as a caller may see it."""

    text: str
    logprob: float | None = None
    id: int = -1
    top: tuple[ScoredToken, ...] = ()
    spelling: str | None = None
    """How a special token is written. Such a token adds no text."""
    generated: bool = True
    """False for text that was held back, and belongs to earlier tokens."""


@dataclass(slots=True)
class Update:
    """One event of a reply, with what it means."""

    event: Event
    changes: list[Change]
    tokens: list[ShownToken]
    """What the event adds to the reply's tokens. Text that a worker resends after a reset adds none."""
    state: ReplyState
    """The reply up to and including this event."""


class ReplyReader:
    """Turns one reply's events into updates. Give `read` each of them, in order.

    A token's id and top tokens spell out its own text. Where other text is shown in its place, a hook may
    have redacted it, so they are left out.

    With `events_only`, an update has no changes and a blank state. Nothing then grows with the reply.
    """

    def __init__(self, reply_id: str, *, events_only: bool = False) -> None:
        self._state = _BLANK_STATE if events_only else ReplyState(reply_id)
        self._shows_own_text = False

    def read(self, event: Event) -> Update:
        changes = [] if self._state is _BLANK_STATE else self._state.apply(event)
        tokens = self._tokens(event, changes) if isinstance(event, TokenResponse) else []
        return Update(event, changes, tokens, self._state)

    def _tokens(self, event: TokenResponse, changes: list[Change]) -> list[ShownToken]:
        text = ""
        for change in changes:
            if isinstance(change, Delta):
                text = change.text
        if event.special or not event.generated:
            tokens = [ShownToken(text=text, generated=False)] if text else []
            if event.generated:
                special = ShownToken(text="", logprob=event.log_prob, id=event.token_id, top=event.top_tokens)
                special.spelling = event.text if event.raw_text is None else event.raw_text
                tokens.append(special)
            return tokens
        # Part of a character has no text to compare, so it is treated as the token before it was.
        if event.raw_text is not None or event.text:
            self._shows_own_text = event.raw_text is None
        if self._shows_own_text:
            return [ShownToken(text, event.log_prob, event.token_id, event.top_tokens)]
        return [ShownToken(text, event.log_prob)]


class AppendOnly:
    """Follows one reply for a client that cannot take back what it was sent.

    When answer text is retracted, the text that replaces it is passed over for as long as it says the same.
    Retracted reasoning stays with the client, and a blank line parts it from the next thought.
    """

    def __init__(self) -> None:
        self._ahead = ""
        """The answer text that the client has, and that the reply has yet to reach again."""
        self._before_thought = ""

    def additions(self, update: Update) -> tuple[str, list[ShownToken]]:
        """The reasoning and the tokens to send. Raises `ReplyDiverged`, or the error that ended the reply."""
        _raise_failure(update)
        if update.tokens and not self._ahead:  # Most updates are a token, which retracts nothing.
            return "", update.tokens
        thought = ""
        for change in update.changes:
            match change:
                case Delta(item=ReasoningItem()):
                    thought, self._before_thought = self._before_thought + change.text, ""
                case Retracted():
                    retracted = "".join(item.text for item in change.items if isinstance(item, TextItem))
                    self._ahead = retracted + self._ahead
                    if any(isinstance(item, ReasoningItem) for item in change.items):
                        self._before_thought = "\n\n"
                case Ended():
                    if self._ahead:
                        raise ReplyDiverged
                case Delta() | ItemStarted() | ItemDone():
                    pass  # The answer's text is in the update's tokens.
                case _:
                    assert_never(change)
        return thought, list(self._unsent(update.tokens)) if self._ahead else update.tokens

    def _unsent(self, tokens: list[ShownToken]) -> Iterable[ShownToken]:
        for token in tokens:
            ahead, self._ahead = self._ahead, self._ahead[len(token.text) :]
            if not ahead:
                yield token
            elif not ahead.startswith(token.text[: len(ahead)]):
                raise ReplyDiverged
            elif rest := token.text[len(ahead) :]:
                yield ShownToken(text=rest, logprob=token.logprob, generated=token.generated)


class WholeReply:
    """Gathers one reply for a response that is not streamed. Give `add` each update, up to the final one."""

    final: GeneratedTextResponse
    state: ReplyState

    def __init__(self, *, with_tokens: bool, keeps_filtered: bool = False) -> None:
        self.tokens: list[ShownToken] = []
        """One for each token that was generated. Any other text joins the last ordinary token before it."""
        self._last_with_text: ShownToken | None = None
        self._with_tokens, self._keeps_filtered = with_tokens, keeps_filtered
        self._open_pass: list[ShownToken] = []

    def add(self, update: Update) -> None:
        """Take the next update into account. Raises the error that ended the reply."""
        if self._keeps_filtered:
            update = keep_filtered(update)
        _raise_failure(update)
        event = update.event
        if self._with_tokens:
            self._open_pass += update.tokens
        if isinstance(event, ResetResponse):
            self._open_pass.clear()
            if event.from_start:
                self.tokens, self._last_with_text = [], None
        elif isinstance(event, GeneratedTextResponse):
            self.final, self.state = event, update.state
        if isinstance(event, TokenResponse | GeneratedTextResponse) and event.finish_reason:
            self._settle()

    def _settle(self) -> None:
        for token in self._open_pass:
            if not token.generated and self._last_with_text is not None:
                self._last_with_text.text += token.text
                continue
            self.tokens.append(token)
            if token.spelling is None:
                self._last_with_text = token
        self._open_pass.clear()


def keep_filtered(update: Update) -> Update:
    """The update, but with a success in place of the error for a model server's content filter.

    This is for an API that has a finish reason for it: `content_filter`, which no stored event has.
    """
    event = update.event
    if isinstance(event, ErrorResponse) and event.error == ContentFiltered.default_message:
        return replace(update, event=update.state.success(cast(FinishReason, "content_filter")))
    return update


def best_first(replies: Iterable[WholeReply]) -> list[WholeReply]:
    """The replies by falling mean log-probability."""

    def mean_logprob(reply: WholeReply) -> float:
        known = [token.logprob for token in reply.tokens if token.logprob is not None]
        return sum(known) / len(known) if known else -math.inf

    return sorted(replies, key=mean_logprob, reverse=True)


def as_number(logprob: float | None) -> float:
    """A log-probability for clients, which want a float on every token. JSON has no infinity."""
    return 0.0 if logprob is None else max(MIN_LOGPROB, logprob)


class Notices(TypedDict, total=False):
    """How a reply differs from what was asked for. Each is there only if it has something to say."""

    dropped_options: list[str]
    dropped_messages: int
    model_changed: bool
    prompt_changed: bool


def notices(*finals: GeneratedTextResponse, dropped: Iterable[str] = ()) -> dict[str, object]:
    """The fields by which every API says that a reply is not quite what was asked for. Usually none."""
    fields = {
        "dropped_options": sorted({*dropped, *(name for final in finals for name in final.dropped_options)}),
        "dropped_messages": max(final.dropped_messages for final in finals),
        "model_changed": any(final.model_changed for final in finals),
        "prompt_changed": any(final.prompt_changed for final in finals),
    }
    return {name: value for name, value in fields.items() if value}


def _raise_failure(update: Update) -> None:
    if isinstance(event := update.event, ErrorResponse):
        field = event.field or _leading_field(event.error)
        raise ReplyFailed(event.error, code=event.code, retryable=event.retryable, field=field)
    if update.state.prompt_scores and update.state.rewrite:
        raise UnsupportedOption("a hook rewrote the prompt, so it is not shown", field="prompt_logprobs")


def _leading_field(message: str) -> str | None:
    """The request's field that a message begins with. Older workers and backends name it only there."""
    path, colon, _ = message.partition(": ")
    is_known = path.partition(".")[0] in {"input", "parameters", *OPTION_NAMES}
    return path if colon and is_known and " " not in path else None
