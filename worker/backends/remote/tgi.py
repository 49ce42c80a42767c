"""Text Generation Inference, on its native streaming route."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from worker.backends.base import BackendOptions
from worker.backends.remote.base import (
    DONE,
    GIVEN_UP,
    MAX_DOCUMENT_BYTES,
    UNFINISHED,
    RemoteBackend,
    count,
    finite,
    given_among,
    malformed,
    prompt_so_far,
    read_document,
    version_in,
    within_tgi_range,
)
from worker.errors import StreamBroken, UnsupportedOption
from worker.interface import (
    Capabilities,
    GenerateStreamRequest,
    GenerateStreamResponse,
    StreamDetails,
    Token,
)
from worker.net.http import read_json
from worker.net.sse import SseParser
from worker.protocol import ScoredToken

_SAME_NAMES = (
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "temperature",
    "top_k",
    "top_n_tokens",
    "top_p",
    "typical_p",
)
OPTIONS = frozenset(
    {*_SAME_NAMES, "extra", "grammar", "logprobs", "prompt_logprobs", "truncate", "watermark"}
)
# An older server ignores these without a word.
SINCE = {
    "prompt_logprobs": (0, 9),
    "truncate": (0, 9),
    "top_n_tokens": (1, 1),
    "frequency_penalty": (1, 4, 1),
    "grammar": (1, 4, 1),
}


class TgiProtocol(RemoteBackend):
    """The `/generate_stream` exchange, which other servers have taken up."""

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._route = options.route or "/generate_stream"

    @abstractmethod
    def _body(self, request: GenerateStreamRequest) -> dict[str, Any]: ...

    async def _generate(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        async with self._http.request("POST", self._route, self._body(request)) as response:
            await self._expect_events(response)
            parser = SseParser()
            while chunk := await response.content.readany():
                for event in parser.feed(chunk):
                    if (payload := self._payload(event)) is None:
                        continue
                    if payload is DONE:
                        raise StreamBroken(UNFINISHED)
                    token = _token(payload.get("token"))
                    if top := payload.get("top_tokens"):
                        token.top = _scored_tokens(top)
                    if payload.get("finished") is True and payload.get("details") is None:
                        # LightLLM, started without --use_tgi_api. A retry would go on past the end.
                        payload["details"] = {"finish_reason": payload.get("finish_reason")}
                    if payload.get("generated_text") is None and payload.get("details") is None:
                        yield GenerateStreamResponse(token=token)
                    else:
                        yield _last_response(token, payload, request)
                        return
        raise StreamBroken(UNFINISHED)


class TgiBackend(TgiProtocol):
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

    _max_input_tokens: int | None = None

    def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        if request.parameters.prompt_logprobs and not request.generated:
            return self._score_and_generate(request)
        return self._generate(request)

    async def _score_and_generate(
        self, request: GenerateStreamRequest
    ) -> AsyncGenerator[GenerateStreamResponse, None]:
        yield GenerateStreamResponse(prompt_tokens=await self._score_prompt(self._body(request)))
        async with aclosing(self._generate(request)) as items:
            async for item in items:
                yield item

    async def _describe(self) -> Capabilities:
        await self._check_route(self._route, api="TGI's")
        _, info = await read_document(self._http, "/info")
        model_id = info["model_id"] if isinstance(info.get("model_id"), str) else self._options.model
        version = version_in(info)
        # The first name replaced the second in TGI 2.1.
        self._max_input_tokens = count(info.get("max_input_tokens")) or count(info.get("max_input_length"))
        return Capabilities(
            input="text",
            options=frozenset(name for name in OPTIONS if version >= SINCE.get(name, ())),
            continues_from="text",
            adds_special_tokens=True,
            fingerprint=f"tgi:{model_id or ''}",
            model_id=model_id,
            max_input_tokens=self._max_input_tokens,
            max_total_tokens=count(info.get("max_total_tokens")),
        )

    def _body(self, request: GenerateStreamRequest) -> dict[str, Any]:
        given = request.parameters.normalized()
        # No stops: TGI takes only four, and misses one that ends inside a token. The caller matches them.
        parameters = given_among(_SAME_NAMES, given)
        for name in parameters.keys() & {"top_p", "typical_p"}:
            parameters[name] = within_tgi_range(parameters[name])
        if given.watermark:
            parameters["watermark"] = True
        if given.grammar:
            parameters["grammar"] = given.grammar.model_dump()
        if given.truncate:
            # The reply so far is part of the input now, and must not push more of the prompt out.
            keep = given.truncate + len(request.generated)
            parameters["truncate"] = min(keep, self._max_input_tokens or keep)
        parameters |= {
            "max_new_tokens": request.remaining_tokens,
            "do_sample": given.do_sample,
            "details": True,
        }
        body = {"inputs": prompt_so_far(request), "parameters": parameters | self._extra(request)}
        # The root route, which is all that some hosts expose, streams only when asked to.
        return body | {"stream": True} if self._route == "/" else body

    async def _score_prompt(self, body: dict[str, Any]) -> tuple[ScoredToken, ...]:
        """TGI refuses to score a prompt in a stream, so that takes a call of its own, for one token."""
        kept = {
            name: value for name, value in body["parameters"].items() if name in ("truncate", "adapter_id")
        }
        parameters = kept | {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
        route = self._route.removesuffix("_stream")
        async with self._http.request(
            "POST", route, {"inputs": body["inputs"], "parameters": parameters}
        ) as response:
            if response.status != 200:
                raise await self._refusal(response)
            answer = await read_json(response, most=MAX_DOCUMENT_BYTES)
        match answer:
            case {"details": {"prefill": list(prefill)}} | [{"details": {"prefill": list(prefill)}}] if (
                prefill
            ):
                return _scored_tokens(prefill)
        raise UnsupportedOption("the model server did not score the prompt", field="prompt_logprobs")


def _token(fields: object) -> Token:
    if not isinstance(fields, dict) or not isinstance(text := fields.get("text"), str):
        raise malformed()
    token_id = count(fields.get("id"))
    return Token(
        text=text,
        id=-1 if token_id is None else token_id,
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
    token: Token, payload: dict[str, Any], request: GenerateStreamRequest
) -> GenerateStreamResponse:
    whole_text, details = payload.get("generated_text"), payload.get("details")
    if not isinstance(details, dict) or not isinstance(whole_text, str | None):
        raise malformed()
    reason = details.get("finish_reason")
    if reason == "stop":  # LightLLM's word for the end token. It is sent no stop sequences.
        reason = "eos_token"
    if reason not in ("length", "eos_token", "stop_sequence"):
        raise StreamBroken(GIVEN_UP)
    if "special" not in payload["token"] and reason == "eos_token" and whole_text is not None:
        # Some look-alikes do not mark the end token, but like TGI they leave it out of the whole text.
        token.special = not whole_text.rstrip().endswith(token.text.strip())
    prompt_tokens = count(details.get("input_length", details.get("prompt_tokens")))
    return GenerateStreamResponse(
        token=token,
        generated_text=whole_text,
        details=StreamDetails(
            finish_reason=reason,
            generated_tokens=count(details.get("generated_tokens")) or 0,
            seed=count(details.get("seed")),
            prompt_tokens=request.prompt_tokens_in(prompt_tokens),
        ),
    )
