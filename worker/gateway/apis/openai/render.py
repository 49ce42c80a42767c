"""Replies in OpenAI's shapes. No I/O."""

import enum
from collections.abc import Iterable, Iterator, Sequence

from worker.gateway.bodies import Json
from worker.gateway.relay import Piece
from worker.gateway.sse import to_json
from worker.gateway.tokens import ShownToken, WholeReply, as_number
from worker.protocol import (
    GeneratedTextResponse,
    PromptTokensResponse,
    ReasoningResponse,
    ScoredToken,
    ToolCall,
)


class ClientQuirks(enum.Enum):
    """`text-generation` reads these routes too, and validates streams in its own way."""

    OPENAI = enum.auto()
    TEXT_GENERATION = enum.auto()
    TEXT_GENERATION_0_7 = enum.auto()


def finish_reason(final: GeneratedTextResponse) -> str:
    return final.finish_reason if final.finish_reason in ("length", "tool_calls") else "stop"


def usage(finals: Sequence[GeneratedTextResponse], copies: int) -> Json:
    """A prompt counts once, however many replies it got."""
    prompt = sum(final.usage.prompt_tokens or 0 for final in finals[::copies])
    completion = sum(final.usage.completion_tokens for final in finals)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def dropped(options: Iterable[str]) -> Json:
    names = sorted(set(options))
    return {"dropped_options": names} if names else {}


def tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": to_json(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def chat_choice(index: int, outcome: WholeReply, *, scored: bool) -> Json:
    final = outcome.final
    message: Json = {"role": "assistant", "content": final.text}
    if final.tool_calls:
        message |= {"content": final.text or None, "tool_calls": list(map(tool_call, final.tool_calls))}
    if final.reasoning:
        message |= _reasoning(final.reasoning)
    logprobs = _chat_logprobs(outcome.tokens) if scored else None
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(final)}


def _reasoning(text: str) -> Json:
    """Clients know it by one name or the other."""
    return {"reasoning": text, "reasoning_content": text}


def _chat_logprobs(tokens: Iterable[ShownToken]) -> Json:
    def entry(text: str, logprob: float | None) -> Json:
        return {"token": text, "logprob": as_number(logprob), "bytes": list(text.encode())}

    content = [
        entry(token.text, token.logprob)
        | {"top_logprobs": [entry(top.text, top.log_prob) for top in token.top]}
        for token in tokens
        if token.spelling is None
    ]
    return {"content": content}


class ChatChunks:
    def __init__(
        self, head: Json, index: int, reader: ClientQuirks, *, scored: bool, hints: Sequence[str]
    ) -> None:
        self._head = head
        self._index = index
        self._reader = reader
        self._scored = scored
        self._hints = hints
        self._is_first = True

    def __call__(self, piece: Piece) -> Iterator[Json]:
        match piece:
            case ShownToken(spelling=None) if piece.text or self._scored:
                yield self._chunk({"content": piece.text}, _chat_logprobs([piece]) if self._scored else None)
            case ReasoningResponse():
                yield self._chunk(_reasoning(piece.text))
            case GeneratedTextResponse():
                for index, call in enumerate(piece.tool_calls):
                    delta = {"index": index, **tool_call(call)}
                    is_old = self._reader is ClientQuirks.TEXT_GENERATION_0_7
                    yield self._chunk({"tool_calls": delta if is_old else [delta]})
                last = self._chunk({}, reason=finish_reason(piece))
                yield last | dropped([*piece.dropped_options, *self._hints])

    def _chunk(self, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
        if self._reader is not ClientQuirks.OPENAI:
            delta = {"role": "assistant", "tool_calls": None, **delta}
        elif self._is_first:
            self._is_first, delta = False, {"role": "assistant", **delta}
        choice = {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return {**self._head, "choices": [choice]}


class TextScores:
    """The `logprobs` of a completion, for one choice's tokens in order."""

    def __init__(self) -> None:
        self._offset = 0

    def of(self, prompt: Iterable[ScoredToken], tokens: Iterable[ShownToken]) -> Json:
        scores: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

        def add(text: str, logprob: float | None, top: dict[str, float] | None) -> None:
            for column, value in zip(scores.values(), (text, logprob, top, self._offset), strict=True):
                column.append(value)
            self._offset += len(text)

        for given in prompt:
            if given.log_prob is None:
                add(given.text, None, None)
            else:
                add(given.text, as_number(given.log_prob), {given.text: as_number(given.log_prob)})
        for token in tokens:
            if token.spelling is None:
                rivals = {top.text: as_number(top.log_prob) for top in token.top}
                add(token.text, as_number(token.logprob), rivals | {token.text: as_number(token.logprob)})
        return scores


def text_choice(index: int, text: str, logprobs: Json | None, reason: str | None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}


class TextChunks:
    def __init__(self, head: Json, index: int, reader: ClientQuirks, *, scored: bool, echo: str) -> None:
        self._head = head
        self._index = index
        self._reader = reader
        self._scores = TextScores() if scored else None
        self._echo = echo
        self._prompt: Sequence[ScoredToken] = ()

    def __call__(self, piece: Piece) -> Iterator[Json]:
        match piece:
            case PromptTokensResponse() if self._echo:
                self._prompt = piece.tokens
            case ShownToken(spelling=None) if piece.text or self._scores:
                yield self._chunk([piece], None)
            case GeneratedTextResponse():
                yield self._chunk([], finish_reason(piece)) | dropped(piece.dropped_options)

    def _chunk(self, tokens: Sequence[ShownToken], reason: str | None) -> Json:
        text = self._echo + "".join(token.text for token in tokens)
        logprobs = self._scores.of(self._prompt, tokens) if self._scores else None
        self._echo, self._prompt = "", ()
        choice = text_choice(self._index, text, logprobs, reason)
        if self._reader is ClientQuirks.OPENAI:
            return {**self._head, "choices": [choice]}
        # `text-generation` takes each event for a bare choice, whose reason is a string.
        return {**self._head, "choices": [choice], **choice, "finish_reason": reason or ""}
