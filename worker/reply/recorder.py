"""Turns what a backend streams into the events of one pass. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from worker.errors import BackendError, NoAnswer, StreamBroken
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse, StreamDetails, Token
from worker.protocol import (
    FinishReason,
    PromptTokensResponse,
    ReasoningResponse,
    ResetResponse,
    TokenResponse,
    UncheckedCall,
    storable,
)
from worker.reply.gate import Gate
from worker.reply.open_pass import OpenPass
from worker.reply.output import OutputParser
from worker.reply.replay import Diverged, Replay

MAX_PASS_CHARS = 2**22

Recorded = TokenResponse | ReasoningResponse | PromptTokensResponse | ResetResponse


@dataclass(frozen=True, kw_only=True)
class PassPlan:
    """What stays the same for one pass of the model, however many attempts it takes."""

    reply_id: str
    request: GenerateStreamRequest
    """For the whole pass, from its first token."""
    capabilities: Capabilities
    new_parser: Callable[[], OutputParser]
    accept_calls: Callable[[Sequence[UncheckedCall]], tuple[UncheckedCall, ...] | None]
    """Picks the calls to log. With `None` the pass counts as having made none."""
    prompt_is_counted: bool
    """The worker knows the prompt's length exactly, so the server's count of it is not needed."""
    new_gate: Callable[[], Gate] | None = None
    """Given where this is the free request of a pass that is to be constrained."""


class PassRecorder:
    """Records one attempt at a pass: send `request` to the backend, and `feed` it what comes back.

    A first try, a retry and a takeover are all the same here. Each starts from the tokens that are in the
    log. With `may_continue`, a backend that can is asked only for the rest. Otherwise it writes those tokens
    again, which makes no event while they match, and a reset where they do not.
    """

    def __init__(self, plan: PassPlan, open_pass: OpenPass, *, may_continue: bool) -> None:
        self._plan = plan
        self._budget = plan.request.parameters.max_new_tokens
        self._begin()
        logged = open_pass.tokens()
        self._kept = _continuable(plan, logged) if may_continue else []
        again = logged[len(self._kept) :]
        self._replay = Replay(again, plan.request.markers) if again else None
        self._thought_tokens = open_pass.thought_tokens
        self._follows_thought = open_pass.thought is not None
        if self._gate is not None:
            self._gate.resume(logged)
        self._tokens, self._chars = len(logged), sum(map(len, logged))

        # A worker can die between a token and its reasoning event, which come in either order.
        thoughts = [reasoning for _, reasoning in map(self._parser.feed, logged) if reasoning]
        self._thoughts_ahead = max(open_pass.reasoning_events - len(thoughts), 0)
        self._thoughts_behind = thoughts[open_pass.reasoning_events :]

    def _begin(self) -> None:
        self.ended = False
        """The stream should be closed: the pass is over, or it has to go on under another prompt."""
        self._gate = self._plan.new_gate() if self._plan.new_gate else None
        self._parser = self._plan.new_parser()
        self._tokens = self._chars = self._thoughts_ahead = 0

    @property
    def is_continuation(self) -> bool:
        return bool(self._kept)

    @property
    def request(self) -> GenerateStreamRequest:
        request = self._plan.request
        answer = tuple(token for token in self._kept if not token.reasoning)
        thought = tuple(token for token in self._kept if token.reasoning)
        parameters = request.parameters.model_copy(update={"max_new_tokens": self._budget - len(thought)})
        reasoning = thought if self._plan.capabilities.continues_reasoning else ()
        return replace(request, parameters=parameters, generated=answer, reasoning=reasoning)

    def start(self) -> list[Recorded]:
        """The events that the log lacks before any new token. They can end the pass."""
        events = [event for text in self._thoughts_behind for event in self._reasoning(text)]
        if self._tokens >= self._budget:
            events += self._record(None, "length")
        elif self._gate is not None and self._gate.is_shut:
            events += self._leave_free_request()
        return events

    def feed(self, response: GenerateStreamResponse) -> list[Recorded]:
        """The events that one item of the stream makes. Raises `BackendError`."""
        if response.error is not None:
            raise StreamBroken(f"The backend failed: {response.error[:400]}")
        token, is_end = response.token, response.is_end
        if token is not None:
            token.text = storable(token.text)
        events: list[Recorded] = []
        if response.prompt_tokens:
            events.append(PromptTokensResponse(request_id=self._plan.reply_id, tokens=response.prompt_tokens))
        if self._replay is not None:
            token = self._compare(self._replay, token, is_end, events)
        if is_end and not self.ended:
            details = response.details or StreamDetails(generated_tokens=0, finish_reason="eos_token")
            events += self._take(token, details.finish_reason, details)
        elif token is not None and not self.ended:
            events += self._take(token)
        return events

    def _compare(
        self, replay: Replay, token: Token | None, is_end: bool, events: list[Recorded]
    ) -> Token | None:
        """What is new in the token. If the replay has diverged, `events` gets a reset and its tokens."""
        try:
            new = None if token is None else replay.absorb(token)
            # A stream of tokens without text would never end the replay.
            if replay.is_behind and (is_end or len(replay.seen) > self._budget):
                raise Diverged
        except Diverged:
            # A continuation repeats only tokens without text, so this was a replay from the first token.
            events.append(ResetResponse(request_id=self._plan.reply_id))
            self._begin()
            self._replay = None
            self.ended = self._follows_thought  # The reset takes back the thought that this prompt ends in.
            for earlier in replay.seen if token is None else replay.seen[:-1]:
                if not self.ended:
                    events += self._take(earlier)
            return token
        if new is not None:
            self._replay = None
        return new

    def _take(
        self, token: Token | None, reason: FinishReason | None = None, details: StreamDetails | None = None
    ) -> list[Recorded]:
        """Record a token, unless it belongs to an answer that has to be made under a constraint."""
        gate = self._gate
        if gate is None or gate.is_open:
            return self._record(token, reason, details)
        events: list[Recorded] = []
        is_end_token = token is not None and token.special and reason == "eos_token"
        for admitted in [] if token is None or is_end_token else gate.admit(token):
            events += [] if self.ended else self._record(admitted)
        if self.ended or (reason is None and not gate.is_shut):
            return events
        if gate.is_open or self._tokens >= self._budget or (reason == "length" and gate.is_thinking):
            return events + self._record(None, reason if gate.is_open else "length", details)
        return events + self._leave_free_request()

    def _leave_free_request(self) -> list[Recorded]:
        self.ended = True
        _, reasoning = self._parser.finish()
        return self._reasoning(reasoning) if reasoning else []

    def _record(
        self, token: Token | None, reason: FinishReason | None = None, details: StreamDetails | None = None
    ) -> list[Recorded]:
        """A token's event, with any reasoning that it lets go. With `reason`, it ends the pass."""
        if token is not None and self._tokens >= self._budget:
            token, reason = None, "length"
        if token is None:
            event, reasoning = TokenResponse(request_id=self._plan.reply_id, text="", generated=False), ""
        else:
            self._tokens += 1
            self._chars += len(token.text)
            if self._chars > MAX_PASS_CHARS:
                raise BackendError(f"The backend's reply is longer than {MAX_PASS_CHARS} characters.")
            event = token.to_token_response(self._plan.reply_id)
            event.text, reasoning = self._parser.feed(token)
            event.in_thought = self._parser.is_thinking
        if reason is not None or self._parser.ended:
            reasoning += self._close(event, reason, details)
        if token is not None and event.text != token.text:
            event.raw_text, event.reasoning = token.text, token.reasoning
        if not reasoning:
            return [event]
        # Reasoning goes before any answer, and before the pass's end. Otherwise it follows its token.
        if self.ended or event.text:
            return [*self._reasoning(reasoning), event]
        return [event, *self._reasoning(reasoning)]

    def _close(self, event: TokenResponse, reason: FinishReason | None, details: StreamDetails | None) -> str:
        """Make the event the pass's ending. Returns the reasoning that was held back."""
        self.ended, parser = True, self._parser
        if details is not None:
            counted = min(len(self._kept) + details.generated_tokens, self._budget)
            event.unseen_tokens = 0 if parser.ended else max(counted - self._tokens, 0)
            event.prompt_tokens = None if self._plan.prompt_is_counted else details.prompt_tokens
            event.cached_tokens, event.reasoning_tokens = details.cached_tokens, details.reasoning_tokens
            event.server_data = details.server_data
            if self._thought_tokens:  # The server took the thought for part of the prompt.
                event.prompt_tokens = event.prompt_tokens and max(
                    event.prompt_tokens - self._thought_tokens, 0
                )
                event.cached_tokens = None
        cut_short = reason == "length" and not parser.ended
        answer, reasoning = parser.finish()
        event.text += answer
        written = parser.calls(details.tool_calls if details else ())
        if parser.stop_sequence and not (event.special and reason == "eos_token"):
            event.finish_reason, event.stop_sequence = "stop_sequence", parser.stop_sequence
        elif cut_short:
            event.finish_reason = "length"
        elif written and (calls := self._plan.accept_calls(written)) is not None:
            event.finish_reason, event.calls = "tool_calls", calls
        elif written and not parser.has_answered:
            raise NoAnswer("The model only called a tool, though none was on offer.")
        else:
            event.finish_reason = "stop_sequence" if reason == "stop_sequence" else "eos_token"
        return reasoning

    def _reasoning(self, text: str) -> list[Recorded]:
        """The event for this reasoning, unless an earlier worker logged it ahead of its token."""
        if self._thoughts_ahead:
            self._thoughts_ahead -= 1
            return []
        return [ReasoningResponse(request_id=self._plan.reply_id, text=text)]


def _continuable(plan: PassPlan, logged: list[Token]) -> list[Token]:
    """The logged tokens that the backend can go on after. It has to write the others again."""
    can = plan.capabilities
    if can.continues_from is None or (plan.request.parameters.grammar and not can.continues_grammar):
        return []
    kept = list(logged)
    if can.continues_from == "text" or any(token.id < 0 for token in logged):
        while kept and not kept[-1].text:  # Text cannot hold part of a character.
            kept.pop()
    is_thinking = all(token.reasoning or not token.text for token in kept) and any(t.reasoning for t in kept)
    return [] if is_thinking and not can.continues_reasoning else kept
