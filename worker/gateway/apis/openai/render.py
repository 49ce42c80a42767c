"""Replies in OpenAI's shapes, as chats and as completions. No I/O."""

import enum
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from worker.gateway.apis.openai.request import ChatBody, CompletionBody, OpenAiBody
from worker.gateway.bodies import Json
from worker.gateway.history import public_id
from worker.gateway.sse import FrameTemplate, frame, to_json
from worker.gateway.view import (
    AppendOnly,
    ShownToken,
    Update,
    WholeReply,
    as_number,
    best_first,
    keep_filtered,
    notices,
)
from worker.protocol import GeneratedTextResponse, ScoredToken, ToolCall
from worker.protocol.state import ReplyState

FINGERPRINT = "chat-worker"
_SHARED_REASONS = {"length", "tool_calls", "content_filter"}


class ClientQuirks(enum.Enum):
    """The client of a stream. `text-generation` uses these routes too, and validates them in its own way."""

    OPENAI = enum.auto()
    TEXT_GENERATION = enum.auto()
    TEXT_GENERATION_0_7 = enum.auto()


class _Renderer(ABC):
    """What chats and completions share: the head of every object, and the course of a stream."""

    _scored: bool
    """Tokens come with their log-probabilities."""

    def __init__(self, body: OpenAiBody, client: ClientQuirks, head: Json, ids: Sequence[str]) -> None:
        self._head = head | {"created": int(time.time()), "system_fingerprint": FINGERPRINT}
        self._client, self._dropped = client, body.dropped_options
        self._include_usage, self._n = body.stream_options.include_usage, body.n
        self._sent = [AppendOnly() for _ in ids]
        self._finals: dict[int, GeneratedTextResponse] = {}

    def frames(self, index: int, update: Update) -> Iterator[bytes]:
        update = keep_filtered(update)
        thought, tokens = self._sent[index].additions(update)
        if thought:
            yield from map(frame, self._thought_chunks(index, thought))
        for token in tokens:
            if token.spelling is None and (token.text or self._scored):
                yield self._token_frame(index, update.state, token)
        if isinstance(update.event, GeneratedTextResponse):
            self._finals[index] = update.event
            yield from map(frame, self._last_chunks(index, update.state, update.event))
            yield from self._end_of_stream()

    def _end_of_stream(self) -> Iterator[bytes]:
        if len(self._finals) == len(self._sent):
            if self._include_usage:
                finals = [self._finals[index] for index in sorted(self._finals)]
                yield frame({**self._head, "choices": [], "usage": _usage(finals, self._n)})
            if self._client is ClientQuirks.OPENAI:
                yield b"data: [DONE]\n\n"

    def _thought_chunks(self, index: int, thought: str) -> list[Json]:
        return []

    @abstractmethod
    def _token_frame(self, index: int, state: ReplyState, token: ShownToken) -> bytes: ...

    @abstractmethod
    def _last_chunks(self, index: int, state: ReplyState, final: GeneratedTextResponse) -> Iterator[Json]: ...


class ChatRenderer(_Renderer):
    """Renders the replies to `POST /v1/chat/completions`."""

    def __init__(self, body: ChatBody, client: ClientQuirks, model: str, ids: Sequence[str]) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, client, {"id": f"chatcmpl-{ids[0]}", "object": kind, "model": model}, ids)
        self._scored = body.wants_logprobs
        self._begun: dict[int, FrameTemplate | None] = {}
        """The choices whose role has been sent, each with the template of its tokens once it has one."""

    def whole(self, replies: Sequence[WholeReply]) -> Json:
        choices, finals = [], [reply.final for reply in replies]
        for index, (reply, final) in enumerate(zip(replies, finals, strict=True)):
            message: Json = {"role": "assistant", "content": final.text, "refusal": None}
            message |= _reasoning(final.reasoning)
            if final.tool_calls:
                message["content"] = final.text or None
                message["tool_calls"] = _calls(final)
            choice = {"index": index, "message": message, "logprobs": self._logprobs(reply.tokens)}
            choices.append(choice | _ending(final, reply.state))
        totals = {"usage": _usage(finals, len(finals)), **notices(*finals, dropped=self._dropped)}
        return {**self._head, "choices": choices, **totals}

    def _thought_chunks(self, index: int, thought: str) -> list[Json]:
        return [self._chunk(index, _reasoning(thought))]

    def _token_frame(self, index: int, state: ReplyState, token: ShownToken) -> bytes:
        if self._scored or index not in self._begun:
            return frame(self._chunk(index, {"content": token.text}, logprobs=self._logprobs([token])))
        template = self._begun[index]
        if template is None:
            template = self._begun[index] = FrameTemplate(self._chunk(index, {"content": ""}))
        return template.fill(token.text)

    def _last_chunks(self, index: int, state: ReplyState, final: GeneratedTextResponse) -> Iterator[Json]:
        for number, call in enumerate(_calls(final)):
            delta = {"index": number, **call}
            is_old = self._client is ClientQuirks.TEXT_GENERATION_0_7
            yield self._chunk(index, {"tool_calls": delta if is_old else [delta]})
        yield self._chunk(index, {}, **_ending(final, state)) | notices(final, dropped=self._dropped)

    def _chunk(self, index: int, delta: Json, **fields: object) -> Json:
        if self._client is not ClientQuirks.OPENAI:
            delta = {"role": "assistant", "tool_calls": None, **delta}
        elif index not in self._begun:
            self._begun[index] = None
            delta = {"role": "assistant", **delta}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
        return {**self._head, "choices": [choice]}

    def _logprobs(self, tokens: Iterable[ShownToken]) -> Json | None:
        if not self._scored:
            return None
        return {
            "content": [scored_token(token) for token in tokens if token.spelling is None],
            "refusal": None,
        }


class CompletionRenderer(_Renderer):
    """Renders the replies to `POST /v1/completions`."""

    def __init__(self, body: CompletionBody, client: ClientQuirks, model: str, ids: Sequence[str]) -> None:
        head = {"id": f"cmpl-{ids[0]}", "object": "text_completion", "model": model}
        super().__init__(body, client, head, ids)
        self._scored, self._only_scores = body.logprobs is not None, body.only_scores
        self._echoes = [prompt if body.echo else None for prompt in body.prompt]
        self._offsets: dict[int, int] = {}
        """For each choice that has begun, the length of its scored tokens so far."""

    def whole(self, replies: Sequence[WholeReply]) -> Json:
        choices: list[Json] = []
        copies = len(replies) // len(self._echoes)
        if self._only_scores:  # A worker makes at least one token, which this request did not ask for.
            for reply in replies:
                usage = replace(reply.final.usage, completion_tokens=0, reasoning_tokens=0)
                reply.final = replace(reply.final, text="", finish_reason="length", usage=usage)
                reply.tokens.clear()
        for start in range(0, len(replies), copies):
            candidates = replies[start : start + copies]
            for reply in best_first(candidates)[: self._n] if copies > self._n else candidates:
                choice = self._choice(len(choices), reply.state, reply.final.text, reply.tokens)
                choices.append(choice | _ending(reply.final, reply.state))
        finals = [reply.final for reply in replies]
        totals = {"usage": _usage(finals, copies), **notices(*finals, dropped=self._dropped)}
        return {**self._head, "choices": choices, **totals}

    def _token_frame(self, index: int, state: ReplyState, token: ShownToken) -> bytes:
        return frame(self._chunk(self._choice(index, state, token.text, [token])))

    def _last_chunks(self, index: int, state: ReplyState, final: GeneratedTextResponse) -> Iterator[Json]:
        choice = self._choice(index, state, "", []) | _ending(final, state)
        yield self._chunk(choice) | notices(final, dropped=self._dropped)

    def _chunk(self, choice: Json) -> Json:
        if self._client is ClientQuirks.OPENAI:
            return {**self._head, "choices": [choice]}
        # `text-generation` takes each event for a bare choice, whose reason is a string.
        return {**self._head, "choices": [choice], **choice, "finish_reason": choice["finish_reason"] or ""}

    def _choice(self, index: int, state: ReplyState, text: str, tokens: Iterable[ShownToken]) -> Json:
        """A choice, or the next part of one. With `echo`, its first part begins with the prompt."""
        prompt: Sequence[ScoredToken] = ()
        echo = self._echoes[index // self._n]
        if echo is not None and index not in self._offsets:
            prompt = state.prompt_scores
            text = (echo if isinstance(echo, str) else "".join(token.text for token in prompt)) + text
        self._offsets.setdefault(index, 0)
        logprobs = self._logprobs(index, prompt, tokens) if self._scored else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(self, index: int, prompt: Iterable[ScoredToken], tokens: Iterable[ShownToken]) -> Json:
        scores: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

        def add(text: str, logprob: float | None, top: Iterable[ScoredToken]) -> None:
            likeliest = {other.text: as_number(other.log_prob) for other in top} | {text: logprob}
            scores["tokens"].append(text)
            scores["token_logprobs"].append(logprob)
            scores["top_logprobs"].append(None if logprob is None else likeliest)
            scores["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(text)

        for given in prompt:
            add(given.text, None if given.log_prob is None else as_number(given.log_prob), ())
        for token in tokens:
            if token.spelling is None:
                add(token.text, as_number(token.logprob), token.top)
        return scores


def tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": to_json(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _calls(final: GeneratedTextResponse) -> list[Json]:
    return [tool_call(call) | {"id": public_id(final, call)} for call in final.tool_calls]


def _ending(final: GeneratedTextResponse, state: ReplyState) -> Json:
    """How a choice ends. The model's other calls are named beside the caller's, if they were refused."""
    reason = final.finish_reason if final.finish_reason in _SHARED_REASONS else "stop"
    refused = [
        {"name": item.call.name, "error": item.refusal}
        for item in state.calls.values()
        if final.tool_calls and item.refusal is not None and item.after_passes == len(state.endings)
    ]
    return {"finish_reason": reason, "refused_calls": refused} if refused else {"finish_reason": reason}


def _usage(finals: Sequence[GeneratedTextResponse], copies: int) -> Json:
    """The usage of a request, in which a prompt counts once however many replies it got."""
    usages = [final.usage for final in finals]
    prompt = sum(usage.prompt_tokens or 0 for usage in usages[::copies])
    completion = sum(usage.completion_tokens for usage in usages)
    fields: Json = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if cached := [usage.cached_tokens for usage in usages[::copies] if usage.cached_tokens is not None]:
        fields["prompt_tokens_details"] = {"cached_tokens": sum(cached)}
    if reasoning := sum(usage.reasoning_tokens for usage in usages):
        fields["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    if any(usage.estimated for usage in usages[::copies]):
        fields["estimated"] = True
    return fields


def _reasoning(text: str) -> Json:
    """Reasoning under both of the names that clients know it by."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def scored_token(token: ShownToken) -> Json:
    top = [_scored(other.text, other.log_prob) for other in token.top]
    return _scored(token.text, token.logprob) | {"top_logprobs": top}


def _scored(text: str, logprob: float | None) -> Json:
    return {"token": text, "logprob": as_number(logprob), "bytes": list(text.encode())}
