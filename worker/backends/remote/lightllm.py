"""LightLLM, started with `--use_tgi_api`."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from worker.backends.base import BackendOptions
from worker.backends.remote.base import RemoteSettings, given_among, prompt_so_far
from worker.backends.remote.probes import read_document
from worker.backends.remote.tgi import TgiBackend
from worker.backends.remote.values import Json, count
from worker.errors import BackendError, ContextOverflow, StreamBroken
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse

# Each is always sent, since the server would take a missing one from the model's generation config.
_NEUTRAL = {
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1.0,
}
# It also takes seed, typical_p, truncate and watermark, and ignores them.
OPTIONS = frozenset({*_NEUTRAL, "extra", "grammar", "ignore_eos", "logprobs"})
_MIN_CONTEXT_TOKENS = 2048


class LightLlmSettings(RemoteSettings, frozen=True):
    """The `--backend-option`s of the `lightllm` backend."""

    grammar: bool = False
    """The server was started for grammars. Otherwise it ignores them, and it does not say which it does."""


class LightLlmBackend(TgiBackend):
    """LightLLM's version of TGI's API, which has other options and another last event."""

    kind = "lightllm"
    reserved = frozenset({"best_of", "details", "inputs", "max_new_tokens", "n", "return_details", "stream"})
    operator_only = frozenset(
        {"group_request_id", "model", "move_kv_to_decode_node", "suggested_dp_index", "add_special_tokens"}
    )

    def __init__(self, options: BackendOptions) -> None:
        self._settings = LightLlmSettings.parse(options.settings)
        super().__init__(options, self._settings)

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        started = False
        try:
            async with aclosing(super().stream(request)) as items:
                async for item in items:
                    started = True
                    yield item
        except StreamBroken:
            if not started:
                await self._raise_if_too_long(request)
            raise

    async def _describe(self) -> Capabilities:
        await self._check_health("/health")
        if self._capabilities is None:
            await self._check_route(self._route, api="LightLLM's")
        _, named = await read_document(self._http, "/get_model_name")
        label = str(named.get("model_name") or "")
        return Capabilities(
            input="text",
            options=OPTIONS if self._settings.grammar else OPTIONS - {"grammar"},
            continues_from="text",
            adds_special_tokens=True,
            fingerprint=f"lightllm:{label or self._options.model or ''}",
            # The server's label for its model seldom says where to find the tokenizer.
            model_id=self._options.model or label or None,
            max_total_tokens=self._options.max_context,
        )

    def _details_in(self, payload: Json) -> object:
        if payload.get("finished") is True and payload.get("details") is None:
            # It was started without --use_tgi_api. A retry would go on past the end.
            return {"finish_reason": payload.get("finish_reason")}
        return payload.get("details")

    def _body(self, request: GenerateStreamRequest) -> Json:
        body = super()._body(request)
        if "multimodal_params" in body["parameters"]:
            body["multimodal_params"] = body["parameters"].pop("multimodal_params")
        return body

    def _parameters(self, request: GenerateStreamRequest) -> Json:
        given = request.parameters.normalized()
        parameters: Json = _NEUTRAL | given_among(_NEUTRAL, given)
        if given.ignore_eos:
            parameters["ignore_eos"] = True
        if given.grammar and given.grammar.type == "json":
            parameters["guided_json"] = json.dumps(given.grammar.value)
        elif given.grammar:
            parameters["regular_constraint"] = given.grammar.value
        return parameters

    async def _raise_if_too_long(self, request: GenerateStreamRequest) -> None:
        """LightLLM answers an oversized prompt with a 200 and a broken stream, just as if it had crashed."""
        with suppress(BackendError):
            _, answer = await read_document(self._http, "/tokens", {"text": prompt_so_far(request)})
            length, budget = count(answer.get("ntokens")), request.remaining_tokens
            if length and length + budget > (self._options.max_context or _MIN_CONTEXT_TOKENS):
                raise ContextOverflow(
                    f"The model server dropped a request for {budget} tokens after a prompt of {length}, "
                    "as it does when they do not fit its context."
                ) from None
