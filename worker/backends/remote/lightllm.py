"""LightLLM, started with `--use_tgi_api`."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from worker.backends.base import BackendOptions
from worker.backends.remote.base import count, given_among, prompt_so_far, read_document
from worker.backends.remote.tgi import TgiProtocol
from worker.errors import BackendError, ContextOverflow, StreamBroken
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse
from worker.net.http import read_json

# Each is always sent, since the server would take a missing one from the model's generation config.
_UNSET = {
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1.0,
}
# It also takes seed, typical_p, truncate and watermark, and ignores them.
OPTIONS = frozenset({*_UNSET, "extra", "grammar", "ignore_eos", "logprobs"})
OPT_IN = frozenset({"grammar"})
_MIN_CONTEXT_TOKENS = 2048


class LightLlmBackend(TgiProtocol):
    kind = "lightllm"
    settings = frozenset({"grammar"})
    reserved = frozenset({"best_of", "details", "inputs", "max_new_tokens", "n", "return_details", "stream"})
    operator_only = frozenset(
        {"group_request_id", "model", "move_kv_to_decode_node", "suggested_dp_index", "add_special_tokens"}
    )

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        # A server ignores grammars unless it was started for them, and does not say which it was.
        self._has_grammar = self._switch("grammar", default=False)

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        started = False
        try:
            async with aclosing(self._generate(request)) as items:
                async for item in items:
                    started = True
                    yield item
        except StreamBroken:
            if not started:
                await self._raise_if_too_long(request)
            raise

    async def _describe(self) -> Capabilities:
        await self._check_route(self._route, api="LightLLM's")
        _, named = await read_document(self._http, "/get_model_name")
        # The server's name for its model is a label, and seldom says where to find the tokenizer.
        model_id = self._options.model or str(named.get("model_name") or "") or None
        return Capabilities(
            input="text",
            options=OPTIONS if self._has_grammar else OPTIONS - OPT_IN,
            continues_from="text",
            adds_special_tokens=True,
            fingerprint=f"lightllm:{model_id or ''}",
            model_id=model_id,
            max_total_tokens=self._options.max_context,
        )

    def _body(self, request: GenerateStreamRequest) -> dict[str, Any]:
        given = request.parameters.normalized()
        parameters: dict[str, Any] = _UNSET | given_among(_UNSET, given)
        if given.ignore_eos:
            parameters["ignore_eos"] = True
        if given.grammar and given.grammar.type == "json":
            parameters["guided_json"] = json.dumps(given.grammar.value)
        elif given.grammar:
            parameters["regular_constraint"] = given.grammar.value
        parameters |= {
            "max_new_tokens": request.remaining_tokens,
            "do_sample": given.do_sample,
            "details": True,
        }
        parameters |= self._extra(request)
        body = {"inputs": prompt_so_far(request), "parameters": parameters}
        if "multimodal_params" in parameters:
            body["multimodal_params"] = parameters.pop("multimodal_params")
        return body

    async def _raise_if_too_long(self, request: GenerateStreamRequest) -> None:
        """LightLLM answers an oversized prompt with a 200 and a broken stream, just as if it had crashed."""
        answer = None
        with suppress(BackendError):
            async with self._http.request("POST", "/tokens", {"text": prompt_so_far(request)}) as response:
                answer = await read_json(response)
        length = count(answer.get("ntokens")) if isinstance(answer, dict) else None
        if length and length + request.remaining_tokens > (self._options.max_context or _MIN_CONTEXT_TOKENS):
            raise ContextOverflow(
                f"The model server dropped a request for {request.remaining_tokens} tokens after a prompt "
                f"of {length}, as it does when they do not fit its context."
            ) from None
