"""The routes, what happens around every request, and the listening socket."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic

from aiohttp import web
from aiohttp.typedefs import Handler

from worker.client import Client
from worker.errors import ChatWorkerError, ConfigError
from worker.gateway import admin, metrics
from worker.gateway.apis.openai import routes as openai
from worker.gateway.apis.replies import routes as replies
from worker.gateway.apis.tgi import routes as tgi
from worker.gateway.catalog import Catalog
from worker.gateway.context import Gateway, RequestContext
from worker.gateway.errors import NoSuchRoute, WrongMethod
from worker.gateway.options import GatewayOptions
from worker.net.server import serve_http
from worker.telemetry.logs import log_exception

RouteHandler = Callable[[RequestContext], Awaitable[web.StreamResponse]]

ROUTES: dict[str, dict[str, RouteHandler]] = {
    "/v1/chat/completions": {"POST": openai.chat_completions},
    "/v1/completions": {"POST": openai.completions},
    "/v1/models": {"GET": openai.list_models},
    "/v1/models/{name:.+}": {"GET": openai.show_model},
    "/": {"GET": admin.page, "POST": tgi.generate_either},
    "/generate": {"POST": tgi.generate},
    "/generate_stream": {"POST": tgi.generate_stream},
    "/info": {"GET": tgi.info},
    "/v1/replies": {"POST": replies.create},
    "/v1/replies/{id}": {"GET": replies.fetch, "DELETE": replies.delete},
    "/v1/replies/{id}/events": {"GET": replies.follow},
    "/v1/replies/{id}/cancel": {"POST": replies.cancel},
    "/v1/fleet": {"GET": admin.fleet},
    "/static/{name}": {"GET": admin.page},
    "/health": {"GET": admin.health},
    "/ready": {"GET": admin.ready},
    "/metrics": {"GET": admin.scrape},
    "/{unknown:.*}": {},
}
_PROBES = ("/health", "/ready")
_CALLER_LEFT = 499
_CANCEL_TIMEOUT = 2.0


@dataclass(frozen=True)
class Listening:
    url: str
    catalog: Catalog


@asynccontextmanager
async def listen(client: Client, options: GatewayOptions) -> AsyncIterator[Listening]:
    """Serves during the block. Requests then get `shutdown_timeout` to finish. Raises `ConfigError`."""
    gateway = Gateway(client, options)
    timeouts = options.shutdown_timeout / 2  # aiohttp waits for this long twice.
    app = _application(gateway)
    try:
        async with serve_http(
            app, options.host, options.port, handler_cancellation=True, shutdown_timeout=timeouts
        ) as port:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
            yield Listening(f"http://{f'[{host}]' if ':' in host else host}:{port}", gateway.catalog)
    finally:
        await gateway.service.close(_CANCEL_TIMEOUT)


def _application(gateway: Gateway) -> web.Application:
    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers.setdefault("Cache-Control", "no-store")
        if gateway.options.cors_origin:
            response.headers["Vary"] = "Origin"
        if (
            (origin := request.headers.get("Origin"))
            and origin.isascii()
            and gateway.origins.may_read(origin)
        ):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "X-Reply-Id, Retry-After, Location"

    async def send_readers_away(app: web.Application) -> None:
        for connection in list(gateway.resumable):
            connection.close()

    app = web.Application()
    for route in ROUTES:
        app.router.add_route("*", route, _handler(gateway, route))
    app.on_response_prepare.append(add_headers)
    app.on_shutdown.append(send_readers_away)
    return app


def _handler(gateway: Gateway, route: str) -> Handler:
    endpoints = ROUTES[route]
    for_tgi = any(endpoint.__module__ == tgi.__name__ for endpoint in endpoints.values())
    label = route.replace(":.+", "").replace(":.*", "")

    async def handle(request: web.Request) -> web.StreamResponse:
        started, status = monotonic(), _CALLER_LEFT
        try:
            response = await _answer(RequestContext(request, gateway, for_tgi=for_tgi), route)
            status = response.status
            return response
        except ConnectionError:
            raise asyncio.CancelledError from None  # As when aiohttp is the first to notice.
        finally:
            method = request.method if request.method in endpoints else "other"
            metrics.REQUESTS.labels(label, method, status).inc()
            metrics.DURATION.labels(label).observe(monotonic() - started)

    return handle


async def _answer(context: RequestContext, route: str) -> web.StreamResponse:
    request, endpoints = context.request, ROUTES[route]
    try:
        if route not in _PROBES:
            context.gateway.origins.check(
                request.headers.get("Host", "localhost"), request.headers.get("Origin")
            )
        if not endpoints:
            raise NoSuchRoute("There is no such route.")
        if request.method == "OPTIONS":
            return _preflight(request, list(endpoints))
        is_head = request.method == "HEAD" and endpoints.get("GET") is not replies.follow
        if (endpoint := endpoints.get("GET" if is_head else request.method)) is None:
            context.headers["Allow"] = ", ".join(endpoints)
            raise WrongMethod(f"This route takes {' or '.join(endpoints)}.")
        return await endpoint(context)
    except ConnectionError:
        raise
    except ConfigError as error:
        log_exception(f"The gateway cannot use Redis as it is set up: {error}", error)
    except ChatWorkerError as error:
        return await context.fail(error)
    except Exception as error:
        log_exception(f"{request.method} {route} failed", error)
    return await context.fail(ChatWorkerError("The gateway failed on this request."))


def _preflight(request: web.Request, methods: list[str]) -> web.Response:
    """It allows nothing by itself: only a listed origin is named in the answer."""
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": ", ".join(methods),
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
