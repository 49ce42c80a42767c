"""Turns a job's input into what its backend takes, off the event loop."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from worker.errors import ContextOverflow
from worker.interface import IMAGE_MARK, Capabilities
from worker.prompting.builder import PromptBuilder
from worker.prompting.cancellation import run_until
from worker.prompting.fitting import TokenLimits
from worker.prompting.prompt import Prompt, PromptRequest
from worker.prompting.template import ChatTemplate
from worker.prompting.token_ids import DecodedPrompt
from worker.protocol import Message, WorkParameters, media_of

MAX_COUNTED_TOKENS = 2**18
"""The longest prompt that is counted, unless the model reads more. Tokenizing takes much memory."""
_MAX_SHORT_INPUT_CHARS = 2**15


class Prompter:
    """Builds prompts in threads, for all of a worker's replies.

    Without a tokenizer nothing is counted, so a server's refusal is the only sign of too long a chat.
    """

    def __init__(
        self, template: ChatTemplate, *, max_input: int | None = None, max_total: int | None = None
    ) -> None:
        self.template = template
        self._limits = max_input, max_total
        # Long inputs have a thread of their own, so that they keep no short one waiting.
        self._threads = {long: ThreadPoolExecutor(1, "prompter") for long in (False, True)}

    @property
    def can_count(self) -> bool:
        return self.template.tokenizer is not None

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(wait=False, cancel_futures=True)

    async def build(self, request: PromptRequest, capabilities: Capabilities) -> Prompt:
        """The prompt for one pass. Raises `InvalidRequest`, or its subclass `ContextOverflow`.

        Cancelling the call also stops the work in its thread.
        """
        return await self._build(request, capabilities, TokenLimits.of(capabilities, *self._limits))

    async def build_whole(self, request: PromptRequest, capabilities: Capabilities) -> Prompt:
        """Like `build`, but with every message, for a caller who wants to know whether they would fit."""
        limit = max(TokenLimits.of(capabilities, *self._limits).prompt, MAX_COUNTED_TOKENS)
        whole = request.parameters.model_copy(update={"on_overflow": "error", "keep_all_turns": True})
        with suppress(ContextOverflow):
            return await self._build(
                replace(request, parameters=whole), capabilities, TokenLimits(limit, math.inf)
            )
        raise ContextOverflow(f"a worker counts at most {limit:.0f} tokens.", field="input")

    async def _build(self, request: PromptRequest, capabilities: Capabilities, limits: TokenLimits) -> Prompt:
        cancelled = threading.Event()

        def build() -> Prompt:
            return PromptBuilder(self.template, request, capabilities, limits).build()

        is_long = request.size > _MAX_SHORT_INPUT_CHARS or bool(media_of(request.input))
        if not is_long and capabilities.input == "messages" and self.template.tokenizer is None:
            return build()  # Nothing is rendered or counted, so the change of thread would take longer.
        thread = self._threads[is_long]
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, run_until, cancelled, build)
        finally:
            cancelled.set()

    async def decode(self, input: str | list[Message]) -> str:
        """The text of a raw prompt that is token ids. Raises `InvalidRequest`."""
        thread = self._threads[len(input) > _MAX_SHORT_INPUT_CHARS]
        return await asyncio.get_running_loop().run_in_executor(
            thread, DecodedPrompt.read, input, self.template
        )

    async def render(self, input: str | list[Message]) -> str:
        """The input as the text that the model would read."""
        request = PromptRequest(input=input, parameters=WorkParameters(on_overflow="cut"))
        return str((await self.build(request, Capabilities(input="text"))).inputs).replace(
            IMAGE_MARK, "[image]"
        )
