"""Text Generation Inference, on its native streaming route."""

from collections.abc import AsyncGenerator

from worker.backends.base import BackendOptions
from worker.backends.remote.base import (
    DONE,
    MediaKinds,
    RemoteBackend,
    StreamSettings,
    given_among,
    prompt_so_far,
)
from worker.backends.remote.budget import first_budget, smaller_budget
from worker.backends.remote.errors import GIVEN_UP, UNFINISHED, meanings, own_words
from worker.backends.remote.probes import MAX_DOCUMENT_BYTES, TgiLinkProbe, read_document
from worker.backends.remote.tgi_facts import (
    MAX_GRAMMAR_TOKENS,
    TGI_WORDING,
    tgi_grammar,
    tgi_media,
    within_tgi_range,
    without_image_links,
)
from worker.backends.remote.values import Json, count, finite, malformed, string, token_id, version_in
from worker.errors import ChatWorkerError, ConfigError, InvalidRequest, StreamBroken, UnsupportedOption
from worker.interface import (
    IMAGE_MARK,
    Capabilities,
    GenerateStreamRequest,
    GenerateStreamResponse,
    StreamDetails,
    Token,
)
from worker.net.http import read_json
from worker.net.sse import SseParser
from worker.protocol import ScoredToken

# An older server ignores these without a word.
SINCE = {
    "prompt_logprobs": (0, 9),
    "truncate": (0, 9),
    "top_n_tokens": (1, 1),
    "frequency_penalty": (1, 4, 1),
    "grammar": (1, 4, 1),
}
_SAMPLING = ("temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty", "seed")
OPTIONS = frozenset({*_SAMPLING, *SINCE, "extra", "logprobs", "watermark"})


class TgiSettings(StreamSettings, frozen=True):
    """The `--backend-option`s of the `tgi` backend."""

    media: MediaKinds | None = None


class TgiBackend(RemoteBackend):
    """TGI's `/generate_stream`. A server that has adapted this API gets a subclass."""

    kind = "tgi"
    reserved = frozenset(
        {
            "best_of",
            "decoder_input_details",
            "details",
            "inputs",
            "max_new_tokens",
            "return_full_text",
            "stream",
        }
    )
    operator_only = frozenset({"adapter_id", "model"})
    _wording = TGI_WORDING

    def __init__(self, options: BackendOptions, settings: StreamSettings | None = None) -> None:
        settings = settings or TgiSettings.parse(options.settings)
        super().__init__(options, settings)
        self._media = settings.media if isinstance(settings, TgiSettings) else None
        if self._media and "file" in self._media:
            raise ConfigError("--backend-option media: TGI takes images, but no files.")
        self._route = options.route or "/generate_stream"
        self._max_input_tokens: int | None = None
        self._version: tuple[int, ...] = ()
        self._links = TgiLinkProbe()

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        budget, has_begun = first_budget(request.remaining_tokens, self._context_tokens()), False
        if request.parameters.grammar and self._version >= (3, 0):
            budget = min(budget, MAX_GRAMMAR_TOKENS)
        if request.parameters.prompt_logprobs and not request.generated:
            yield GenerateStreamResponse(prompt_tokens=await self._score_prompt(self._body(request, budget)))
        while True:
            try:
                async with self._http.request("POST", self._route, self._body(request, budget)) as response:
                    await self._expect(response, "text/event-stream")
                    parser = SseParser()
                    while chunk := await response.content.readany():
                        for event in parser.feed(chunk):
                            if (payload := self._payload(event)) is None:
                                continue
                            item, has_begun = self._read(payload, request), True
                            yield item
                            if item.details is not None:
                                return
                        if has_begun:
                            self._http.allow_batching(response)
                raise StreamBroken(UNFINISHED)
            except (InvalidRequest, StreamBroken) as failure:
                error = failure if has_begun else await self._explain(failure, request, budget)
                if has_begun or not isinstance(error, InvalidRequest):
                    raise
                if not (
                    smaller := smaller_budget(meanings(self._wording, own_words(error)), request, budget)
                ):
                    raise error from None
                budget = smaller

    async def _explain(
        self, failure: ChatWorkerError, request: GenerateStreamRequest, budget: int
    ) -> ChatWorkerError:
        """What a failure before the first token really means. TGI always says so itself."""
        return failure

    def _read(self, payload: Json, request: GenerateStreamRequest) -> GenerateStreamResponse:
        if payload is DONE:
            raise StreamBroken(UNFINISHED)
        token = _token(payload.get("token"))
        if top := payload.get("top_tokens"):
            token.top = _scored_tokens(top)
        details = self._details_in(payload)
        if details is None and payload.get("generated_text") is None:
            return GenerateStreamResponse(token=token)
        return _last_response(token, payload, details, request)

    async def _describe(self) -> Capabilities:
        await self._check_health("/health")
        if self._capabilities is None:
            await self._check_route(self._route, api="TGI's")
        _, info = await read_document(self._http, "/info")
        model_id = info["model_id"] if isinstance(info.get("model_id"), str) else self._options.model
        self._version = version_in(info)
        await self._links.update(self._http, info)
        # The first name replaced the second in TGI 2.1.
        self._max_input_tokens = count(info.get("max_input_tokens")) or count(info.get("max_input_length"))
        return Capabilities(
            input="text",
            options=frozenset(name for name in OPTIONS if self._version >= SINCE.get(name, ())),
            continues_from="text",
            media=tgi_media(info) if self._media is None else self._media,
            adds_special_tokens=True,
            fingerprint=f"tgi:{model_id or ''}",
            model_id=model_id,
            max_input_tokens=self._max_input_tokens,
            max_total_tokens=count(info.get("max_total_tokens")),
        )

    def _details_in(self, payload: Json) -> object:
        """The details of the stream's last event, in TGI's words. `None` for any other event."""
        return payload.get("details")

    def _body(self, request: GenerateStreamRequest, budget: int) -> Json:
        do_sample = request.parameters.normalized().do_sample
        fixed = {"max_new_tokens": budget, "do_sample": do_sample, "details": True}
        parameters = self._parameters(request) | fixed | self._extra(request)
        body = {"inputs": self._inputs(request), "parameters": parameters}
        # The root route, which is all that some hosts expose, streams only when asked to.
        return body | {"stream": True} if self._route == "/" else body

    def _inputs(self, request: GenerateStreamRequest) -> str:
        """The prompt with the reply so far. TGI takes an image as a Markdown link to its data URL."""
        prompt = prompt_so_far(request)
        if self._links.may_fetch:
            prompt = without_image_links(prompt)
        first, *texts = prompt.split(IMAGE_MARK, len(request.images))
        rest = (f"![]({image.url}){text}" for image, text in zip(request.images, texts, strict=True))
        return "".join([first, *rest])

    def _parameters(self, request: GenerateStreamRequest) -> Json:
        """The job's options. No stops: TGI takes only four, and misses one that ends inside a token."""
        given = request.parameters.normalized()
        parameters = given_among((*_SAMPLING, "top_n_tokens"), given)
        for name in parameters.keys() & {"top_p", "typical_p"}:
            parameters[name] = within_tgi_range(parameters[name])
        if given.watermark:
            parameters["watermark"] = True
        if given.grammar:
            parameters["grammar"] = tgi_grammar(given.grammar)
        if given.truncate:
            # The reply so far is part of the input now, and must not push more of the prompt out.
            keep = given.truncate + len(request.generated)
            parameters["truncate"] = min(keep, self._max_input_tokens or keep)
        return parameters

    async def _score_prompt(self, body: Json) -> tuple[ScoredToken, ...]:
        """TGI refuses to score a prompt in a stream, so that takes a call of its own, for one token."""
        kept = {name: it for name, it in body["parameters"].items() if name in ("truncate", "adapter_id")}
        parameters = kept | {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
        scoring = {"inputs": body["inputs"], "parameters": parameters}
        async with self._http.request("POST", self._route.removesuffix("_stream"), scoring) as response:
            await self._expect(response, "application/json")
            answer = await read_json(response, most=MAX_DOCUMENT_BYTES)
        match answer:
            case {"details": {"prefill": [_, *_] as scores}} | [{"details": {"prefill": [_, *_] as scores}}]:
                return _scored_tokens(scores)
        problem = "the model server did not score the prompt. TGI 3 needs --enable-prefill-logprobs for that"
        raise UnsupportedOption(problem, field="prompt_logprobs")


def _token(fields: object) -> Token:
    if not isinstance(fields, dict):
        raise malformed()
    return Token(
        text=string(fields.get("text")),
        id=token_id(fields.get("id")),
        logprob=finite(fields.get("logprob")),
        special=fields.get("special") is True,
    )


def _scored_tokens(entries: object) -> tuple[ScoredToken, ...]:
    if not isinstance(entries, list):
        raise malformed()
    return tuple(
        ScoredToken(text=token.text, log_prob=token.logprob, token_id=token.id, special=token.special)
        for token in map(_token, entries)
    )


def _last_response(
    token: Token, payload: Json, details: object, request: GenerateStreamRequest
) -> GenerateStreamResponse:
    whole_text = payload.get("generated_text")
    if not isinstance(details, dict) or not isinstance(whole_text, str | None):
        raise malformed()
    reason = details.get("finish_reason")
    if reason == "stop":  # Look-alikes borrow OpenAI's words. They are sent no stop sequences.
        reason = "eos_token"
    if reason not in ("length", "eos_token", "stop_sequence"):
        raise StreamBroken(GIVEN_UP)
    if "special" not in payload["token"] and reason == "eos_token" and whole_text is not None:
        # Some look-alikes do not mark the end token, but like TGI they leave it out of the whole text.
        token.special = not whole_text.rstrip().endswith(token.text.strip())
    prompt_tokens = count(details.get("input_length", details.get("prompt_tokens")))
    ending = StreamDetails(
        finish_reason=reason,
        generated_tokens=count(details.get("generated_tokens")) or 0,
        seed=count(details.get("seed")),
        prompt_tokens=request.prompt_tokens_in(prompt_tokens),
    )
    return GenerateStreamResponse(token=token, generated_text=whole_text, details=ending)
