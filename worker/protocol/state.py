"""What a reply's events add up to. Workers and readers count the same way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from worker.errors import ChatWorkerError
from worker.protocol import (
    AttemptStarted,
    ErrorResponse,
    Event,
    FinishReason,
    GeneratedTextResponse,
    Message,
    ReasoningResponse,
    ResetResponse,
    TokenResponse,
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
    Usage,
    storable,
)

UNKNOWN_OUTCOME = "Error: the call was interrupted, and it is not known whether it took effect."


@dataclass
class _Step:
    """What the model said before some calls, and those calls."""

    content: str
    after_pass: int
    calls: list[ToolCall] = field(default_factory=list)


class ReplyState:
    def __init__(self, request_id: str, events: Iterable[Event] = ()) -> None:
        self.attempt: AttemptStarted | None = None
        self.tokens = 0
        self.prompt_tokens: int | None = None
        self.calls: dict[str, ToolCallResponse] = {}
        self.results: dict[str, ToolResultResponse] = {}
        self._request_id = request_id
        self._shown: list[str] = []
        self._reasoning: list[str] = []
        self._steps: list[_Step] = []
        self._settled_tokens = 0
        self._passes = 0
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case TokenResponse():
                self._shown.append(event.text)
                self.tokens += event.generated + event.unseen_tokens
                if event.finish_reason:
                    self.prompt_tokens = self.prompt_tokens or event.prompt_tokens
                    self._settled_tokens, self._passes = self.tokens, self._passes + 1
            case ReasoningResponse():
                self._reasoning.append(event.text)
            case ResetResponse():
                # Only the pass under way is made again. The worker resends the text of earlier ones.
                self._shown, self._reasoning, self.tokens = [], [], self._settled_tokens
            case AttemptStarted():
                self.attempt = event
                self.prompt_tokens = self.prompt_tokens or event.prompt_tokens
            case ToolCallResponse():
                if not self._steps or self._steps[-1].after_pass != self._passes:
                    said = sum(len(step.content) for step in self._steps)
                    self._steps.append(_Step(self.text[said:], self._passes))
                self._steps[-1].calls.append(event.call)
                self.calls[event.call.id] = event
            case ToolResultResponse():
                self.results[event.call_id] = event

    @property
    def text(self) -> str:
        return "".join(self._shown)

    @property
    def steps(self) -> list[Message]:
        """The calls to the worker's tools and their results, as turns of the chat."""
        messages = []
        for step in self._steps:
            messages.append(Message(role="assistant", content=step.content, tool_calls=step.calls))
            for call in step.calls:
                content = self.results[call.id].content if call.id in self.results else UNKNOWN_OUTCOME
                messages.append(Message(role="tool", content=content, tool_call_id=call.id))
        return messages

    def success(self, reason: FinishReason, tool_calls: Sequence[ToolCall] = ()) -> GeneratedTextResponse:
        return GeneratedTextResponse(
            request_id=self._request_id,
            text=self.text,
            finish_reason=reason,
            usage=Usage(self.prompt_tokens, self.tokens),
            seed=self.attempt.seed if self.attempt else None,
            dropped_options=self.attempt.dropped_options if self.attempt else (),
            reasoning="".join(self._reasoning),
            tool_calls=tuple(tool_calls),
            steps=tuple(self.steps),
        )

    def failure(self, error: ChatWorkerError) -> ErrorResponse:
        return ErrorResponse(
            request_id=self._request_id,
            text=self.text,
            error=storable(str(error)),
            code=error.code,
            retryable=error.retryable,
            usage=Usage(self.prompt_tokens, self.tokens),
            seed=self.attempt.seed if self.attempt else None,
        )
