"""Replies and errors in TGI's shapes. No I/O."""

from collections.abc import Iterator, Sequence

from worker.gateway.apis.tgi.request import GenerateBody
from worker.gateway.bodies import Json
from worker.gateway.errors import Failure
from worker.gateway.sse import frame
from worker.gateway.view import AppendOnly, ShownToken, Update, WholeReply, as_number, best_first, notices
from worker.protocol import GeneratedTextResponse, ScoredToken, TokenResponse

_ERROR_TYPES = {400: "validation", 413: "validation", 429: "overloaded", 503: "overloaded"}
_CUT_SHORT = {"stream_broken", "reply_diverged", "reply_lost", "deadline_exceeded"}


class GenerateRenderer:
    """Renders the replies to one body. With `in_list`, a whole response is a list of one, as at `POST /`.

    A stream's last event carries both the last token and the result, so that token waits for the result.
    """

    def __init__(self, body: GenerateBody, headers: dict[str, str], *, in_list: bool = False) -> None:
        self._with_details, self._with_top = body.wants_details, bool(body.parameters.top_n_tokens)
        self._budget = body.parameters.max_new_tokens
        self._echo = body.inputs if body.parameters.return_full_text else ""
        self._headers, self._in_list = headers, in_list
        self._sent = AppendOnly()
        self._held: list[Json] = []

    def whole(self, replies: Sequence[WholeReply]) -> Json | list[Json]:
        best, *others = best_first(replies)
        self._headers["X-Reply-Id"] = best.final.request_id
        answer: Json = {"generated_text": self._echo + best.final.text, **notices(best.final)}
        if self._with_details:
            answer["details"] = self._details(best)
            if others:
                answer["details"]["best_of_sequences"] = [
                    {"generated_text": self._echo + other.final.text, **self._details(other)}
                    for other in others
                ]
        return [answer] if self._in_list else answer

    def frames(self, index: int, update: Update) -> Iterator[bytes]:
        event, count = update.event, update.state.tokens
        _, tokens = self._sent.additions(update)
        events = self._held + [self._event(token, count) for token in tokens]
        if isinstance(event, GeneratedTextResponse):
            events = events or [self._event(ShownToken(text="", spelling=""), count)]
            details = _ending(event) if self._with_details else None
            events[-1] |= {"generated_text": self._echo + event.text, "details": details, **notices(event)}
        elif isinstance(event, TokenResponse):
            ends_reply = event.finish_reason not in (None, "tool_calls")
            is_last = ends_reply or count >= self._budget
            self._held = [events.pop()] if events and is_last else []
        else:
            return
        yield from map(frame, events)

    def _event(self, token: ShownToken, count: int) -> Json:
        event = {"index": count, "token": _token(token), "generated_text": None, "details": None}
        return event | {"top_tokens": _scored(token.top)} if self._with_top else event

    def _details(self, reply: WholeReply) -> Json:
        details = _ending(reply.final)
        details |= {"prefill": _scored(reply.state.prompt_scores), "tokens": list(map(_token, reply.tokens))}
        if self._with_top:
            details["top_tokens"] = [_scored(token.top) for token in reply.tokens]
        return details


def render_error(failure: Failure) -> tuple[int, Json]:
    body = {"error": failure.message, "code": failure.code}
    if failure.status in _ERROR_TYPES:
        body["error_type"] = _ERROR_TYPES[failure.status]
    elif failure.status >= 500:
        body["error_type"] = "incomplete_generation" if failure.code in _CUT_SHORT else "generation"
    return 422 if failure.status == 400 else failure.status, body


def _ending(final: GeneratedTextResponse) -> Json:
    is_known = final.finish_reason in ("length", "eos_token")
    ending = {
        "finish_reason": final.finish_reason if is_known else "stop_sequence",
        "generated_tokens": final.usage.completion_tokens,
        "input_length": final.usage.prompt_tokens or 0,
        "seed": final.seed,
    }
    if final.usage.cached_tokens is not None:
        ending["cached_tokens"] = final.usage.cached_tokens
    return ending | {"estimated": True} if final.usage.estimated else ending


def _token(token: ShownToken) -> Json:
    text, is_special = token.spelling or token.text, token.spelling is not None
    return {"id": token.id, "text": text, "logprob": as_number(token.logprob), "special": is_special}


def _scored(tokens: Sequence[ScoredToken]) -> list[Json]:
    return [
        {"id": it.token_id, "text": it.text, "logprob": as_number(it.log_prob), "special": it.special}
        for it in tokens
    ]
