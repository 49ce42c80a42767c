"""The backend for OpenAI-compatible servers: finds out which server this is, and streams from it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from loguru import logger
from pydantic import Field

from worker.backends.base import BackendOptions
from worker.backends.remote.base import DONE, RemoteBackend, RemoteSettings
from worker.backends.remote.errors import meanings
from worker.backends.remote.openai.continuation import Continuation
from worker.backends.remote.openai.dialects import DIALECTS, OPERATOR_ONLY, RESERVED
from worker.backends.remote.openai.overflow import smaller_budget
from worker.backends.remote.openai.reader import ChunkReader
from worker.backends.remote.openai.request import input_fields, option_fields, tool_fields
from worker.backends.remote.probes import PROBE_ROUTES, read_document
from worker.backends.remote.values import Json, count, section, version_in
from worker.errors import BackendUnavailable, ContextOverflow, InvalidRequest, StreamBroken
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse
from worker.net.sse import SseParser

HOSTED_CHECK_INTERVAL = 30.0

# The facts that tell two models apart when a server gives them the same name.
_IDENTIFYING = ("id", "root", "model_id", "model_path", "model_name", "n_params", "n_vocab")


class OpenAiSettings(RemoteSettings, frozen=True):
    """The `--backend-option`s of the `openai` backend."""

    api: Literal["chat", "completions"] = "chat"
    dialect: Literal[*DIALECTS] | None = None  # type: ignore[valid-type]
    continues: bool = Field(True, alias="continue")
    tools: bool = True


class OpenAiBackend(RemoteBackend):
    """A server with OpenAI's chat or completions route, addressed in its own dialect."""

    kind = "openai"
    reserved = RESERVED
    operator_only = OPERATOR_ONLY

    def __init__(self, options: BackendOptions) -> None:
        self._settings = OpenAiSettings.parse(options.settings)
        super().__init__(options, self._settings)
        prefix = self._address.openai_prefix
        self._paths = {"chat": f"{prefix}/chat/completions", "completions": f"{prefix}/completions"}
        if options.route:
            self._paths[self._settings.api] = options.route
        self._dialect = DIALECTS["generic"]
        # The model is chosen once. A server that later has another must not get our jobs for it.
        self._model: Json = {}

    async def stream(
        self, request: GenerateStreamRequest, room: int | None = None
    ) -> AsyncGenerator[GenerateStreamResponse, None]:
        """`room` replaces a budget that the server has refused."""
        if not self._model:
            await self.ready()
        dialect, is_chat = self._dialect, not isinstance(request.inputs, str)
        continuation = Continuation(request, echoes=dialect.chat.echoes)
        budget = room or request.remaining_tokens + continuation.rewound
        path = self._paths["chat" if is_chat else "completions"]
        body = self._body(request, continuation, budget)
        if continuation.thought and not continuation.prefill:
            await self._check_thought_is_open(body, continuation.thought)
        reader = ChunkReader(logprobs=request.parameters.logprobs, top_n=request.parameters.top_n_tokens or 0)
        parser, done, joining = SseParser(), False, continuation.is_joining
        try:
            async with self._http.request("POST", path, body, keep_alive=dialect.keep_alive) as response:
                await self._expect(response, "text/event-stream")
                while not done and (data := await response.content.readany()):
                    for event in parser.feed(data):
                        chunk = self._payload(event)
                        done = chunk is DONE
                        if done:
                            break
                        if chunk is None or (tokens := reader.feed(chunk)) is None:
                            continue
                        if joining:
                            tokens = [new for token in tokens for new in continuation.feed(token)]
                            joining = continuation.is_joining
                        for token in tokens:
                            yield GenerateStreamResponse(token=token)
                        if not tokens:
                            yield GenerateStreamResponse()
        except ContextOverflow as refusal:
            smaller = smaller_budget(meanings(self._wording, str(refusal)), request, budget)
            if room or reader.tokens or not smaller:
                raise
            async with aclosing(self.stream(request, smaller)) as items:
                async for item in items:
                    yield item
            return
        except (BackendUnavailable, StreamBroken):
            # After the finish reason, only the usage can be lost.
            if reader.finish_reason is None:
                self._capabilities = None
                raise
        details = reader.details(done=done)
        for token in continuation.flush():
            yield GenerateStreamResponse(token=token)
        continuation.correct(details, budget)
        yield GenerateStreamResponse(details=details)

    def _body(self, request: GenerateStreamRequest, continuation: Continuation, budget: int) -> Json:
        dialect, is_chat = self._dialect, not isinstance(request.inputs, str)
        route = dialect.chat if is_chat else dialect.completions
        body = input_fields(route, request, continuation) | (tool_fields(dialect, request) if is_chat else {})
        body |= option_fields(route, request.parameters) | self._extra(request)
        # So a null in `extra` takes out a field that a strict server refuses.
        body = {name: value for name, value in body.items() if value is not None}
        model = dialect.model_field or self._model["id"]
        return body | {"model": model, "stream": True, route.budget: budget}

    async def _check_thought_is_open(self, body: Json, thought: str) -> None:
        """Raises `InvalidRequest` unless the server's prompt for this request ends in the thought.

        Whether it does depends on the server's build and on the model's template. Where it does not, the
        model would think anew, and nothing in the stream would show that.
        """
        route = self._dialect.preview_route
        _, preview = await read_document(self._http, route, body) if route else (0, {})
        if not str(preview.get("prompt", "")).endswith(thought):
            raise InvalidRequest("The model server cannot continue a thought.")

    async def _describe(self) -> Capabilities:
        settings, chats = self._settings, self._settings.api == "chat"
        listing = await self._check_health(f"{self._address.openai_prefix}/models")
        entries = listing["data"] if isinstance(listing.get("data"), list) else []
        models = [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
        if self._capabilities is None:
            await self._check_route(self._paths[settings.api], api="OpenAI's", known=bool(models))
            name = settings.dialect or await self._recognize(models)
            self._dialect, self._wording = DIALECTS[name], DIALECTS[name].wording
            self._seconds_between_checks = HOSTED_CHECK_INTERVAL if self._dialect.is_hosted else 0
            if not self._model:
                self._model = self._choose_model(models)
                logger.info(
                    "Asking {} for {}, in the {} dialect.", self._http.endpoint, self._model["id"], name
                )
        dialect = self._dialect
        if dialect.health_route:
            await self._check_health(dialect.health_route)
        _, info = await read_document(self._http, dialect.info_route) if dialect.info_route else (0, {})
        listed = self._find_model(models)
        facts = info | listed | section(listed, "meta")

        route = dialect.chat if chats else dialect.completions
        version = version_in(info) if chats else ()
        lacking = {name for name, first in dialect.since.items() if version and version < first}
        template_has_tools = section(info, "chat_template_caps").get("supports_tools", True)
        if not (chats and settings.tools and template_has_tools):
            lacking.add("tools")
        continues = settings.continues and route.continuation is not None and "continuation" not in lacking
        limits = (count(facts.get(name)) for name in ("max_model_len", "n_ctx", "max_total_tokens"))
        # llama.cpp's router says more about a model while that is loaded, which makes it no other model.
        identity = listed if info.get("role") == "router" else facts
        names = dict.fromkeys(str(identity[name]) for name in _IDENTIFYING if identity.get(name))
        return Capabilities(
            input="messages" if chats else "text",
            options=route.declared_options | ({"tools"} - lacking),
            continues_from="text" if continues else None,
            continues_reasoning=continues and chats and dialect.preview_route is not None,
            adds_special_tokens=True,
            fingerprint=f"openai:{' '.join(names)}",
            model_id=self._options.model or listed["id"],
            max_input_tokens=count(facts.get("max_input_tokens")),
            max_total_tokens=next(filter(None, limits), None),
        )

    async def _recognize(self, models: list[Json]) -> str:
        """The name of the server's dialect."""
        owners = [model.get("owned_by") for model in models]
        for name, dialect in DIALECTS.items():
            if (dialect.owner and dialect.owner in owners) or self._address.host.endswith(dialect.hosts):
                return name
        for name, (route, field) in PROBE_ROUTES.items():
            if name in DIALECTS and field in (await read_document(self._http, route))[1]:
                return name
        return "generic"

    def _choose_model(self, models: list[Json]) -> Json:
        """The entry of the model to ask for. One that the server does not list is marked `unlisted`."""
        wanted, dialect = self._options.model, self._dialect
        for field in ("id", "root") if wanted else ():
            for model in models:
                if model.get(field) in (wanted, f"{wanted}:latest"):
                    return model
        if len(models) == 1 and (dialect.one_model or not wanted):
            return models[0]
        if (wanted and not dialect.lists_every_model) or (dialect.one_model and not models):
            return {"id": wanted or "default", "unlisted": True}
        names = self._http.endpoint.quote(", ".join(model["id"] for model in models[:20]))
        problem = f"has no model {wanted}" if wanted else f"lists {len(models)} models"
        raise self._misconfigured(problem, f"give one of {names} as --model" if names else "check --model")

    def _find_model(self, models: list[Json]) -> Json:
        """The current entry of the chosen model. If that has left the list, the entry of another model."""
        if "unlisted" in self._model:
            return self._model
        if not models:
            raise BackendUnavailable("The model server no longer lists its model.")
        return next((model for model in models if model["id"] == self._model["id"]), models[0])
