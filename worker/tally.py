"""What a reply's events add up to. Workers and readers count the same way."""

from collections.abc import Iterable

from worker.errors import ChatWorkerError
from worker.protocol import (
    AttemptStarted,
    ErrorResponse,
    Event,
    FinishReason,
    GeneratedTextResponse,
    ResetResponse,
    TokenResponse,
    Usage,
)


class Tally:
    def __init__(self, request_id: str, events: Iterable[Event] = ()) -> None:
        self._request_id = request_id
        self._attempt = AttemptStarted(request_id=request_id, fingerprint="")
        self._shown: list[str] = []
        self._tokens = 0
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case TokenResponse():
                self._shown.append(event.text)
                self._tokens += event.generated
            case ResetResponse():
                self._shown, self._tokens = [], 0
            case AttemptStarted():
                self._attempt = event

    def success(self, reason: FinishReason, *, prompt_tokens: int | None = None) -> GeneratedTextResponse:
        """The final event. `prompt_tokens` stands in where no attempt could count them."""
        return GeneratedTextResponse(
            request_id=self._request_id,
            text="".join(self._shown),
            finish_reason=reason,
            usage=Usage(self._attempt.prompt_tokens or prompt_tokens, self._tokens),
            seed=self._attempt.seed,
            dropped_options=self._attempt.dropped_options,
        )

    def failure(self, error: ChatWorkerError) -> ErrorResponse:
        return ErrorResponse(
            request_id=self._request_id,
            text="".join(self._shown),
            # A backend's message may hold half a surrogate pair, which cannot be stored.
            error=str(error).encode(errors="replace").decode(),
            code=error.code,
            retryable=error.retryable,
            usage=Usage(self._attempt.prompt_tokens, self._tokens),
            seed=self._attempt.seed,
        )
