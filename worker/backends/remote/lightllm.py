"""LightLLM, started with `--use_tgi_api`."""

import json
from contextlib import suppress

from worker.backends.base import BackendOptions
from worker.backends.remote.base import StreamSettings, given_among, prompt_so_far
from worker.backends.remote.errors import COMMON_WORDING
from worker.backends.remote.probes import read_document
from worker.backends.remote.tgi import TgiBackend
from worker.backends.remote.values import Json, count, models_in
from worker.errors import BackendError, ChatWorkerError, ContextOverflow, StreamBroken
from worker.interface import Capabilities, GenerateStreamRequest

# The server takes a missing option from the model's generation config, so one that is off has to be sent.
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


class LightLlmSettings(StreamSettings, frozen=True):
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
    _wording = (
        *COMMON_WORDING,
        r"(?P<overflow>input prompt token len|max_req_total_len)",
        r"prompt token len (?P<prompt>\d{1,9}) \+ max_new_tokens\s+\d+ > (?P<context>\d{1,9})",
    )

    def __init__(self, options: BackendOptions) -> None:
        self._settings = LightLlmSettings.parse(options.settings)
        super().__init__(options, self._settings)

    async def _describe(self) -> Capabilities:
        await self._check_health("/health")
        if self._capabilities is None:
            await self._check_route(self._route, api="LightLLM's")
        _, named = await read_document(self._http, "/get_model_name")
        label = str(named.get("model_name") or "")
        # Only releases since April 2026 have this route.
        listed = models_in((await read_document(self._http, "/v1/models"))[1])
        context = count(listed[0].get("max_model_len")) if listed else None
        return Capabilities(
            input="text",
            options=OPTIONS if self._settings.grammar else OPTIONS - {"grammar"},
            continues_from="text",
            adds_special_tokens=True,
            fingerprint=f"lightllm:{label or self._options.model or ''}",
            # The server's label for its model seldom says where to find the tokenizer.
            model_id=self._options.model or label or None,
            max_total_tokens=context or self._options.max_context,
        )

    def _details_in(self, payload: Json) -> object:
        if payload.get("finished") is True and payload.get("details") is None:
            # It was started without --use_tgi_api. A retry would go on past the end.
            return {"finish_reason": payload.get("finish_reason")}
        return payload.get("details")

    def _body(self, request: GenerateStreamRequest, budget: int) -> Json:
        body = super()._body(request, budget)
        if "multimodal_params" in body["parameters"]:
            body["multimodal_params"] = body["parameters"].pop("multimodal_params")
        return body

    def _inputs(self, request: GenerateStreamRequest) -> str:
        return prompt_so_far(request)  # It looks for no links in a prompt.

    def _parameters(self, request: GenerateStreamRequest) -> Json:
        given = request.parameters.normalized()
        parameters: Json = {name: value for name, value in _NEUTRAL.items() if name not in request.unset}
        parameters |= given_among(_NEUTRAL, given)
        if request.markers:
            parameters |= {"skip_special_tokens": False, "add_spaces_between_special_tokens": False}
        if given.ignore_eos:
            parameters["ignore_eos"] = True
        if given.grammar and given.grammar.type == "json":
            parameters["guided_json"] = json.dumps(given.grammar.value)
        elif given.grammar:
            parameters["regular_constraint"] = given.grammar.value
        return parameters

    async def _explain(
        self, failure: ChatWorkerError, request: GenerateStreamRequest, budget: int
    ) -> ChatWorkerError:
        """Until April 2026, LightLLM met an oversized request with a broken stream, as if it had crashed."""
        if not isinstance(failure, StreamBroken):
            return failure
        with suppress(BackendError):
            _, answer = await read_document(self._http, "/tokens", {"text": prompt_so_far(request)})
            length, context = count(answer.get("ntokens")), self._context_tokens()
            if length and length + budget > (context or _MIN_CONTEXT_TOKENS):
                # In the words of the later releases, which `smaller_budget` reads.
                sizes = f"prompt token len {length} + max_new_tokens {budget} > {context or 'its context'}"
                return ContextOverflow(f"The model server dropped the request, as it does when the {sizes}.")
        return failure
