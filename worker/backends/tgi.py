"""Text Generation Inference, on its native streaming route."""

import asyncio
import math
from collections.abc import AsyncGenerator
from typing import Any

from worker.backends.base import Backend, BackendOptions
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ChatWorkerError,
    ConfigError,
    ContextOverflow,
    InvalidRequest,
    StreamBroken,
)
from worker.interface import (
    Capabilities,
    GenerateStreamRequest,
    GenerateStreamResponse,
    StreamDetails,
    Token,
)
from worker.net.endpoint import Endpoint
from worker.net.http import HttpClient, Response, parse_json, read_json
from worker.net.sse import ServerSentEvent, SseParser

READY_TIMEOUT = 10.0

_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "seed")
_OPTIONS = frozenset({*_SAMPLING_OPTIONS, "logprobs", "watermark"})
_SET_UP_STATUSES = (401, 403, 404, 405)
_MALFORMED = "The model server sent an event that is not in TGI's format."


class TgiBackend(Backend):
    def __init__(self, options: BackendOptions) -> None:
        if len(options.urls) != 1:
            raise ConfigError(f"The tgi backend takes exactly one --backend-url, not {len(options.urls)}.")
        self._endpoint = Endpoint(
            options.urls[0], name="model server", key=options.key, basic_auth=options.basic_auth
        )
        self._http = HttpClient(self._endpoint)
        self._route = options.route or "/generate_stream"
        self._model = options.model
        # Forgotten at any sign of trouble, since the server may come back with another model.
        self._capabilities: Capabilities | None = None
        self._health_status: int | None = None
        self._has_been_ready = False

    async def __aexit__(self, *exc_info: object) -> None:
        await self._http.close()

    async def ready(self) -> Capabilities:
        try:
            async with asyncio.timeout(READY_TIMEOUT):
                await self._check_health()
                if self._capabilities is None:
                    await self._check_route()
                    self._capabilities = await self._read_info()
        except (BackendError, TimeoutError) as error:
            self._capabilities = None
            silence = f"The model server did not answer a health check within {READY_TIMEOUT:g} s."
            raise BackendUnavailable(str(error) or silence) from None
        self._has_been_ready = True
        return self._capabilities

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        async with self._http.request("POST", self._route, _body(request)) as response:
            if response.status != 200 or response.content_type != "text/event-stream":
                raise await self._refusal(response)
            parser = SseParser()
            async for chunk in response.content.iter_any():
                for event in parser.feed(chunk):
                    if (payload := self._payload(event)) is None:
                        continue
                    item = _response(payload, continued=bool(request.generated))
                    yield item
                    if item.details is not None:
                        return
        raise StreamBroken("The model server ended its stream before the reply was finished.")

    async def _check_health(self) -> None:
        async with self._http.request("GET", "/health") as response:
            await read_json(response)  # A body that was read leaves the connection open for the next check.
        if response.status >= 500:
            raise BackendUnavailable(f"The model server is loading or unhealthy (HTTP {response.status}).")
        # A gateway may hide this route. Any steady answer will do, and a change calls for a closer look.
        if response.status != self._health_status:
            self._health_status = response.status
            self._capabilities = None

    async def _check_route(self) -> None:
        """TGI guards only its generation routes, so ask one, with a body that it refuses without work."""
        async with self._http.request("POST", self._route, {}) as response:
            status = response.status
            if status in (401, 403):
                problem = "refused the credentials" if self._endpoint.headers else "needs credentials"
                advice = "check --backend-key, or the user name and password"
            elif 300 <= status < 400:
                problem, advice = "redirects", "give its final address as --backend-url"
            elif status in (404, 405, 501) or (status == 200 and response.content_type == "text/html"):
                problem = f"does not serve TGI's POST {self._route}"
                advice = "check --backend-url and --backend"
            elif status in (502, 503, 504):
                raise self._http.status_error(response)
            else:
                return
        if self._has_been_ready:
            # These settings have worked, and proxies answer like this while a server is replaced.
            raise BackendUnavailable(f"The model server {problem} (HTTP {status}).")
        raise ConfigError(f"The model server at {self._endpoint} {problem} (HTTP {status}): {advice}.")

    async def _read_info(self) -> Capabilities:
        async with self._http.request("GET", "/info") as response:
            if response.status in (429, 502, 503, 504):
                raise self._http.status_error(response)
            info = await read_json(response) if response.status == 200 else None
        if not isinstance(info, dict):
            info = {}
        model_id = info["model_id"] if isinstance(info.get("model_id"), str) else self._model
        return Capabilities(
            input="text",
            options=_OPTIONS,
            continues_from="text",
            adds_special_tokens=True,
            fingerprint=f"tgi:{model_id or ''}",
            model_id=model_id,
            # The first name replaced the second in TGI 2.1.
            max_input_tokens=_count(info.get("max_input_tokens")) or _count(info.get("max_input_length")),
            max_total_tokens=_count(info.get("max_total_tokens")),
        )

    async def _refusal(self, response: Response) -> ChatWorkerError:
        if response.status in _SET_UP_STATUSES:
            self._capabilities = None
            return self._http.status_error(response)
        body = await read_json(response)
        if not (isinstance(body, dict) and isinstance(body.get("error"), str)):
            # Not quoted: a proxy's page says little, and names what is behind it.
            return self._http.status_error(response)
        if response.status in (200, 422, 424):
            return self._reported_error(body)
        return self._http.status_error(response, body["error"])

    def _payload(self, event: ServerSentEvent) -> dict[str, Any] | None:
        """A token's event as JSON, or `None` for a keep-alive. Raises an error that the event reports."""
        name, data = event.name, event.data
        if name == "error" or "error" in event.fields:
            text = event.fields.get("error") or data or ""
            raise self._reported_error(parse_json(text) or text)
        if name == "ping" or not data:
            return None
        payload = parse_json(data)
        if not isinstance(payload, dict):
            raise BackendError(_MALFORMED)
        if payload.get("error") is not None:
            raise self._reported_error(payload)
        return payload

    def _reported_error(self, report: object) -> ChatWorkerError:
        kind = None
        if isinstance(report, dict):
            kind = report.get("error_type")
            report = report.get("error") or report.get("message")
        message = self._endpoint.quote(str(report or "it gave no reason"))
        if kind == "validation":
            too_long = "`inputs`" in message and "tokens" in message
            return ContextOverflow(message) if too_long else InvalidRequest(message)
        if kind == "overloaded":
            return BackendOverloaded(f"The model server is overloaded: {message}")
        return StreamBroken(f"The model server failed: {message}")


def _body(request: GenerateStreamRequest) -> dict[str, Any]:
    if not isinstance(request.inputs, str):
        raise TypeError("TGI takes its input as text")
    given = request.parameters.normalized()
    # No stops: TGI takes only a few, and misses one that ends inside a token. The caller matches them.
    parameters = {name: value for name in _SAMPLING_OPTIONS if (value := getattr(given, name)) is not None}
    for name in parameters.keys() & {"top_p", "typical_p"}:
        # TGI reads these as 32-bit floats, and refuses one that rounds to 0 or 1.
        parameters[name] = min(max(parameters[name], 1e-30), 0.9999999)
    parameters |= {"max_new_tokens": request.remaining_tokens, "do_sample": given.do_sample, "details": True}
    if given.watermark:
        parameters["watermark"] = True
    return {"inputs": request.inputs + request.generated_text, "parameters": parameters}


def _response(payload: dict[str, Any], *, continued: bool) -> GenerateStreamResponse:
    fields = payload.get("token")
    if not isinstance(fields, dict) or not isinstance(text := fields.get("text"), str):
        raise BackendError(_MALFORMED)
    token_id, logprob = _count(fields.get("id")), fields.get("logprob")
    token = Token(
        text=_well_formed(text),
        id=-1 if token_id is None else token_id,
        logprob=logprob if isinstance(logprob, float | int) and -math.inf < logprob < math.inf else None,
        special=fields.get("special") is True,
    )
    whole_text, details = payload.get("generated_text"), payload.get("details")
    if whole_text is None and details is None:
        return GenerateStreamResponse(token=token)

    if not isinstance(details, dict) or not isinstance(whole_text, str | None):
        raise BackendError(_MALFORMED)
    reason = details.get("finish_reason")
    if reason not in ("length", "eos_token", "stop_sequence"):
        raise StreamBroken("The model server ended the reply for a reason that TGI does not have.")
    if "special" not in fields and reason == "eos_token" and whole_text is not None:
        # Some look-alikes do not mark the end token, but like TGI they leave it out of the whole text.
        token.special = not whole_text.rstrip().endswith(text.strip())
    return GenerateStreamResponse(
        token=token,
        generated_text=whole_text and _well_formed(whole_text),
        details=StreamDetails(
            finish_reason=reason,
            generated_tokens=_count(details.get("generated_tokens")) or 0,
            seed=_count(details.get("seed")),
            # On a continuation the server's count includes the reply so far.
            prompt_tokens=None if continued else _count(details.get("input_length")),
        ),
    )


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**64 else None


def _well_formed(text: str) -> str:
    """JSON can spell half of a surrogate pair, which nothing downstream can store."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
