"""Carries replies to clients that know nothing of takeovers: whole, or as a stream."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from worker.client import Reply
from worker.errors import ReplyDiverged, ReplyFailed, ReplyNotFound, UnsupportedOption
from worker.gateway.bodies import Json
from worker.gateway.service import ReplyService
from worker.gateway.sse import EventStream, frame
from worker.gateway.tokens import ShownToken, TokenRedactor, WholeReply, add_token
from worker.protocol import (
    ErrorResponse,
    GeneratedTextResponse,
    PromptTokensResponse,
    ReasoningResponse,
    ResetResponse,
    RewrittenPromptResponse,
    TokenResponse,
)

T = TypeVar("T")

Piece = ShownToken | ReasoningResponse | PromptTokensResponse | ResetResponse | GeneratedTextResponse
Translator = Callable[[Piece], Iterable[Json]]
"""From one reply's pieces, in order, to a client's events."""


async def collect(service: ReplyService, replies: Sequence[Reply], *, with_tokens: bool) -> list[WholeReply]:
    async def whole(reply: Reply) -> WholeReply:
        tokens: list[ShownToken] = []
        prompt = None
        async with aclosing(_pieces(service, reply)) as pieces:
            async for piece in pieces:
                match piece:
                    case ShownToken() if with_tokens:
                        add_token(tokens, piece)
                    case ResetResponse():
                        tokens.clear()
                    case PromptTokensResponse():
                        prompt = piece.tokens
                    case GeneratedTextResponse():
                        return WholeReply(final=piece, tokens=tokens, prompt=prompt or ())
        raise ReplyNotFound

    return await _together([whole(reply) for reply in replies])


async def relay(
    service: ReplyService, replies: Sequence[Reply], translators: Sequence[Translator], stream: EventStream
) -> list[GeneratedTextResponse]:
    async def forward(reply: Reply, translate: Translator) -> GeneratedTextResponse:
        has_text = False
        async with aclosing(_pieces(service, reply)) as pieces:
            async for piece in pieces:
                if isinstance(piece, ShownToken | ReasoningResponse):
                    has_text = has_text or bool(piece.text)
                elif isinstance(piece, ResetResponse) and has_text:
                    raise ReplyDiverged  # These clients cannot take text back.
                if data := b"".join(map(frame, translate(piece))):
                    await stream.write(data)
                if isinstance(piece, GeneratedTextResponse):
                    return piece
        raise ReplyNotFound

    return await _together([forward(*pair) for pair in zip(replies, translators, strict=True)])


async def _pieces(service: ReplyService, reply: Reply) -> AsyncGenerator[Piece, None]:
    redactor, is_rewritten = TokenRedactor(), False
    async with aclosing(service.events(reply.id)) as events:
        async for event in events:
            match event:
                case TokenResponse():
                    for token in redactor.show(event):
                        yield token
                case ErrorResponse():
                    raise ReplyFailed(
                        event.error, code=event.code, retryable=event.retryable, field=event.field
                    )
                case RewrittenPromptResponse():
                    is_rewritten = True
                case PromptTokensResponse() if is_rewritten:
                    raise UnsupportedOption(
                        "a hook rewrote the prompt, so it is not shown", field="prompt_logprobs"
                    )
                case ReasoningResponse() | PromptTokensResponse() | ResetResponse() | GeneratedTextResponse():
                    yield event


async def _together(coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """All of the results, or the first failure as it was raised."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
