"""What the worker expects of any backend, as tests.

class TestMine(BackendContract):
    @pytest_asyncio.fixture
    async def backend(self):
        async with MyBackend(BackendOptions(urls=(URL,))) as backend:
            yield backend
"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import pytest

from worker.backends.base import Backend
from worker.errors import InvalidRequest, UnsupportedOption
from worker.interface import GenerateStreamParameters, GenerateStreamRequest, StreamDetails, Token
from worker.protocol import OPTIONS, Message, ScoredToken, Trait, fields_with

_EXAMPLES: dict[str, Any] = {name: it.example for name, it in OPTIONS.items() if it.example is not None}
_FOR_TEMPLATE = fields_with(Trait.TEMPLATE, GenerateStreamParameters)


@dataclass
class _Reply:
    """All that one stream brought."""

    tokens: list[Token]
    details: StreamDetails
    prompt: list[ScoredToken]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens if not token.special)


@pytest.mark.asyncio
class BackendContract:
    """The tests that every backend has to pass. A subclass has a `backend` fixture that yields it, entered.

    Its greedy reply to `prompt` must be repeatable, and longer than `budget` tokens. The reply may have
    reasoning if the backend `continues_reasoning`.
    """

    prompt = "Count from one to twenty, in words, and put a comma after each of them."
    budget = 6
    deadline = 60.0
    """Seconds for any one wait."""

    def encode(self, text: str) -> list[int]:
        """Override it for a backend that takes token ids."""
        raise NotImplementedError

    def running(self) -> int | None:
        """Override it to say how many replies the server is working on, if the test can see that."""
        return None

    async def test_ready_declares_known_options_and_the_same_each_time(self, backend: Backend) -> None:
        capabilities = await backend.ready()
        assert capabilities.options <= {*_EXAMPLES, "tools"}
        assert await backend.ready() == capabilities

    async def test_a_reply_keeps_to_its_budget(self, backend: Backend) -> None:
        reply = await self._ask(backend)
        assert reply.text
        assert reply.details.finish_reason == "length"
        assert len(reply.tokens) <= reply.details.generated_tokens <= self.budget

    async def test_a_raw_prompt_in_any_script_is_taken(self, backend: Backend) -> None:
        assert (await self._ask(backend, f"Grüße, 你好 🙂\u2028 {self.prompt}", raw=True)).details

    async def test_replies_at_once_do_not_mix(self, backend: Backend) -> None:
        prompts = [self.prompt, f"Please. {self.prompt}"]
        alone = [(await self._ask(backend, prompt)).text for prompt in prompts]
        together = await asyncio.gather(*(self._ask(backend, prompt) for prompt in prompts))
        assert [reply.text for reply in together] == alone

    async def test_a_continuation_brings_only_the_rest(self, backend: Backend) -> None:
        whole = await self._ask(backend)
        if (await backend.ready()).continues_from is None:
            assert (await self._ask(backend)).text == whole.text
            return
        for cut in (1, len(whole.tokens) // 2):
            rest = await self._ask(backend, generated=whole.tokens[:cut])
            assert "".join(token.text for token in whole.tokens[:cut]) + rest.text == whole.text
            assert rest.tokens[0].reasoning == whole.tokens[cut].reasoning
            assert rest.details.finish_reason == "length"
            assert rest.details.generated_tokens <= self.budget - cut

    async def test_every_declared_option_is_taken(self, backend: Backend) -> None:
        declared = (await backend.ready()).options - {"tools"}
        # A grammar cannot end while the end token is banned.
        for names in (declared - {"grammar"}, declared & {"grammar"}):
            examples = {name: _EXAMPLES[name] for name in names - _FOR_TEMPLATE}
            assert (await self._ask(backend, do_sample=True, **examples)).details.generated_tokens > 0

        for name in declared & _FOR_TEMPLATE:
            # Some servers show only by refusing that they lack it. Named so, it is dropped from the job.
            try:
                assert (await self._ask(backend, **{name: _EXAMPLES[name]})).details.generated_tokens > 0
            except UnsupportedOption as refusal:
                assert refusal.field == name  # noqa: PT017

    async def test_declared_log_probabilities_arrive(self, backend: Backend) -> None:
        names = (await backend.ready()).options & {"logprobs", "top_n_tokens", "prompt_logprobs"}
        reply = await self._ask(backend, **{name: _EXAMPLES[name] for name in names})
        assert bool(reply.prompt) == ("prompt_logprobs" in names)
        for token in [token for token in reply.tokens if not token.reasoning]:
            assert len(token.top) == (2 if "top_n_tokens" in names else 0)
            assert "logprobs" not in names or (token.logprob is not None and token.logprob <= 0)

    async def test_a_jobs_extra_cannot_raise_the_budget(self, backend: Backend) -> None:
        takes_extra = "extra" in (await backend.ready()).options
        for name in ("max_new_tokens", "max_tokens", "n_predict") if takes_extra else ():
            with suppress(InvalidRequest):
                reply = await self._ask(backend, extra={name: self.budget + 3})
                assert reply.details.generated_tokens <= self.budget

    async def test_closing_a_stream_stops_the_work(self, backend: Backend) -> None:
        request = await self._request(backend, max_new_tokens=200)
        async with asyncio.timeout(self.deadline), aclosing(backend.stream(request)) as stream:
            await anext(stream)
        await self._is_free_again(backend)

    async def test_cancelling_a_reader_stops_the_work(self, backend: Backend) -> None:
        request = await self._request(backend, max_new_tokens=200)
        reader = asyncio.create_task(self._read(backend, request))
        await asyncio.sleep(0)
        was_running = reader.cancel()
        await asyncio.wait([reader], timeout=self.deadline)
        assert reader.cancelled() == was_running
        await self._is_free_again(backend)

    async def _is_free_again(self, backend: Backend) -> None:
        async with asyncio.timeout(self.deadline):
            while self.running():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        assert (await self._ask(backend)).text

    async def _request(
        self,
        backend: Backend,
        prompt: str | None = None,
        *,
        raw: bool = False,
        generated: Sequence[Token] = (),
        **parameters: Any,
    ) -> GenerateStreamRequest:
        text, form = prompt or self.prompt, (await backend.ready()).input
        inputs: str | list[int] | list[Message] = text
        if form == "ids":
            inputs = self.encode(text)
        elif form == "messages" and not raw:
            inputs = [Message(role="user", content=text)]
        thought = tuple(token for token in generated if token.reasoning)
        answer = tuple(token for token in generated if not token.reasoning)
        defaults = {"max_new_tokens": self.budget - len(thought), "do_sample": False}
        given = GenerateStreamParameters(**defaults | parameters)
        return GenerateStreamRequest(inputs=inputs, parameters=given, generated=answer, reasoning=thought)

    async def _ask(self, backend: Backend, prompt: str | None = None, **request: Any) -> _Reply:
        return await self._read(backend, await self._request(backend, prompt, **request))

    async def _read(self, backend: Backend, request: GenerateStreamRequest) -> _Reply:
        async with asyncio.timeout(self.deadline):
            items = [item async for item in backend.stream(request)]
        details = items[-1].details if items else None
        assert details is not None, "a stream ends in a response with details"
        assert not any(item.is_end for item in items[:-1]), "nothing follows the end"
        tokens = [item.token for item in items if item.token is not None]
        return _Reply(tokens, details, [token for item in items for token in item.prompt_tokens])
