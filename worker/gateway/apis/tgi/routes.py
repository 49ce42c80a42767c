"""The routes for the clients of text-generation-inference."""

from functools import partial
from importlib.metadata import version

from aiohttp import web

from worker.gateway.api import Api, Route
from worker.gateway.apis.tgi.render import GenerateRenderer, render_error
from worker.gateway.apis.tgi.request import GenerateBody
from worker.gateway.apis.tgi.shapes import Generation, GenerationEvent, TgiError
from worker.gateway.bodies import MAX_COPIES, Json, Submission, max_items
from worker.gateway.context import NewRenderer, RequestContext
from worker.protocol import MAX_INT32


async def generate(context: RequestContext, *, stream: bool | None = None) -> web.StreamResponse:
    """Answer a prompt. Where the route does not say whether to `stream`, the body does."""

    def parse(given: Json) -> tuple[Submission, NewRenderer]:
        body = GenerateBody.read(given)
        renderer = GenerateRenderer(body, context.headers, in_list=stream is None)
        return body.submission(stream=body.stream if stream is None else stream), lambda model, ids: renderer

    return await context.answer(parse)


async def info(context: RequestContext) -> web.Response:
    """Describe the model. Clients require all these fields, though most mean nothing for a fleet."""
    caller, gateway = context.caller(), context.gateway
    length = gateway.options.max_context or MAX_INT32
    return context.respond(
        {
            "model_id": await gateway.catalog.resolve(None, caller),
            "model_dtype": "unknown",
            "model_device_type": "unknown",
            "model_pipeline_tag": "text-generation",
            "router": "chat-worker",
            "version": version("chat-worker"),
            "max_concurrent_requests": MAX_INT32 if caller.max_open is None else caller.max_open,
            "max_best_of": MAX_COPIES,
            "max_client_batch_size": MAX_COPIES,
            "max_stop_sequences": max_items("stop"),
            "max_input_length": length - 1,
            "max_input_tokens": length - 1,
            "max_total_tokens": length,
            "max_batch_total_tokens": MAX_INT32,
            "max_waiting_tokens": 0,
            "waiting_served_ratio": 0.0,
            "validation_workers": 1,
        }
    )


_EITHER = Route(
    generate,
    "Continue a prompt, as a stream or not",
    body=GenerateBody,
    response=list[Generation],
    events=GenerationEvent,
)
_WHOLE = Route(partial(generate, stream=False), "Continue a prompt", body=GenerateBody, response=Generation)
_STREAM = Route(
    partial(generate, stream=True),
    "Continue a prompt, as a stream",
    body=GenerateBody,
    response=None,
    events=GenerationEvent,
)
API = Api(
    {
        "/": {"POST": _EITHER},
        "/generate": {"POST": _WHOLE},
        "/generate_stream": {"POST": _STREAM},
        "/info": {"GET": Route(info, "Describe the default model")},
    },
    render_error=render_error,
    error_body=TgiError,
    names_model=False,
)
