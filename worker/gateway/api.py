"""What an HTTP API gives the gateway: its routes, and how it renders.

An API is a package under `apis`. Its `routes` module has an `Api` named `API`, whose handlers give the
`RequestContext` a function that parses a body into a `Submission`, and says how to make its `Renderer`.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiohttp import web
from pydantic import BaseModel

from worker.gateway.errors import ErrorBody, Failure, render_error
from worker.gateway.view import Update, WholeReply

Handler = Callable[[Any], Awaitable[web.StreamResponse]]
"""Answers one request, given its `RequestContext`."""


@dataclass(frozen=True)
class Route:
    """A handler, with what `/openapi.json` says about it.

    `response` and `events` are types that pydantic can describe, usually a `TypedDict`.
    """

    handler: Handler
    summary: str
    body: type[BaseModel] | None = None
    response: Any = dict[str, Any]
    """The type of its JSON, or a media type for other content. `None` if it only streams."""
    events: Any = None
    """The type of an event's data, if it can answer with a stream."""
    query: Mapping[str, str] = field(default_factory=dict)
    """What each query parameter means."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """What each request header means, apart from the key's."""
    status: int = 200
    needs_key: bool = True

    def __call__(self, context: Any) -> Awaitable[web.StreamResponse]:
        return self.handler(context)


@dataclass(frozen=True)
class Api:
    """One HTTP API. By default its errors have OpenAI's shape."""

    routes: Mapping[str, Mapping[str, Route]]
    """By path and method."""
    render_error: Callable[[Failure], tuple[int, Any]] = render_error
    """Gives an error's status and body."""
    error_event: str | None = None
    """The name of the event that carries that body in a stream."""
    error_body: Any = ErrorBody
    """The type of that body, for `/openapi.json`."""
    names_model: bool = True
    """Its responses say which model answered. Otherwise only a header can."""


class Renderer(Protocol):
    """Puts the replies to one request into an API's shapes.

    A renderer does no I/O, and keeps no large part of the body, since it lives as long as the reply.
    """

    def frames(self, index: int, update: Update) -> Iterable[bytes]:
        """What a stream sends for the next update of the reply with this index. See `sse.frame`."""

    def whole(self, replies: Sequence[WholeReply]) -> Any:
        """The JSON of a response that is not streamed."""
