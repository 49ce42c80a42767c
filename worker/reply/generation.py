"""One pass of the model, however many attempts and workers it takes.

A first try, a retry, a broken stream and a takeover are the same here: go on from the journal.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from time import monotonic

from loguru import logger

from worker._util.backoff import jittered_delays
from worker.backends.base import Backend
from worker.errors import BackendError, BackendOverloaded, InvalidRequest, StreamBroken
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse, StreamDetails, Token
from worker.plugins.base import Hooks
from worker.prompting.builder import Prompt
from worker.protocol import (
    FinishReason,
    PromptTokensResponse,
    ReasoningResponse,
    TokenResponse,
    UncheckedCall,
    Usage,
    storable,
)
from worker.reply import hooks
from worker.reply.journal import Journal
from worker.reply.output import OutputParser
from worker.reply.replay import Diverged, Replay, without_half_made_character
from worker.reply.watchdog import Watchdog
from worker.telemetry import metrics

MAX_PASS_CHARS = 2**22

Vet = Callable[[Sequence[UncheckedCall]], tuple[UncheckedCall, ...] | None]
"""Picks the calls to act on. With `None` the pass counts as having made none."""


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """In seconds."""

    first_token: float = 120.0
    stall: float = 60.0
    retry: float = 30.0
    """How long a backend may keep failing without a new token."""
    first_retry: float = 0.05


class Generation:
    def __init__(
        self,
        journal: Journal,
        backend: Backend,
        capabilities: Capabilities,
        request: GenerateStreamRequest,
        prompt: Prompt,
        *,
        hooks: Hooks,
        vet: Vet,
        timeouts: Timeouts,
        on_trouble: Callable[[], None],
    ) -> None:
        self._journal = journal
        self._backend = backend
        self._request = request
        self._prompt = prompt
        self._hooks = hooks
        self._vet = vet
        self._timeouts = timeouts
        self._on_trouble = on_trouble
        self._budget = request.parameters.max_new_tokens
        self._stops = journal.job.request.parameters.stop
        constrained = request.parameters.grammar is not None and not capabilities.continues_grammar
        self._continues_from = None if constrained else capabilities.continues_from
        self._parser = self._new_parser()
        self._characters = self._reasoning_ahead = 0
        self._ended = False

    async def run(self) -> None:
        """Returns once the journal has the pass's ending. Raises what it cannot retry away."""
        await self._catch_up()
        journal = self._journal
        failing_since, progress = None, -1
        while not self._ended:
            if journal.open_tokens >= self._budget:
                await self._emit(None, "length")
                return
            try:
                # In a task of its own, each token resumes fewer frames.
                await asyncio.create_task(self._attempt())
            except BackendError as error:
                if not error.retryable:
                    raise
                self._on_trouble()
                # Only getting further than ever counts, or a reply that breaks after each reset never ends.
                if failing_since is None or journal.open_tokens > progress:
                    failing_since, progress = monotonic(), journal.open_tokens
                    delays = jittered_delays(self._timeouts.first_retry, 2.0)
                asked = error.retry_after if isinstance(error, BackendOverloaded) else None
                delay = max(next(delays), asked or 0)
                if monotonic() + delay - failing_since > self._timeouts.retry:
                    raise
                # A server's message may quote the chat.
                logger.warning("The backend failed with {}. Trying again in {:.2f} s.", error.code, delay)
                logger.trace("{}", error)
                metrics.RETRIES.labels(error.code).inc()
                await asyncio.sleep(delay)

    def _new_parser(self) -> OutputParser:
        new_reader = self._prompt.new_reader
        return OutputParser(self._stops, new_reader and new_reader(), by_sentence=bool(self._hooks.on_text))

    async def _catch_up(self) -> None:
        journal = self._journal
        await journal.restore_settled_text()
        thoughts = [reasoning for _, reasoning in map(self._parser.feed, journal.raw_tokens()) if reasoning]
        # A worker can die between a token and its reasoning, which come in either order.
        self._reasoning_ahead = max(journal.reasoning_events - len(thoughts), 0)
        for reasoning in thoughts[journal.reasoning_events :]:
            await self._show_reasoning(reasoning)

    async def _attempt(self) -> None:
        logged = self._journal.raw_tokens()
        if (continuation := self._continuation(logged)) is not None:
            try:
                await self._stream(*continuation)
                return
            except InvalidRequest as error:
                logger.info("The backend refused to continue ({}), so the reply is made again", error.code)
                self._continues_from = None
        await self._stream(self._request, self._journal.raw_tokens())

    def _continuation(self, logged: list[Token]) -> tuple[GenerateStreamRequest, Sequence[Token]] | None:
        """The request for the rest, and the logged tokens that it will bring again."""
        by_ids = self._continues_from == "ids" and all(token.id >= 0 for token in logged)
        kept = logged if by_ids else without_half_made_character(logged)
        answer = tuple(token for token in kept if not token.reasoning)
        if self._continues_from is None or not answer:
            return None
        budget = self._budget - (len(kept) - len(answer))
        parameters = self._request.parameters.model_copy(update={"max_new_tokens": budget})
        return replace(self._request, parameters=parameters, generated=answer), logged[len(kept) :]

    async def _stream(self, request: GenerateStreamRequest, repeated: Sequence[Token]) -> None:
        replay = Replay(repeated) if repeated else None
        already_counted = self._journal.open_tokens - len(repeated)
        watchdog = Watchdog(self._timeouts.first_token, self._timeouts.stall)
        async with watchdog.watching(), aclosing(self._backend.stream(request)) as stream:
            async for response in stream:
                watchdog.waiting_since = None
                token = response.token
                if token is not None:
                    if not watchdog.has_begun:
                        watchdog.has_begun = True
                        self._journal.first_token_at = self._journal.first_token_at or monotonic()
                    token.text = storable(token.text)
                if response.error is not None:
                    raise StreamBroken(f"The backend failed: {response.error[:400]}")
                if response.prompt_tokens and not self._journal.has_prompt_tokens:
                    await self._journal.send(
                        PromptTokensResponse(request_id=self._journal.id, tokens=response.prompt_tokens)
                    )
                is_end = response.details is not None or response.generated_text is not None
                if replay is not None:
                    token, replay = await self._compare(replay, token, is_end)
                if is_end and not self._ended:
                    await self._end(token, response, already_counted)
                elif token is not None and not self._ended:
                    await self._emit(token)
                if self._ended:
                    return
                watchdog.waiting_since = monotonic()
        raise StreamBroken("The backend ended its stream before the reply was finished.")

    async def _compare(
        self, replay: Replay, token: Token | None, is_end: bool
    ) -> tuple[Token | None, Replay | None]:
        """What is new in the token, and the replay if it goes on."""
        try:
            new = None if token is None else replay.absorb(token)
            # A stream of tokens without text would never end the replay.
            if replay.is_behind and (is_end or len(replay.seen) > self._budget):
                raise Diverged
            return new, replay if new is None else None
        except Diverged:
            await self._journal.restart_pass()
        logger.warning("The backend wrote something else this time, so the reader is told to start over")
        metrics.RESETS.inc()
        self._parser, self._characters, self._reasoning_ahead = self._new_parser(), 0, 0
        for earlier in replay.seen if token is None else replay.seen[:-1]:
            if not self._ended:
                await self._emit(earlier)
        return token, None

    async def _end(self, token: Token | None, response: GenerateStreamResponse, already_counted: int) -> None:
        details = response.details or StreamDetails(generated_tokens=0, finish_reason="eos_token")
        counted = Usage(details.prompt_tokens, min(already_counted + details.generated_tokens, self._budget))
        await self._emit(token, details.finish_reason, details.tool_calls, counted)

    async def _emit(
        self,
        token: Token | None,
        reason: FinishReason | None = None,
        calls: Sequence[UncheckedCall] = (),
        counted: Usage | None = None,
    ) -> None:
        journal, parser = self._journal, self._parser
        if token is not None and journal.open_tokens >= self._budget:
            token, reason = None, "length"
        if token is None:
            event, reasoning = TokenResponse(request_id=journal.id, text="", generated=False), ""
        else:
            self._characters += len(token.text)
            if self._characters > MAX_PASS_CHARS:
                raise BackendError(f"The backend's reply is longer than {MAX_PASS_CHARS} characters.")
            event = token.to_token_response(journal.id)
            event.text, reasoning = parser.feed(token)
        if reason is not None or parser.ended:
            if counted is not None:
                unseen = counted.completion_tokens - journal.open_tokens - event.generated
                event.unseen_tokens = 0 if parser.ended else max(unseen, 0)
                event.prompt_tokens = None if journal.state.prompt_tokens else counted.prompt_tokens
            reasoning += self._close(event, reason, calls)
        if reasoning and (self._ended or event.text):
            await self._show_reasoning(reasoning)
            reasoning = ""
        if self._hooks.on_text:
            event.text = await hooks.on_text(self._hooks, event.text, journal.job.request)
        if token is not None and event.text != token.text:
            event.raw_text, event.reasoning = token.text, token.reasoning
        if event.generated or event.text or event.finish_reason == "tool_calls":
            await journal.send(event)
        else:
            journal.note(event)  # The final event follows at once, and says the same.
        if reasoning:
            await self._show_reasoning(reasoning)

    def _close(
        self, event: TokenResponse, reason: FinishReason | None, calls: Sequence[UncheckedCall]
    ) -> str:
        """Make the event the pass's ending. Returns the reasoning that was held back."""
        self._ended = True
        parser = self._parser
        cut_short = reason == "length" and not parser.ended
        answer, reasoning = parser.finish()
        event.text += answer
        if parser.stopped and not (event.special and reason == "eos_token"):
            event.finish_reason = "stop_sequence"
        elif cut_short:
            event.finish_reason = "length"
        elif (written := [*calls, *parser.calls]) and (vetted := self._vet(written)) is not None:
            event.finish_reason, event.calls = "tool_calls", vetted
        else:
            event.finish_reason = "stop_sequence" if reason == "stop_sequence" else "eos_token"
        return reasoning

    async def _show_reasoning(self, text: str) -> None:
        if self._reasoning_ahead:
            self._reasoning_ahead -= 1
            return
        text = await hooks.on_text(self._hooks, text, self._journal.job.request)
        await self._journal.send(ReasoningResponse(request_id=self._journal.id, text=text))
