"""The routes for Anthropic's clients."""

from collections.abc import Callable
from functools import partial

from aiohttp import web

from worker.gateway.api import Api, Renderer, Route
from worker.gateway.apis.anthropic import render, shapes
from worker.gateway.apis.anthropic.request import CountBody, MessageBody
from worker.gateway.bodies import Json, Submission
from worker.gateway.context import NewRenderer, RequestContext


async def answer(
    kind: type[MessageBody | CountBody], renderer: Callable[..., Renderer], context: RequestContext
) -> web.StreamResponse:
    """Answer with a message, or with the length of its prompt."""

    def parse(given: Json) -> tuple[Submission, NewRenderer]:
        body = kind.read(given)
        return body.submission(), partial(renderer, body)

    return await context.answer(parse)


_MESSAGE = Route(
    partial(answer, MessageBody, render.MessageRenderer),
    "Answer a chat, in Anthropic's shapes",
    body=MessageBody,
    response=shapes.AnthropicMessage,
    events=shapes.MessageEvent,
)
_COUNT = Route(
    partial(answer, CountBody, render.CountRenderer),
    "Count the tokens of a chat's prompt",
    body=CountBody,
    response=shapes.TokenCount,
)
API = Api(
    {"/v1/messages": {"POST": _MESSAGE}, "/v1/messages/count_tokens": {"POST": _COUNT}},
    render_error=render.render_error,
    error_event="error",
    error_body=shapes.AnthropicErrorBody,
)
