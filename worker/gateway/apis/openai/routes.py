"""The routes for OpenAI's clients, which TGI's clients use for chat too."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aiohttp import web

from worker.gateway.api import Api, Renderer, Route
from worker.gateway.apis.openai import shapes
from worker.gateway.apis.openai.render import FINGERPRINT, ChatRenderer, ClientQuirks, CompletionRenderer
from worker.gateway.apis.openai.request import ChatBody, CompletionBody
from worker.gateway.apis.tgi.routes import API as TGI
from worker.gateway.auth import Caller
from worker.gateway.bodies import Json, Submission
from worker.gateway.catalog import PLACEHOLDERS
from worker.gateway.context import NewRenderer, RequestContext
from worker.queue.status import QueueStatus


async def complete(
    kind: type[ChatBody | CompletionBody], renderer: Callable[..., Renderer], context: RequestContext
) -> web.StreamResponse:
    """Answer a chat, or a completion."""

    def parse(given: Json) -> tuple[Submission, NewRenderer]:
        client = _recognize(context, given)
        body = kind.read(given)
        return body.submission(), partial(renderer, body, client)

    return await context.answer(parse)


async def list_models(context: RequestContext) -> web.Response:
    caller, gateway = context.caller(), context.gateway
    queues = await gateway.service.status(await gateway.catalog.names(caller))
    queues.sort(key=lambda queue: queue.model != gateway.catalog.default)
    return context.respond({"object": "list", "data": [_model(queue, caller) for queue in queues]})


async def show_model(context: RequestContext) -> web.Response:
    caller, gateway = context.caller(), context.gateway
    model = await gateway.catalog.resolve(context.request.match_info["name"], caller)
    [queue] = await gateway.service.status([model])
    return context.respond(_model(queue, caller))


def _model(queue: QueueStatus, caller: Caller) -> Json:
    tools = sorted([*filter(caller.may_use, queue.tools), *caller.whole_plugins(queue)])
    return {"id": queue.model, "object": "model", "created": 0, "owned_by": FINGERPRINT, "tools": tools}


def _recognize(context: RequestContext, body: Json) -> ClientQuirks:
    """The client that sent this body. From here on, TGI's clients get their errors in TGI's shape.

    TGI's manual has people send `model: "tgi"` from OpenAI's clients too, but those name themselves.
    """
    model, agent = body.get("model"), context.request.headers.get("User-Agent", "")
    if not isinstance(model, str) or model not in PLACEHOLDERS or "openai" in agent.lower():
        return ClientQuirks.OPENAI
    if "hf_hub" in agent or model == "tgi":
        context.api = replace(context.api, render_error=TGI.render_error)
    if "hf_hub" in agent or model != "tgi":
        return ClientQuirks.OPENAI
    context.reads_only_events = body.get("stream") is True
    # It sends every option that it knows, if only as null.
    return ClientQuirks.TEXT_GENERATION if "tool_prompt" in body else ClientQuirks.TEXT_GENERATION_0_7


_CHAT = Route(
    partial(complete, ChatBody, ChatRenderer),
    "Answer a chat",
    body=ChatBody,
    response=shapes.ChatCompletion,
    events=shapes.ChatCompletionChunk,
)
_COMPLETION = Route(
    partial(complete, CompletionBody, CompletionRenderer),
    "Continue a prompt",
    body=CompletionBody,
    response=shapes.Completion,
    events=shapes.Completion,
)
API = Api(
    {
        "/v1/chat/completions": {"POST": _CHAT},
        "/v1/completions": {"POST": _COMPLETION},
        "/v1/models": {"GET": Route(list_models, "List the models", response=shapes.ModelList)},
        "/v1/models/{name:.+}": {"GET": Route(show_model, "Describe a model", response=shapes.Model)},
    }
)
