"""Finds out which server this is, and streams from it."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from loguru import logger

from worker.backends.base import BackendOptions
from worker.backends.remote.base import DONE, RemoteBackend, count, read_document, version_in
from worker.backends.remote.openai.continuation import Continuation
from worker.backends.remote.openai.dialects import (
    DIALECTS,
    OPERATOR_ONLY,
    RESERVED,
    Dialect,
    declared_options,
)
from worker.backends.remote.openai.overflow import smaller_budget
from worker.backends.remote.openai.reader import ChunkReader
from worker.backends.remote.openai.request import input_fields, option_fields, tool_fields
from worker.errors import BackendUnavailable, ConfigError, ContextOverflow, StreamBroken
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse
from worker.net.sse import SseParser

# A hosted API has no health route, and counts our requests.
HOSTED_CHECK_INTERVAL = 30.0

Listed = dict[str, Any]


class OpenAiBackend(RemoteBackend):
    kind = "openai"
    settings = frozenset({"api", "continue", "dialect", "tools"})
    reserved = RESERVED
    operator_only = OPERATOR_ONLY

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        for name, choices in (("dialect", DIALECTS), ("api", ("chat", "completions"))):
            if name in options.settings and options.settings[name] not in choices:
                raise ConfigError(f"--backend-option {name} takes one of {', '.join(choices)}.")
        self._chats = options.settings.get("api") != "completions"
        self._continues = self._switch("continue", default=True)
        self._native_tools = self._switch("tools", default=True)

        prefix = self._address.openai_prefix
        self._chat_path, self._completions_path = f"{prefix}/chat/completions", f"{prefix}/completions"
        if options.route and self._chats:
            self._chat_path = options.route
        elif options.route:
            self._completions_path = options.route
        self._health_route = self._models_path = f"{prefix}/models"
        self._next_health_check = 0.0
        self._dialect = DIALECTS["generic"]
        self._model = options.model

    def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        return self._stream(request)

    async def _stream(
        self, request: GenerateStreamRequest, room: int | None = None
    ) -> AsyncGenerator[GenerateStreamResponse, None]:
        """`room` replaces a budget that the server has refused."""
        if not self._has_been_ready:
            await self.ready()
        is_chat = not isinstance(request.inputs, str)
        echoes = is_chat and self._dialect.chat.echoes
        continuation = Continuation(request.generated if is_chat else (), echoes=echoes)
        budget = room or request.remaining_tokens + continuation.rewound
        path, body = (
            self._chat_path if is_chat else self._completions_path,
            self._body(request, continuation, budget),
        )
        reader = ChunkReader(logprobs=request.parameters.logprobs, top_n=request.parameters.top_n_tokens or 0)
        parser, done, joining = SseParser(), False, continuation.open
        try:
            async with self._http.request(
                "POST", path, body, keep_alive=self._dialect.keep_alive
            ) as response:
                await self._expect_events(response)
                while not done and (data := await response.content.readany()):
                    for event in parser.feed(data):
                        chunk = self._payload(event)
                        if done := chunk is DONE:
                            break
                        if chunk is None or (tokens := reader.feed(chunk)) is None:
                            continue
                        if joining:
                            tokens = [new for token in tokens for new in continuation.feed(token)]
                            joining = continuation.open
                        for token in tokens:
                            yield GenerateStreamResponse(token=token)
                        if not tokens:
                            yield GenerateStreamResponse()
        except BackendUnavailable:
            self._next_health_check = 0
            raise
        except ContextOverflow as refusal:
            if room or reader.tokens or not (room := smaller_budget(str(refusal), request, budget)):
                raise
            async with aclosing(self._stream(request, room)) as items:
                async for item in items:
                    yield item
            return
        except StreamBroken:
            # After the finish reason, only the usage can be lost.
            if reader.finish_reason is None:
                raise
        details = reader.details(done=done)
        for token in continuation.flush():
            yield GenerateStreamResponse(token=token)
        if echoes and continuation.prefill:
            details.generated_tokens -= len(request.generated) - continuation.rewound
            if details.finish_reason == "length" and details.generated_tokens < budget:
                details.finish_reason = "eos_token"
        details.generated_tokens = max(details.generated_tokens - continuation.dropped, 0)
        details.prompt_tokens = request.prompt_tokens_in(details.prompt_tokens)
        yield GenerateStreamResponse(details=details)

    def _body(
        self, request: GenerateStreamRequest, continuation: Continuation, budget: int
    ) -> dict[str, Any]:
        dialect = self._dialect
        if isinstance(request.inputs, str):
            route = dialect.completions
            body = input_fields(route, request, request.generated_text)
        else:
            route = dialect.chat
            body = input_fields(route, request, continuation.prefill) | tool_fields(dialect, request)
        body |= option_fields(route, request.parameters) | self._extra(request)
        # So a null in `extra` takes out a field that a strict server refuses.
        body = {name: value for name, value in body.items() if value is not None}
        return body | {"model": dialect.model_field or self._model, "stream": True, route.budget: budget}

    async def _check_health(self) -> None:
        if self._capabilities is None or time.monotonic() >= self._next_health_check:
            await super()._check_health()
            if self._dialect.health_route is None:
                self._next_health_check = time.monotonic() + HOSTED_CHECK_INTERVAL

    async def _describe(self) -> Capabilities:
        _, listing = await read_document(self._http, self._models_path)
        entries = listing["data"] if isinstance(listing.get("data"), list) else []
        models = [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
        path = self._chat_path if self._chats else self._completions_path
        await self._check_route(path, api="OpenAI's", known=bool(models))
        dialect, probe_route = await self._recognize(models)
        model = self._choose_model(dialect, models)
        route = dialect.chat if self._chats else dialect.completions
        options = declared_options(route)
        version = version_in(probe_route) if self._chats else ()
        too_old_for = {name for name, first in dialect.since.items() if version and version < first}
        continues = self._continues and route.continuation is not None and "continuation" not in too_old_for
        may_have_tools = self._chats and self._native_tools and "tools" not in too_old_for
        if may_have_tools and await self._has_tools(dialect):
            options |= {"tools"}

        if not self._has_been_ready:
            logger.info(
                "Asking {} for {}, in the dialect of: {}.", self._endpoint, model["id"], dialect.title
            )
        self._dialect, self._model = dialect, model["id"]
        self._health_route = dialect.health_route or self._models_path
        self._next_health_check = 0 if dialect.health_route else self._next_health_check
        facts = probe_route | model | (model["meta"] if isinstance(model.get("meta"), dict) else {})
        limits = (count(facts.get(name)) for name in ("max_model_len", "n_ctx", "max_total_tokens"))
        return Capabilities(
            input="messages" if self._chats else "text",
            options=options,
            continues_from="text" if continues else None,
            adds_special_tokens=True,
            fingerprint=f"openai:{model['id']}",
            model_id=self._options.model or model["id"],
            max_input_tokens=count(facts.get("max_input_tokens")),
            max_total_tokens=next(filter(None, limits), None),
        )

    async def _recognize(self, models: list[Listed]) -> tuple[Dialect, dict[str, Any]]:
        """The dialect, and the JSON of its probe_route if that gave it away."""
        if name := self._options.settings.get("dialect"):
            return DIALECTS[name], {}
        owners = [model.get("owned_by") for model in models]
        for dialect in DIALECTS.values():
            if (dialect.owner and dialect.owner in owners) or self._address.host.endswith(dialect.hosts):
                return dialect, {}
        for dialect in DIALECTS.values():
            if dialect.probe_route:
                route, field = dialect.probe_route
                _, document = await read_document(self._http, route)
                if field in document:
                    return dialect, document
        return DIALECTS["generic"], {}

    def _choose_model(self, dialect: Dialect, models: list[Listed]) -> Listed:
        wanted = self._options.model
        for field in ("id", "root") if wanted else ():
            for model in models:
                if model.get(field) in (wanted, f"{wanted}:latest"):
                    return model
        if len(models) == 1 and (dialect.one_model or not wanted):
            return models[0]
        if wanted and not dialect.lists_every_model:
            return {"id": wanted}
        if dialect.one_model and not models:
            return {"id": "default"}
        names = self._endpoint.quote(", ".join(model["id"] for model in models[:20]))
        problem = f"has no model {wanted}" if wanted else f"lists {len(models)} models"
        raise self._misconfigured(problem, f"give one of {names} as --model" if names else "check --model")

    async def _has_tools(self, dialect: Dialect) -> bool:
        if dialect.tool_support is None:
            return True
        route, section, field = dialect.tool_support
        _, document = await read_document(self._http, route)
        return not (isinstance(found := document.get(section), dict) and found.get(field) is False)
