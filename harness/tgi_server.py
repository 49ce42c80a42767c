"""A stand-in for Text Generation Inference that refuses what the real one refuses.

async with TgiServer(hold_after=3) as server:
    server.faults.append(ErrorEvent("overloaded", "Model is overloaded"))
    ...                 # the first request to server.url fails, and the next stops after three tokens
    server.release()
"""

import json
import struct
from dataclasses import dataclass

from aiohttp import web

from harness.model_server import (
    EOS,
    SPLIT_CHARACTER,
    Cut,
    Endless,
    ErrorEvent,
    HttpError,
    ModelServer,
    Raw,
    Received,
    Special,
    Stall,
    babble,
    says,
    sse,
)

__all__ = [
    "EOS",
    "SPLIT_CHARACTER",
    "Cut",
    "Endless",
    "ErrorEvent",
    "HttpError",
    "Raw",
    "Received",
    "Special",
    "Stall",
    "TgiServer",
    "babble",
    "says",
]


@dataclass(kw_only=True)
class TgiServer(ModelServer):
    version: tuple | None = (3, 3)
    """Decides the spelling of /info and of events. `None` is a look-alike without /info."""
    max_input_tokens: int = 4095
    max_concurrent_requests: int = 512
    route: str = "/generate_stream"

    def _routes(self):
        return [
            web.get("/health", self._health),
            web.get("/info", self._info),
            web.post("/tokenize", self._tokenize_as_tgi),
            web.post("/generate", self._generate),
            web.post(self.route, self._generate_stream),
        ]

    async def _health(self, request):
        return web.Response()

    async def _info(self, request):
        if self.version is None:
            raise web.HTTPNotFound
        return web.json_response(
            {
                "model_id": self.model_id,
                "model_pipeline_tag": "image-text-to-text" if self.sees else "text-generation",
                "version": "{}.{}.{}".format(*self.version, 0),
                "max_input_tokens" if self._since(2, 1) else "max_input_length": self.max_input_tokens,
                "max_total_tokens": self.max_total_tokens,
                "max_stop_sequences": 4,
                "max_concurrent_requests": self.max_concurrent_requests,
            }
        )

    def _since(self, *version):
        return self.version is not None and self.version >= version

    async def _generate(self, request):
        body = await _read_body(request)
        received = Received(body["inputs"], body.get("parameters", {}), dict(request.headers), open=False)
        self.requests.append(received)
        if problem := next(self._problems(received.inputs, received.parameters), None):
            return web.json_response({"error": problem, "error_type": "validation"}, status=422)
        *_, last = self._events(received)
        words = received.inputs.split() if received.parameters.get("decoder_input_details") else []
        prefill = [{"id": n, "text": word, "logprob": -1.0 if n else None} for n, word in enumerate(words)]
        details = last["details"] and last["details"] | {"prefill": prefill}
        return web.json_response({"generated_text": last["generated_text"], "details": details})

    async def _generate_stream(self, request):
        body = await _read_body(request)
        received = Received(body["inputs"], body.get("parameters", {}), dict(request.headers))
        return await self._answer(request, received, self._refusal(received), self._events(received))

    def _encode(self, event):
        return sse(event, space=" " if self._since(2, 1) else "")

    def _error_event(self, fault):
        return self._encode({"error": fault.message, "error_type": fault.error_type})

    def _events(self, received):
        parameters, text = received.parameters, ""
        limit = parameters.get("max_new_tokens") or 100
        limit = min(limit, max(self.max_total_tokens - self.count_tokens(received.inputs), 1024))
        for index, token, reason in self._tokens(received.inputs, parameters, limit):
            text += "" if token["special"] else token["text"]
            event = {"index": index, "token": token, "generated_text": None, "details": None}
            if top := self._since(1, 1) and parameters.get("top_n_tokens"):
                event["top_tokens"] = [token | {"logprob": token["logprob"] - rank} for rank in range(top)]
            if not reason and text.endswith(tuple(parameters.get("stop", ()))):
                reason = "stop_sequence"
            if not reason:
                yield event
                continue
            details = {"finish_reason": reason, "generated_tokens": index, "seed": parameters.get("seed")}
            if self._since(2, 3):
                details["input_length"] = self.count_tokens(received.inputs)
            yield event | {"generated_text": text, "details": details if parameters.get("details") else None}
            return

    def _refusal(self, received):
        if self.open_streams >= self.max_concurrent_requests:
            return ErrorEvent("overloaded", "Model is overloaded")
        problem = next(self._problems(received.inputs, received.parameters), None)
        if received.parameters.get("best_of") not in (None, 1) or received.parameters.get(
            "decoder_input_details"
        ):
            problem = "`best_of` and `decoder_input_details` are not supported when streaming tokens"
        return problem and ErrorEvent("validation", f"Input validation error: {problem}")

    def _problems(self, inputs, parameters):
        given = {name: value for name, value in parameters.items() if value is not None}
        for name in ("temperature", "repetition_penalty", "top_k", "max_new_tokens"):
            if _float32(given.get(name, 1)) <= 0:
                yield f"`{name}` must be strictly positive"
        for name in ("top_p", "typical_p"):
            if not 0 < _float32(given.get(name, 0.5)) < 1:
                yield f"`{name}` must be > 0.0 and < 1.0"
        if len(given.get("stop", ())) > 4:
            yield "`stop` supports up to 4 stop sequences"
        if not -2 <= given.get("frequency_penalty", 0) <= 2:
            yield "`frequency_penalty` must be >= -2.0 and <= 2.0"
        if given.get("top_n_tokens", 0) > 5:
            yield "`top_n_tokens` must be >= 0 and <= 5"
        if not 0 < given.get("truncate", 1) <= self.max_input_tokens:
            yield f"`truncate` must be strictly positive and less than {self.max_input_tokens}"
        if (
            (grammar := given.get("grammar"))
            and grammar["type"] == "json"
            and "properties" not in grammar["value"]
        ):
            yield "grammar is not valid: Grammar must have a 'properties' field"
        if not inputs:
            yield "`inputs` cannot be empty"
        length, new = self.count_tokens(inputs), given.get("max_new_tokens", 100)
        length = min(length, given.get("truncate", length))
        new = min(new, 1024) if self._since(3, 0) else new  # It queues the request again for the rest.
        if length + new > self.max_total_tokens:
            yield (
                f"`inputs` tokens + `max_new_tokens` must be <= {self.max_total_tokens}. "
                f"Given: {length} `inputs` tokens and {new} `max_new_tokens`"
            )
        if length > self.max_input_tokens:
            yield f"`inputs` must have less than {self.max_input_tokens} tokens. Given: {length}"


def _float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def _integer(low, high):
    return lambda value: value is None or (type(value) is int and low <= value < high)


_TYPES = {
    **dict.fromkeys(("do_sample", "watermark", "details"), lambda value: type(value) is bool),
    **dict.fromkeys(
        ("temperature", "repetition_penalty", "frequency_penalty", "top_p", "typical_p"),
        lambda value: value is None or type(value) in (int, float),
    ),
    "stop": lambda value: type(value) is list and all(type(stop) is str for stop in value),
    "top_k": _integer(-(2**31), 2**31),
    **dict.fromkeys(("max_new_tokens", "top_n_tokens", "truncate"), _integer(0, 2**32)),
    "grammar": lambda value: value is None or (value.get("type") in ("json", "regex") and "value" in value),
    "seed": _integer(0, 2**64),
}


async def _read_body(request):
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType
    try:
        body = json.loads(await request.read())
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise web.HTTPBadRequest(text="Failed to parse the request body as JSON") from None
    parameters = body.get("parameters", {}) if isinstance(body, dict) else None
    if not (
        isinstance(parameters, dict)
        and isinstance(body.get("inputs"), str)
        and all(_TYPES[name](value) for name, value in parameters.items() if name in _TYPES)
    ):
        raise web.HTTPUnprocessableEntity(text="Failed to deserialize the JSON body into the target type")
    return body
