"""A stand-in for LightLLM with `--use_tgi_api`, which refuses what the real one refuses."""

import json
from dataclasses import dataclass

from aiohttp import web

from harness.model_server import Cut, HttpError, ModelServer, Received, document, sse

_LOWEST = {
    "temperature": 0,
    "top_p": 1e-45,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "max_new_tokens": 1,
}


@dataclass(kw_only=True)
class LightLlmServer(ModelServer):
    null_ids: bool = False
    tgi_api: bool = True
    """Without it, only `finished` and `finish_reason` mark the last event."""
    is_recent: bool = False
    """Since April 2026 it publishes its context's length, and refuses an oversized request in words."""
    body: dict | None = None
    """The last generation request, whole."""

    def _routes(self):
        models = {"data": [{"id": self.model_id, "max_model_len": self.max_total_tokens}]}
        return [
            *([document("/v1/models", lambda: models)] if self.is_recent else []),
            document("/health", lambda: {"message": "Ok"}),
            document("/get_model_name", lambda: {"model_name": self.model_id}),
            web.post("/tokens", self._count),
            web.post("/generate_stream", self._generate_stream),
        ]

    async def _count(self, request):
        return web.json_response({"ntokens": self.count_tokens((await request.json())["text"])})

    async def _generate_stream(self, request):
        body = await request.json()
        if missing := {"inputs", "parameters"} - body.keys():
            return web.json_response({"message": repr(min(missing))}, status=417)
        self.body, parameters, refusal = body, body["parameters"], None
        limit = parameters.get("max_new_tokens", 16)
        if problem := next(_problems(parameters), None):
            refusal = HttpError(417, json.dumps({"message": problem}))
        elif (length := self.count_tokens(body["inputs"])) + limit > self.max_total_tokens:
            words = f"the input prompt token len {length} + max_new_tokens  {limit} > {self.max_total_tokens}"
            error = {"error": {"message": words, "type": "invalid_request_error"}}
            refusal = HttpError(400, json.dumps(error)) if self.is_recent else Cut()
        received = Received(body["inputs"], parameters, dict(request.headers))
        return await self._answer(request, received, refusal, self._events(received, limit))

    def _encode(self, event):
        return sse(event, space="")

    def _error_event(self, fault):
        return b""  # It has none: the stream just ends.

    def _events(self, received, limit):
        text = ""
        for index, token, reason in self._tokens(received.inputs, received.parameters, limit):
            reason = "stop" if reason == "eos_token" else reason
            is_kept = received.parameters.get("skip_special_tokens") is False and reason != "stop"
            token |= {"text": ""} if token["special"] and not is_kept else {}
            token |= {"id": None, "logprob": None} if self.null_ids else {}
            text += token["text"]
            prompt_tokens = self.count_tokens(received.inputs)
            details = {"generated_tokens": index, "finish_reason": reason, "prompt_tokens": prompt_tokens}
            yield {
                "token": token,
                "generated_text": text if reason and self.tgi_api else None,
                "finished": bool(reason),
                "finish_reason": reason,
                "details": details
                if reason and self.tgi_api and received.parameters.get("details")
                else None,
            }


def _problems(parameters):
    for name, lowest in _LOWEST.items():
        value = parameters.get(name, lowest)
        if type(value) not in (int, float) or value < lowest:
            yield f"{name} must >= {lowest}, got {value}"
    if parameters.get("top_k", 1) in (0, None) or parameters.get("top_k", 1) < -1:
        yield "top_k must be -1 (disable), or at least 1"
    if len(parameters.get("stop") or ()) > 10:
        yield "too many stop sequences"
    if not all(isinstance(parameters.get(name, ""), str) for name in ("guided_json", "regular_constraint")):
        yield "object has no attribute 'encode'"
