"""The backend for OpenAI-compatible servers: finds out which server this is, and streams from it."""

import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Literal

from loguru import logger
from pydantic import Field
from pydantic_core import to_json

from worker.backends.base import BackendOptions
from worker.backends.remote.base import DONE, MediaKinds, RemoteBackend, StreamSettings
from worker.backends.remote.budget import MIN_BYTES_PER_TOKEN, OPEN_ENDED_TOKENS, first_budget
from worker.backends.remote.errors import meanings, message_in, own_words
from worker.backends.remote.openai.continuation import Continuation
from worker.backends.remote.openai.dialects import DIALECTS, OPERATOR_ONLY, RESERVED
from worker.backends.remote.openai.discovery import choose_model, find_model, fingerprint
from worker.backends.remote.openai.fallbacks import Fallbacks
from worker.backends.remote.openai.media import image_probe, says_it_is_blind, stated_media
from worker.backends.remote.openai.reader import ChunkReader
from worker.backends.remote.openai.request import RequestBody, Variant
from worker.backends.remote.probes import PROBE_ROUTES, TgiLinkProbe, read_document
from worker.backends.remote.values import Json, count, models_in, section
from worker.errors import BackendUnavailable, ConfigError, InvalidRequest, StreamBroken
from worker.interface import (
    ANSWER_SHARE,
    IMAGE_TOKENS_GUESS,
    Capabilities,
    GenerateStreamRequest,
    GenerateStreamResponse,
)
from worker.net.http import read_json
from worker.net.sse import SseParser
from worker.protocol import Message

HOSTED_CHECK_INTERVAL = 30.0
MAX_LEFT_OUT_SECONDS = 600.0
"""How long a refused field is left out. One caller's odd data must not take it from the others for good."""
MAX_LEFT_OUT_FIELDS = 64

# Plain words, which any tokenizer and template keep as they are.
_THOUGHT_MARK, _ANSWER_MARK = "Xthoughtx", "Xanswerx"


class OpenAiSettings(StreamSettings, frozen=True):
    """The `--backend-option`s of the `openai` backend."""

    api: Literal["chat", "completions"] = "chat"
    dialect: Literal[*DIALECTS] | None = None  # type: ignore[valid-type]
    continues: bool = Field(True, alias="continue")
    tools: bool = True
    media: MediaKinds | None = None


class OpenAiBackend(RemoteBackend):
    """A server with OpenAI's chat or completions route, addressed in its own dialect."""

    kind = "openai"
    reserved = RESERVED
    operator_only = OPERATOR_ONLY

    def __init__(self, options: BackendOptions) -> None:
        self._settings = OpenAiSettings.parse(options.settings)
        super().__init__(options, self._settings)
        if self._settings.media and self._settings.api != "chat":
            raise ConfigError("--backend-option media: only api=chat can carry images and files.")
        prefix = self._address.openai_prefix
        self._paths = {"chat": f"{prefix}/chat/completions", "completions": f"{prefix}/completions"}
        if options.route:
            self._paths[self._settings.api] = options.route
        self._dialect = DIALECTS["generic"]
        # The model is chosen once. A server that later has another must not get our jobs for it.
        self._model: Json = {}
        self._setup: Json = {}
        # What refusals and streams have shown about the server.
        self._refuses_tools = self._refuses_images = False
        self._links = TgiLinkProbe()
        self._left_out_until: dict[str, float] = {}
        self._reasoning_field: str | None = None

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        if not self._model:
            await self.ready()
        dialect, parameters = self._dialect, request.parameters
        if dialect.is_hosted and self._reasoning_field:
            dialect = replace(dialect, reasoning_fields=(self._reasoning_field,))
        path = self._paths["completions" if isinstance(request.inputs, str) else "chat"]
        continuation = Continuation(request, echoes=dialect.chat.echoes)
        breaks_links = dialect.fetches_image_links and self._links.may_fetch
        write = partial(
            RequestBody, dialect, request, continuation, self._extra(request), breaks_links=breaks_links
        )
        fallbacks = Fallbacks(dialect, request, write, self._first_variant(request, continuation))
        model = {"model": dialect.model_field or self._model["id"]}
        await self._preview(fallbacks.body.fields | model, continuation)
        while True:
            reader = ChunkReader(logprobs=parameters.logprobs, top_n=parameters.top_n_tokens or 0)
            parser, done, joining = SseParser(), False, continuation.is_joining
            body = fallbacks.body.fields | model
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
                        if reader.has_begun:
                            self._http.allow_batching(response)
            except InvalidRequest as refusal:
                if reader.has_begun:
                    raise
                self._learn_from(refusal)
                fallbacks.fall_back(refusal)
                continue
            except (BackendUnavailable, StreamBroken):
                # After the finish reason, only the usage can be lost.
                if reader.finish_reason is None:
                    self._capabilities = None
                    raise
            break
        details = reader.details(done=done, dialect=dialect)
        self._remember(fallbacks, reader)
        for token in continuation.flush():
            yield GenerateStreamResponse(token=token)
        continuation.correct(details, fallbacks.variant.budget)
        yield GenerateStreamResponse(details=details)

    def _first_variant(self, request: GenerateStreamRequest, continuation: Continuation) -> Variant:
        dialect, context = self._dialect, self._context_tokens()
        wanted = request.remaining_tokens + continuation.rewound
        budget: int | None = first_budget(wanted, context)
        if dialect.max_grammar_tokens and (request.parameters.grammar or request.tools):
            budget = first_budget(min(wanted, dialect.max_grammar_tokens), context)
        elif dialect.route_for(request).fills_context and wanted >= (
            self._max_total_tokens or OPEN_ENDED_TOKENS
        ):
            # Near the end of the context a number is sent, since its refusal tells how long the prompt is.
            prompt_tokens = _most_tokens(request)
            if context is None or (
                context == self._max_total_tokens and context - prompt_tokens > context / ANSWER_SHARE
            ):
                budget = None
        now = time.monotonic()
        self._left_out_until = {name: until for name, until in self._left_out_until.items() if until > now}
        # A server with a template can lose a second system message without a word, or fail to parse a call.
        has_template = not dialect.is_hosted
        return Variant(
            budget=budget,
            left_out=frozenset(self._left_out_until),
            strictness=1 if has_template else 0,
            wraps_raw_arguments=has_template,
        )

    def _learn_from(self, refusal: InvalidRequest) -> None:
        """Withdraw the `tools` capability if the server says that it has none at all."""
        words = own_words(refusal)
        # Further into a message, such words may be about this request only, or be quoted from it.
        if (phrase := meanings(self._wording, words).get("no_tools")) and words.startswith(phrase):
            logger.warning("The model server has no tool calls of its own, so tools go into the prompt.")
            self._refuses_tools = True
            if known := self._capabilities:
                self._capabilities = replace(known, options=known.options - {"tools"})

    def _remember(self, fallbacks: Fallbacks, reader: ChunkReader) -> None:
        """Keep what it took to get an answer, so that the next request is not refused."""
        self._reasoning_field = reader.reasoning_field or self._reasoning_field
        for name in fallbacks.body.attached - fallbacks.variant.left_out:
            self._left_out_until.pop(name, None)
        for name in fallbacks.unknown_fields & fallbacks.variant.left_out:
            if len(self._left_out_until) < MAX_LEFT_OUT_FIELDS:
                self._left_out_until[name] = time.monotonic() + MAX_LEFT_OUT_SECONDS

    async def _preview(self, body: Json, continuation: Continuation) -> None:
        """Raises `InvalidRequest` unless the server's prompt would end in the reply so far.

        That depends on the server's build and on the model's template. Where it does not, the model starts
        anew, and nothing in the stream shows it.
        """
        preview, thought, prefill = self._dialect.preview, continuation.thought, continuation.prefill
        is_required = bool(preview and preview.is_required) if prefill else bool(thought)
        if "messages" not in body or not (thought or is_required):
            return
        prompt = ""
        if preview is not None:
            marked = {"role": "assistant", "content": prefill and _ANSWER_MARK}
            marked |= {name: _THOUGHT_MARK for name in body["messages"][-1] if name.startswith("reasoning")}
            asked = body | {"messages": [*body["messages"][:-1], marked], **preview.fields}
            prompt = str(preview.read((await read_document(self._http, preview.route, asked))[1]) or "")
        if (prompt or is_required) and not prompt.endswith(_ANSWER_MARK if prefill else _THOUGHT_MARK):
            raise InvalidRequest(f"The model server cannot continue {'a reply' if prefill else 'a thought'}.")
        continuation.thought_is_in_prompt = _THOUGHT_MARK in prompt or not prompt

    async def _describe(self) -> Capabilities:
        settings, chats = self._settings, self._settings.api == "chat"
        models = models_in(await self._check_health(f"{self._address.openai_prefix}/models"))
        if self._capabilities is None:
            await self._check_setup(models)
        dialect = self._dialect
        if dialect.health_route:
            await self._check_health(dialect.health_route)
        _, info = await read_document(self._http, dialect.info_route) if dialect.info_route else (0, {})
        if dialect.fetches_image_links:
            await self._links.update(self._http, info)
        listed = find_model(models, self._model)
        facts = info | listed | section(listed, "meta")

        route = dialect.chat if chats else dialect.completions
        lacking = {name for name, lacks in dialect.lacks(self._setup | facts).items() if lacks and chats}
        if self._refuses_tools or not (chats and settings.tools):
            lacking.add("tools")
        continues = settings.continues and route.continuation is not None and "continuation" not in lacking
        limits = (count(facts.get(name)) for name in ("max_model_len", "n_ctx", "max_total_tokens"))
        return Capabilities(
            input="messages" if chats else "text",
            options=(route.declared_options | {"tools"}) - lacking,
            continues_from="text" if continues else None,
            continues_reasoning=continues and chats and dialect.continues_reasoning,
            media=self._media(self._setup | facts) if chats else frozenset(),
            adds_special_tokens=True,
            fingerprint=fingerprint(listed, facts),
            model_id=self._options.model or listed["id"],
            max_input_tokens=count(facts.get("max_input_tokens")),
            max_total_tokens=next(filter(None, limits), None),
        )

    def _media(self, facts: Json) -> frozenset[str]:
        """What the server takes besides text: by the operator's word, its own, or else its dialect."""
        if self._settings.media is not None:
            return self._settings.media
        if self._refuses_images:
            return frozenset()
        stated = stated_media(facts)
        return self._dialect.media if stated is None else stated

    async def _check_setup(self, models: list[Json]) -> None:
        """Check the route, and find the dialect and the model. The server may have been started anew."""
        await self._check_route(self._paths[self._settings.api], api="OpenAI's", known=bool(models))
        name = self._settings.dialect or await self._recognize(models)
        self._dialect = dialect = DIALECTS[name]
        self._wording, self._refuses_tools = dialect.wording, False
        self._seconds_between_checks = HOSTED_CHECK_INTERVAL if dialect.is_hosted else 0
        if not self._model:
            self._model = self._choose_model(models)
            logger.info("Asking {} for {}, in the {} dialect.", self._http.endpoint, self._model["id"], name)
        if dialect.setup_route:
            route = dialect.setup_route.removeprefix("POST ")
            body = None if route == dialect.setup_route else {"model": self._model["id"]}
            _, self._setup = await read_document(self._http, route, body)
        self._refuses_images = await self._probe_refuses_images()

    async def _probe_refuses_images(self) -> bool:
        route = self._dialect.image_probe_route
        if route is None or self._settings.api != "chat" or self._settings.media is not None:
            return False
        body = {"model": self._model["id"], "messages": image_probe()}
        async with self._http.request("POST", route, body) as response:
            return response.status != 200 and says_it_is_blind(message_in(await read_json(response)) or "")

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
        wanted = self._options.model
        if model := choose_model(models, wanted, self._dialect):
            return model
        names = self._http.endpoint.quote(", ".join(model["id"] for model in models[:20]))
        problem = f"has no model {wanted}" if wanted else f"lists {len(models)} models"
        raise self._misconfigured(problem, f"give one of {names} as --model" if names else "check --model")


def _most_tokens(request: GenerateStreamRequest) -> int:
    """A high guess at the prompt's tokens. Those of an image do not depend on its bytes."""
    media = [part for item in request.inputs if isinstance(item, Message) for part in item.media]
    text_bytes = len(to_json(request.inputs)) - sum(len(part.data) for part in media)
    return text_bytes // MIN_BYTES_PER_TOKEN + 4 * IMAGE_TOKENS_GUESS * len(media)
