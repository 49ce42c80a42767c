"""One websocket for each reply. Closing it is what stops the webui."""

import json
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiohttp import WSCloseCode, WSMsgType

from worker.backends.base import BackendOptions
from worker.backends.remote.base import (
    MAX_DOCUMENT_BYTES,
    UNFINISHED,
    RemoteBackend,
    count,
    given_among,
    malformed,
    prompt_so_far,
    read_document,
)
from worker.backends.remote.gradio.snapshots import Snapshots
from worker.errors import BackendError, BackendOverloaded, ConfigError, StreamBroken
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse, StreamDetails, Token
from worker.net.http import WebSocket, parse_json

# Each is always sent, since the webui's own defaults are not neutral.
_UNSET = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "seed": -1,
}
OPTIONS = frozenset({*_UNSET, "extra", "ignore_eos"})
_DEFAULT_CONTEXT = 2048
_USE_OPENAI = "start it with --api, and give that port (5000 by default) with --backend openai"


class GradioBackend(RemoteBackend):
    kind = "gradio"
    settings = frozenset({"fn_index"})
    reserved = frozenset({"max_new_tokens", "prompt", "stream"})
    # The webui evaluates custom_stopping_strings as a Python literal.
    operator_only = frozenset({"custom_stopping_strings", "model"})

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        given = options.settings.get("fn_index")
        if given is not None and not given.isdecimal():
            raise ConfigError("--backend-option fn_index takes a number from 0 up.")
        self._given_index = None if given is None else int(given)
        self._fn_index = self._given_index
        self._health_route = "/app_id"
        self._identity: tuple[int, dict[str, Any]] | None = None

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        prompt, parameters = prompt_so_far(request), self._parameters(request)
        # Beam search revises its text, so only its last snapshot can be shown.
        revises = parameters.get("num_beams", 1) != 1
        snapshots, steps, last = Snapshots(prompt), 0, prompt
        async with aclosing(self._run(json.dumps([prompt, parameters]))) as outputs:
            async for last in outputs:
                if not steps and last == prompt:
                    continue
                steps += 1
                if steps > request.remaining_tokens:
                    break
                yield GenerateStreamResponse(token=None if revises else Token(text=snapshots.feed(last)))
        if revises:
            yield GenerateStreamResponse(token=Token(text=snapshots.feed(last)))

        details = StreamDetails(
            generated_tokens=min(steps, request.remaining_tokens), finish_reason="eos_token"
        )
        token = None
        # The webui gives no reason, and never sends the token that reached a limit.
        if steps + 1 >= request.remaining_tokens:
            details.finish_reason = "length"
        elif rest := snapshots.rest_of_stop(request.parameters.stop):
            token, details.finish_reason = Token(text=rest), "stop_sequence"
            details.generated_tokens += 1
        elif not steps:
            raise StreamBroken("The webui wrote nothing, as it does when it fails or has no model loaded.")
        yield GenerateStreamResponse(token=token, details=details)

    def _parameters(self, request: GenerateStreamRequest) -> dict[str, Any]:
        given = request.parameters.normalized()
        return {
            **_UNSET,
            **given_among(_UNSET, given),
            "do_sample": given.do_sample,
            "ban_eos_token": given.ignore_eos,
            "stopping_strings": given.stop,
            "truncation_length": self._context,
            **self._extra(request),
            "max_new_tokens": request.remaining_tokens,
        }

    @property
    def _context(self) -> int:
        """The webui cuts a longer prompt from the left without a word, so the worker has to fit it first."""
        return (
            count(self._options.extra.get("truncation_length"))
            or self._options.max_context
            or _DEFAULT_CONTEXT
        )

    async def _run(self, argument: str) -> AsyncGenerator[str, None]:
        """The handler's successive outputs."""
        # A restart may move the handler, and the old index would run another one.
        if self._capabilities is None:
            await self.ready()
        caller = {"session_hash": secrets.token_hex(8), "fn_index": self._fn_index}
        route = self._options.route or "/queue/join"
        output = None
        try:
            async with self._http.websocket(route, max_message_bytes=MAX_DOCUMENT_BYTES) as socket:
                while True:
                    message = await _receive(socket)
                    match message.get("msg"):
                        case "process_generating":
                            yield (output := self._output(message))
                        case "process_completed":
                            if (final := self._output(message)) != output:
                                yield final
                            return
                        case "send_hash":
                            await socket.send_json(caller)
                        case "send_data":
                            await socket.send_json(caller | {"data": [argument]})
                        case "queue_full":
                            raise BackendOverloaded("The model server's queue is full.")
        except BackendError:
            self._capabilities = None
            raise

    def _output(self, message: dict[str, Any]) -> str:
        match message:
            case {"success": False, "output": {"error": str(reason)}}:
                raise StreamBroken(f"The model server failed: {self._endpoint.quote(reason)}")
            case {"success": False}:
                raise StreamBroken("The model server failed, and gave no reason.")
            case {"output": {"data": [str(text), *_]}}:
                return text
        raise malformed()

    async def _check_health(self) -> None:
        # The id is new at each start, which shows a restart that fell between two checks.
        status, identity = await read_document(self._http, self._health_route)
        if (status, identity) != self._identity:
            self._identity, self._capabilities = (status, identity), None

    async def _describe(self) -> Capabilities:
        status, config = await read_document(self._http, "/config")
        self._check_access(status)
        handlers = config.get("dependencies")
        if isinstance(handlers, list):
            self._fn_index = self._find_handler(config, handlers)
        elif "data" in (await read_document(self._http, "/v1/models"))[1]:
            raise self._misconfigured("speaks the OpenAI API, as a newer webui does", "use --backend openai")
        elif self._given_index is None:
            raise self._misconfigured("has no Gradio /config", "check --backend-url and --backend")
        return Capabilities(
            input="text",
            options=OPTIONS,
            # It decodes new tokens alone, so with LLaMA's tokenizer a continuation loses its first space.
            continues_from=None,
            adds_special_tokens=self._options.extra.get("add_bos_token") is not False,
            fingerprint=f"gradio:{self._options.model or ''}",
            model_id=self._options.model,
            max_total_tokens=self._context,
        )

    def _find_handler(self, config: dict[str, Any], handlers: list[Any]) -> int:
        if str(config.get("protocol", "ws")) != "ws":
            raise self._misconfigured(
                "runs Gradio 4 or later; a webui this new speaks the OpenAI API", _USE_OPENAI
            )
        if self._given_index is not None:
            if self._given_index >= len(handlers):
                raise self._misconfigured(
                    f"has only {len(handlers)} handlers", "check --backend-option fn_index"
                )
            return self._given_index
        for index, handler in enumerate(handlers):
            if isinstance(handler, dict) and handler.get("api_name") == "textgen":
                return index
        raise self._misconfigured(
            "has no textgen handler",
            f"start an old webui without --chat; a newer one speaks the OpenAI API, so {_USE_OPENAI}",
        )


async def _receive(socket: WebSocket) -> dict[str, Any]:
    frame = await socket.receive()
    if frame.type is WSMsgType.ERROR and getattr(frame.data, "code", None) == WSCloseCode.MESSAGE_TOO_BIG:
        raise BackendError(f"The model server sent a message of more than {MAX_DOCUMENT_BYTES} bytes.")
    if frame.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
        raise StreamBroken(UNFINISHED)
    if not isinstance(message := parse_json(frame.data), dict):
        raise malformed()
    return message
