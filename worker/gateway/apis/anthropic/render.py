"""Replies and errors in Anthropic's shapes. No I/O."""

from collections.abc import Iterator, Sequence
from typing import Any

from worker.errors import ChatWorkerError
from worker.gateway.apis.anthropic.request import CountBody, MessageBody
from worker.gateway.apis.anthropic.shapes import AnthropicErrorBody, AnthropicErrorDetails
from worker.gateway.bodies import Json
from worker.gateway.errors import Failure
from worker.gateway.history import public_id
from worker.gateway.sse import frame, to_json
from worker.gateway.view import AppendOnly, Update, WholeReply, keep_filtered, notices
from worker.protocol import GeneratedTextResponse, Usage

SIGNATURE = "unsigned"
"""Clients send a thought back only if it has a signature. Nothing checks this one."""

_STOP_REASONS = {
    "length": "max_tokens",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_OVERLOADED = (
    "backend_overloaded",
    "backend_unavailable",
    "gateway_busy",
    "max_wait_exceeded",
    "queue_unavailable",
)


class MessageRenderer:
    """Renders the reply to `POST /v1/messages`. Calls to the workers' own tools are not shown."""

    def __init__(self, body: MessageBody, model: str, ids: Sequence[str]) -> None:
        self._head = {"id": f"msg_{ids[0]}", "type": "message", "role": "assistant", "model": model}
        self._shows_thinking, self._dropped = body.shows_thinking, body.dropped_options
        self._sent = AppendOnly()
        self._has_begun = False
        self._index = -1
        """Of the stream's latest block."""
        self._open_type: str | None = None
        """The type of that block, until it is stopped."""

    def whole(self, replies: Sequence[WholeReply]) -> Json:
        final = replies[0].final
        content: list[Json] = []
        if final.reasoning and self._shows_thinking:
            content.append({"type": "thinking", "thinking": final.reasoning, "signature": SIGNATURE})
        if final.text:
            content.append({"type": "text", "text": final.text})
        content += _calls(final)
        return {**self._head, "content": content, **_ending(final), **self._totals(final)}

    def frames(self, index: int, update: Update) -> Iterator[bytes]:
        update = keep_filtered(update)
        thought, tokens = self._sent.additions(update)
        if not self._has_begun:
            self._has_begun = True
            # The prompt's length comes with the last event, and clients take it from there.
            pending: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield _event("message_start", message={**self._head, **pending, "usage": _usage(Usage())})
        if thought and self._shows_thinking:
            if self._open_type != "thinking":
                yield from self._start_block({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta("thinking_delta", "thinking", thought)
        if text := "".join([token.text for token in tokens]):
            if self._open_type != "text":
                yield from self._start_block({"type": "text", "text": ""})
            yield self._delta("text_delta", "text", text)
        if isinstance(final := update.event, GeneratedTextResponse):
            for call in _calls(final):
                yield from self._start_block(call | {"input": {}})
                yield self._delta("input_json_delta", "partial_json", to_json(call["input"]))
            yield from self._stop_block()
            yield _event("message_delta", delta=_ending(final), **self._totals(final))
            yield _event("message_stop")

    def _start_block(self, block: Json) -> Iterator[bytes]:
        yield from self._stop_block()
        self._index, self._open_type = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, name: str, text: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, name: text})

    def _stop_block(self) -> Iterator[bytes]:
        if self._open_type == "thinking":
            yield self._delta("signature_delta", "signature", SIGNATURE)
        if self._open_type is not None:
            self._open_type = None
            yield _event("content_block_stop", index=self._index)

    def _totals(self, final: GeneratedTextResponse) -> Json:
        return {"usage": _usage(final.usage), **notices(final, dropped=self._dropped)}


class CountRenderer:
    """Renders the answer to `POST /v1/messages/count_tokens`, which is never streamed."""

    def __init__(self, body: CountBody, model: str, ids: Sequence[str]) -> None:
        self._dropped = body.dropped_options

    def whole(self, replies: Sequence[WholeReply]) -> Json:
        final = replies[0].final
        if final.usage.prompt_tokens is None:
            raise ChatWorkerError("The count was cancelled.")
        count = {"input_tokens": final.usage.prompt_tokens, **_estimated(final.usage)}
        return count | notices(final, dropped=self._dropped)

    def frames(self, index: int, update: Update) -> Sequence[bytes]:
        return ()


def render_error(failure: Failure) -> tuple[int, Any]:
    """The status and the body of an error in Anthropic's shape."""
    status = 529 if failure.code in _OVERLOADED else failure.status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = failure.message
    if failure.code == "context_overflow":  # Clients know it by these words, and then shorten the chat.
        message = f"prompt is too long: {message}"
    about = AnthropicErrorDetails(type=kind, message=message, code=failure.code, param=failure.field)
    if failure.field == "thread":  # The SDK's tool runner asks for one, and on this code goes on without.
        about["details"] = {"error_code": "thread_unsupported_request"}
    return status, AnthropicErrorBody(type="error", error=about)


def _event(kind: str, **fields: object) -> bytes:
    return frame({"type": kind, **fields}, name=kind)


def _calls(final: GeneratedTextResponse) -> list[Json]:
    return [
        {"type": "tool_use", "id": public_id(final, call), "name": call.name, "input": call.arguments}
        for call in final.tool_calls
    ]


def _ending(final: GeneratedTextResponse) -> Json:
    reason = _STOP_REASONS.get(final.finish_reason, "end_turn")
    return {"stop_reason": reason, "stop_sequence": final.stop_sequence}


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's, this count of the input leaves out the tokens that were cached."""
    cached = usage.cached_tokens or 0
    fields: Json = {
        "input_tokens": (usage.prompt_tokens or 0) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
    if usage.reasoning_tokens:
        fields["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return fields | _estimated(usage)


def _estimated(usage: Usage) -> Json:
    return {"estimated": True} if usage.estimated else {}
