"""The backend for text-generation-webui's Gradio API."""

import json
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiohttp import WSCloseCode, WSMsgType
from pydantic import NonNegativeInt

from worker.backends.base import BackendOptions
from worker.backends.remote.base import RemoteBackend, RemoteSettings, given_among, prompt_so_far
from worker.backends.remote.budget import MIN_BYTES_PER_TOKEN
from worker.backends.remote.errors import UNFINISHED
from worker.backends.remote.gradio.snapshots import Snapshots
from worker.backends.remote.probes import MAX_DOCUMENT_BYTES, read_document
from worker.backends.remote.values import Json, count, malformed
from worker.errors import BackendError, BackendOverloaded, StreamBroken
from worker.interface import (
    ANSWER_SHARE,
    Capabilities,
    GenerateStreamRequest,
    GenerateStreamResponse,
    StreamDetails,
    Token,
)
from worker.net.http import WebSocket, parse_json

# Each is always sent, since the webui's own defaults are not neutral.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "typical_p": 1.0, "repetition_penalty": 1.0}
OPTIONS = frozenset({*_NEUTRAL, "seed", "extra", "ignore_eos"})
_DEFAULT_CONTEXT = 2048
_USE_OPENAI = "a newer webui has the OpenAI API: start it with --api, and give that port to --backend openai"


class GradioSettings(RemoteSettings, frozen=True):
    """The `--backend-option`s of the `gradio` backend."""

    fn_index: NonNegativeInt | None = None
    """The position of the handler that generates, in place of the one that is named `textgen`."""


class GradioBackend(RemoteBackend):
    """The webui's Gradio API. Each reply has a websocket, and closing it is what stops the webui."""

    kind = "gradio"
    reserved = frozenset({"max_new_tokens", "prompt", "stream"})
    # The webui evaluates custom_stopping_strings as a Python literal.
    operator_only = frozenset({"custom_stopping_strings", "model"})

    def __init__(self, options: BackendOptions) -> None:
        settings = GradioSettings.parse(options.settings)
        super().__init__(options, settings)
        self._given_index = self._fn_index = settings.fn_index
        self._app_id: tuple[int, Json] | None = None
        # The webui cuts a longer prompt from the left without a word, so the worker has to fit it first.
        self._context = (
            count(options.extra.get("truncation_length")) or options.max_context or _DEFAULT_CONTEXT
        )

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        prompt, parameters = prompt_so_far(request), self._parameters(request)
        budget = parameters["max_new_tokens"]
        # Beam search revises its text, so only its last snapshot can be shown.
        revises = parameters.get("num_beams", 1) != 1
        snapshots, steps, last = Snapshots(prompt), 0, prompt
        async with aclosing(self._run(json.dumps([prompt, parameters]))) as outputs:
            async for last in outputs:
                if not steps and last == prompt:
                    continue
                steps += 1
                if steps > budget:
                    break
                yield GenerateStreamResponse(token=None if revises else Token(text=snapshots.feed(last)))
        if revises:
            yield GenerateStreamResponse(token=Token(text=snapshots.feed(last)))

        details = StreamDetails(generated_tokens=min(steps, budget), finish_reason="eos_token")
        token = None
        # The webui gives no reason, and never sends the token that reached a limit.
        if steps + 1 >= budget:
            details.finish_reason = "length"
        elif rest := snapshots.rest_of_stop(request.parameters.stop):
            token, details.finish_reason = Token(text=rest), "stop_sequence"
            details.generated_tokens += 1
        elif not steps:
            raise StreamBroken("The webui wrote nothing, as it does when it fails or has no model loaded.")
        yield GenerateStreamResponse(token=token, details=details)

    def _parameters(self, request: GenerateStreamRequest) -> Json:
        given = request.parameters.normalized()
        return {
            **_NEUTRAL,
            **given_among(_NEUTRAL, given),
            "seed": -1 if given.seed is None else given.seed,
            "do_sample": given.do_sample,
            "ban_eos_token": given.ignore_eos,
            "stopping_strings": given.stop,
            "truncation_length": self._context,
            **self._extra(request),
            "max_new_tokens": self._budget(request),
        }

    def _budget(self, request: GenerateStreamRequest) -> int:
        """The webui cuts the prompt to make room for any budget, so one that cannot fit is cut here."""
        if request.remaining_tokens < self._context:
            return request.remaining_tokens
        prompt_tokens = len(prompt_so_far(request).encode()) // MIN_BYTES_PER_TOKEN
        return max(self._context - prompt_tokens - 1, self._context // ANSWER_SHARE, 1)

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
                            output = self._output(message)
                            yield output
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

    def _output(self, message: Json) -> str:
        match message:
            case {"success": False, "output": {"error": str(reason)}}:
                raise StreamBroken(f"The model server failed: {self._http.endpoint.quote(reason)}")
            case {"success": False}:
                raise StreamBroken("The model server failed, and gave no reason.")
            case {"output": {"data": [str(text), *_]}}:
                return text
        raise malformed()

    async def _describe(self) -> Capabilities:
        # The id is new at each start, so the large /config is read only after a restart.
        app_id = await read_document(self._http, "/app_id")
        if self._capabilities is not None and app_id == self._app_id:
            return self._capabilities
        self._app_id, self._capabilities = app_id, None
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
            fingerprint=f"gradio:{_model_in(config) or self._options.model or ''}",
            model_id=self._options.model,
            max_total_tokens=self._context,
        )

    def _find_handler(self, config: Json, handlers: list[Any]) -> int:
        if str(config.get("protocol", "ws")) != "ws":
            raise self._misconfigured("runs Gradio 4 or later", _USE_OPENAI)
        if self._given_index is not None:
            if self._given_index < len(handlers):
                return self._given_index
            raise self._misconfigured(f"has only {len(handlers)} handlers", "check --backend-option fn_index")
        for index, handler in enumerate(handlers):
            if isinstance(handler, dict) and handler.get("api_name") == "textgen":
                return index
        raise self._misconfigured("has no textgen handler", f"leave out --chat. Otherwise, {_USE_OPENAI}")


def _model_in(config: Json) -> str | None:
    """The model that the webui loaded at its start, which its page shows in a menu."""
    for component in config.get("components") or ():
        match component:
            case {"type": "dropdown", "props": {"label": "Model", "value": str(name)}}:
                return name
    return None


async def _receive(socket: WebSocket) -> Json:
    frame = await socket.receive()
    if frame.type is WSMsgType.ERROR and getattr(frame.data, "code", None) == WSCloseCode.MESSAGE_TOO_BIG:
        raise BackendError(f"The model server sent a message of more than {MAX_DOCUMENT_BYTES} bytes.")
    if frame.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
        raise StreamBroken(UNFINISHED)
    if not isinstance(message := parse_json(frame.data), dict):
        raise malformed()
    return message
