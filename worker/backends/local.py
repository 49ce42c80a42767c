"""The `Backend` in front of the engine: checks a request, submits it, and streams its tokens."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from worker.backends.base import Backend, BackendOptions
from worker.engine.detokenizer import Detokenizer, Vocabulary
from worker.engine.loading.loader import ModelInfo
from worker.engine.options import EngineOptions
from worker.engine.sampling.processors import PROCESSORS
from worker.engine.sequence import ImageSpan, Sequence
from worker.engine.thread import EngineThread
from worker.errors import BackendUnavailable, ContextOverflow, InvalidRequest, UnsupportedOption
from worker.interface import (
    Capabilities,
    GenerateStreamParameters,
    GenerateStreamRequest,
    GenerateStreamResponse,
    StreamDetails,
)
from worker.protocol import ScoredToken
from worker.telemetry import metrics

_OPTIONS = {*PROCESSORS, "seed", "logprobs", "top_n_tokens", "prompt_logprobs", "truncate", "ignore_eos"}
# How many tokens of a prompt are spelled out before other streams get a turn.
_SPELLED_AT_ONCE = 64


class LocalBackend(Backend):
    """Runs a model in this process. `async with` loads it, and raises `ConfigError` if it cannot."""

    def __init__(self, options: BackendOptions) -> None:
        self._options = options
        self._shares_cache = False
        # One thread, since a large image takes hundreds of megabytes while it is processed.
        self._image_thread = ThreadPoolExecutor(1, "images")
        self._loaded: tuple[EngineThread, ModelInfo] | None = None

    async def __aenter__(self) -> Self:
        thread = EngineThread(self._options)
        self._loaded = thread, await thread.start()
        self._shares_cache = EngineOptions.parse(self._options.settings).share_prefix_cache
        # Plain numbers, which are safe to read while the engine's thread steps. Pages that only hold a
        # cached prefix do not count as used.
        engine, scheduler = thread.engine, thread.engine.scheduler
        metrics.KV_CACHE_USED.read = lambda: 1 - scheduler.pool.free / scheduler.pool.total
        metrics.PREFIX_HITS.read = lambda: scheduler.reused_tokens
        metrics.PREFIX_QUERIES.read = lambda: scheduler.prompt_tokens
        metrics.DRAFTED.read = lambda: engine.drafted_tokens
        metrics.ACCEPTED.read = lambda: engine.accepted_tokens
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._loaded is not None:
            (thread, model), self._loaded = self._loaded, None
            if model.grammars is not None:
                model.grammars.close()
            await thread.stop()
            self._image_thread.shutdown(wait=False, cancel_futures=True)

    async def ready(self) -> Capabilities:
        _, model = self._running()
        if model.grammars is not None:
            model.grammars.check()
        return Capabilities(
            input="ids",
            options=frozenset(_OPTIONS - _lacking(model)),
            continues_grammar=True,
            continues_from="ids",
            media=frozenset({"image"} if model.images else ()),
            image_placeholder=model.images.placeholder if model.images else "",
            image_text=model.images.text if model.images else None,
            fingerprint=model.vocabulary.fingerprint,
            model_id=self._options.model,
            max_total_tokens=model.max_total_tokens,
            max_concurrency=model.max_concurrency,
        )

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        thread, model = self._running()
        sequence, detokenizer = _prepare(request, model)
        sequence.cache_scope = "" if self._shares_cache else request.tenant
        if request.images:
            sequence.images = await self._locate_images(request, sequence, model)
        grammar = sequence.parameters.grammar
        if model.grammars and grammar and not sequence.finish_reason:
            sequence.constraint = await model.grammars.compile(grammar, sequence.reply)
        generated = 0
        last = None
        # A reply may have been complete when it was cut.
        if (finish_reason := sequence.finish_reason) is None:
            with thread.submit(sequence) as results:
                while finish_reason is None:
                    result = await results.get()
                    if isinstance(result, Exception):
                        raise result
                    if not generated and sequence.prompt_logprobs:
                        yield GenerateStreamResponse(prompt_tokens=await _spell_prompt(sequence, model))
                    generated += 1
                    (token_id, logprob, likeliest), finish_reason = result
                    top = tuple(model.vocabulary.describe(*each) for each in likeliest)
                    tokens = detokenizer.push(token_id, logprob, top=top, last=finish_reason is not None)
                    if finish_reason is not None:
                        last = tokens.pop()
                    for token in tokens:
                        yield GenerateStreamResponse(token=token)
        details = StreamDetails(
            generated_tokens=generated,
            seed=sequence.parameters.seed,
            finish_reason=finish_reason,
            prompt_tokens=sequence.prompt_length,
            cached_tokens=min(sequence.cached_tokens or 0, sequence.prompt_length),
        )
        yield GenerateStreamResponse(token=last, details=details)

    async def _locate_images(
        self, request: GenerateStreamRequest, sequence: Sequence, model: ModelInfo
    ) -> tuple[ImageSpan, ...]:
        if model.images is None:
            raise UnsupportedOption("this model takes no images", field="input")
        prompt = sequence.tokens[: sequence.prompt_length]
        return await asyncio.get_running_loop().run_in_executor(
            self._image_thread, model.images.locate, prompt, request.images, self._image_thread
        )

    def _running(self) -> tuple[EngineThread, ModelInfo]:
        if self._loaded is None:
            raise BackendUnavailable("The model is not loaded.")
        self._loaded[0].check()
        return self._loaded


def _lacking(model: ModelInfo) -> set[str]:
    """The options that this model cannot honour."""
    # An encoder does not predict its input.
    lacks = {"grammar": model.grammars is None, "prompt_logprobs": model.is_encoder_decoder}
    return {option for option, lacked in lacks.items() if lacked}


def _prepare(request: GenerateStreamRequest, model: ModelInfo) -> tuple[Sequence, Detokenizer]:
    vocabulary = model.vocabulary
    if isinstance(request.inputs, str) or not request.inputs:
        raise InvalidRequest("the local backend needs at least one token id", field="inputs")
    parameters = _checked_parameters(request, model)
    inputs = request.inputs[-parameters.truncate :] if parameters.truncate else request.inputs
    if len(inputs) >= model.max_total_tokens:
        raise ContextOverflow(
            f"The prompt has {len(inputs)} tokens, which leaves no room for a reply "
            f"in a context of {model.max_total_tokens}."
        )
    prompt = _checked_ids("inputs", list(inputs), model)

    mid_text = not model.is_encoder_decoder and prompt[-1] not in vocabulary.special_ids
    reply = request.generated_ids
    if reply is None:
        reply = _retokenize(request.generated_text, vocabulary, mid_text=mid_text)
    reply = _checked_ids("generated", list(reply), model)
    detokenizer = Detokenizer(vocabulary, mid_text=mid_text)
    detokenizer.resume(reply, request.generated_text)

    budget = min(request.remaining_tokens, model.max_total_tokens - len(prompt) - len(reply))
    if model.is_encoder_decoder and vocabulary.eos_id not in (None, prompt[-1]):
        prompt += _checked_ids("inputs", [vocabulary.eos_id], model)

    sequence = Sequence(
        tokens=prompt + reply,
        prompt_length=len(prompt),
        max_length=len(prompt) + len(reply) + budget,
        parameters=parameters,
        # Nothing can follow a complete grammar, so its end is never ignored.
        end_ids=frozenset() if parameters.ignore_eos and not parameters.grammar else vocabulary.end_ids,
        prompt_logprobs=[None] if parameters.prompt_logprobs and not request.generated else None,
    )
    return sequence, detokenizer


def _checked_parameters(request: GenerateStreamRequest, model: ModelInfo) -> GenerateStreamParameters:
    defaults = {name: value for name, value in model.sampling_defaults.items() if name in request.unset}
    parameters = request.parameters.model_copy(update=defaults).normalized()
    for option in _lacking(model):
        if getattr(parameters, option):
            raise UnsupportedOption("this model does not support it", field=option)
    if max(parameters.logit_bias or [0]) >= model.predicted_ids:
        raise InvalidRequest(f"token ids must be from 0 to {model.predicted_ids - 1}", field="logit_bias")
    if parameters.do_sample and parameters.seed is None:
        # Small enough to survive JSON parsers that read every number as a double.
        return parameters.model_copy(update={"seed": secrets.randbits(53)})
    return parameters


async def _spell_prompt(sequence: Sequence, model: ModelInfo) -> tuple[ScoredToken, ...]:
    detokenizer, tokens = Detokenizer(model.vocabulary), []
    for position, logprob in enumerate(sequence.prompt_logprobs or ()):
        last = position == sequence.prompt_length - 1
        tokens += detokenizer.push(sequence.tokens[position], logprob, last=last)
        if position % _SPELLED_AT_ONCE == 0:
            await asyncio.sleep(0)
    return tuple(
        ScoredToken(text=token.text, log_prob=token.logprob, token_id=token.id, special=token.special)
        for token in tokens
    )


def _checked_ids(field: str, values: list[object], model: ModelInfo) -> list[int]:
    """The values as token ids. On a GPU, one id outside the embedding table would kill the process."""
    ids = [value for value in values if isinstance(value, int) and 0 <= value < model.embedded_ids]
    if len(ids) < len(values):
        raise InvalidRequest(f"token ids must be integers from 0 to {model.embedded_ids - 1}", field=field)
    return ids


def _retokenize(text: str, vocabulary: Vocabulary, *, mid_text: bool) -> list[int]:
    # Some tokenizers put a space in front of any text, which would double one that is there.
    ids = vocabulary.encode(text.removeprefix(" "))
    if Detokenizer(vocabulary, mid_text=mid_text).resume(ids, text) == text:
        return ids
    return vocabulary.encode(text)
