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
from worker.gateway import metrics, openai, operations, replies, tgi
from worker.gateway.catalog import Catalog
from worker.gateway.exchange import Exchange, Gateway
from worker.gateway.failures import NoSuchRoute, WrongMethod
from worker.gateway.options import GatewayOptions
from worker.net.server import serve_http
from worker.telemetry.logs import log_exception

Endpoint = Callable[[Exchange], Awaitable[web.StreamResponse]]

ROUTES: dict[str, dict[str, Endpoint]] = {
    "/v1/chat/completions": {"POST": openai.chat_completions},
    "/v1/completions": {"POST": openai.completions},
    "/v1/models": {"GET": openai.list_models},
    "/v1/models/{name:.+}": {"GET": openai.show_model},
    "/": {"GET": operations.page, "POST": tgi.generate_either},
    "/generate": {"POST": tgi.generate},
    "/generate_stream": {"POST": tgi.generate_stream},
    "/info": {"GET": tgi.info},
    "/v1/replies": {"POST": replies.create},
    "/v1/replies/{id}": {"GET": replies.fetch, "DELETE": replies.delete},
    "/v1/replies/{id}/events": {"GET": replies.follow},
    "/v1/replies/{id}/cancel": {"POST": replies.cancel},
    "/v1/fleet": {"GET": operations.fleet},
    "/static/{name}": {"GET": operations.page},
    "/health": {"GET": operations.health},
    "/ready": {"GET": operations.ready},
    "/metrics": {"GET": operations.scrape},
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
    patience = options.shutdown_timeout / 2  # aiohttp waits for this long twice.
    app = _application(gateway)
    try:
        async with serve_http(
            app, options.host, options.port, handler_cancellation=True, shutdown_timeout=patience
        ) as port:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
            yield Listening(f"http://{f'[{host}]' if ':' in host else host}:{port}", gateway.catalog)
    finally:
        await gateway.desk.close(_CANCEL_TIMEOUT)


def _application(gateway: Gateway) -> web.Application:
    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers.setdefault("Cache-Control", "no-store")
        if gateway.options.cors_origins:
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
            response = await _answer(Exchange(request, gateway, for_tgi=for_tgi), route)
            status = response.status
            return response
        except ConnectionError:
            raise asyncio.CancelledError from None  # As when aiohttp is the first to notice.
        finally:
            method = request.method if request.method in endpoints else "other"
            metrics.REQUESTS.labels(label, method, status).inc()
            metrics.DURATION.labels(label).observe(monotonic() - started)

    return handle


async def _answer(exchange: Exchange, route: str) -> web.StreamResponse:
    request, endpoints = exchange.request, ROUTES[route]
    try:
        if route not in _PROBES:
            exchange.gateway.origins.check(
                request.headers.get("Host", "localhost"), request.headers.get("Origin")
            )
        if not endpoints:
            raise NoSuchRoute("There is no such route.")
        if request.method == "OPTIONS":
            return _preflight(request, list(endpoints))
        is_head = request.method == "HEAD" and endpoints.get("GET") is not replies.follow
        if (endpoint := endpoints.get("GET" if is_head else request.method)) is None:
            exchange.headers["Allow"] = ", ".join(endpoints)
            raise WrongMethod(f"This route takes {' or '.join(endpoints)}.")
        return await endpoint(exchange)
    except ConnectionError:
        raise
    except ConfigError as error:
        log_exception(f"The gateway cannot use Redis as it is set up: {error}", error)
    except ChatWorkerError as error:
        return await exchange.fail(error)
    except Exception as error:
        log_exception(f"{request.method} {route} failed", error)
    return await exchange.fail(ChatWorkerError("The gateway failed on this request."))


def _preflight(request: web.Request, methods: list[str]) -> web.Response:
    """It allows nothing by itself: only a listed origin is named in the answer."""
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": ", ".join(methods),
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
