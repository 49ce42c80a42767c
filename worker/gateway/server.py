"""The routes, what happens around every request, and the listening socket."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from time import monotonic
from typing import NamedTuple

from aiohttp import web

from worker.client import Client
from worker.errors import ChatWorkerError, ConfigError
from worker.gateway import admin, budgets, metrics, openapi, usage
from worker.gateway.api import Api, Route
from worker.gateway.apis import APIS
from worker.gateway.auth import ApiKey
from worker.gateway.catalog import Catalog
from worker.gateway.context import RequestContext
from worker.gateway.errors import NoSuchRoute, WrongMethod
from worker.gateway.options import GatewayOptions
from worker.gateway.own_workers import Supervisor
from worker.gateway.shared import Gateway
from worker.gateway.sse import to_json
from worker.net.server import serve_http
from worker.telemetry.logs import log_exception


async def _describe(context: RequestContext) -> web.Response:
    return web.Response(text=_document(), content_type="application/json")


@cache
def _document() -> str:
    return to_json(openapi.document(ROUTES))


_OPENAPI = Api({"/openapi.json": {"GET": Route(_describe, "This document", needs_key=False)}})

ROUTES: dict[str, dict[str, Api]] = {}
"""The API that serves each path and method."""
for _api in (admin.API, _OPENAPI, usage.API, *APIS):
    for _path, _handlers in _api.routes.items():
        ROUTES.setdefault(_path, {}).update(dict.fromkeys(_handlers, _api))
ROUTES["/{unknown:.*}"] = {}

_PROBES = ("/health", "/ready")
_CALLER_LEFT = 499
_CANCEL_TIMEOUT = 2.0


class Listening(NamedTuple):
    """A gateway that is taking requests."""

    url: str
    catalog: Catalog
    use_keys: Callable[[Sequence[ApiKey]], None]


@asynccontextmanager
async def listen(
    client: Client, options: GatewayOptions, supervisor: Supervisor | None = None
) -> AsyncIterator[Listening]:
    """Serve during the block. Requests then get `shutdown_timeout` to finish. Raises `ConfigError`."""
    gateway = Gateway(client, options, supervisor)
    timeouts = options.shutdown_timeout / 2  # aiohttp waits for this long twice.
    app = _application(gateway)
    try:
        async with serve_http(
            app, options.host, options.port, handler_cancellation=True, shutdown_timeout=timeouts
        ) as port:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            gateway.accounts.watch(key.key_id for key in options.keys)
            yield Listening(url, gateway.catalog, gateway.use_keys)
    finally:
        await gateway.media.close()
        await gateway.service.close(_CANCEL_TIMEOUT)
        await gateway.accounts.close(_CANCEL_TIMEOUT)


def _application(gateway: Gateway) -> web.Application:
    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers.setdefault("Cache-Control", "no-store")
        about_limits = request.get(budgets.HEADERS, {})
        response.headers.update(about_limits)
        if gateway.options.cors_origin:
            response.headers["Vary"] = "Origin"
        origin = request.headers.get("Origin")
        if origin and origin.isascii() and gateway.origins.may_read(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            exposed = dict.fromkeys(["X-Reply-Id", "X-Model", "Retry-After", "Location", *about_limits])
            response.headers["Access-Control-Expose-Headers"] = ", ".join(exposed)

    async def send_readers_away(app: web.Application) -> None:
        gateway.stopping.set()
        for stream in gateway.resumable:
            stream.disconnect()

    app = web.Application()
    for route in ROUTES:
        app.router.add_route("*", route, partial(_handle, gateway, route))
    app.on_response_prepare.append(add_headers)
    app.on_shutdown.append(send_readers_away)
    return app


async def _handle(gateway: Gateway, route: str, request: web.Request) -> web.StreamResponse:
    started, status, apis = monotonic(), _CALLER_LEFT, ROUTES[route]
    method = "GET" if request.method == "HEAD" else request.method
    api = apis.get(method) or _nearest_api(route if apis else request.path)
    try:
        response = await _answer(RequestContext(request, gateway, api), route, method)
        status = response.status
        return response
    except ConnectionError:
        raise asyncio.CancelledError from None  # As when aiohttp is the first to notice.
    finally:
        label = route.replace(":.+", "").replace(":.*", "")
        metrics.REQUESTS.labels(label, request.method if request.method in apis else "other", status).inc()
        metrics.DURATION.labels(label).observe(monotonic() - started)


def _nearest_api(path: str) -> Api:
    """The API in whose words to refuse a wrong method or path: that of the longest route that begins it."""
    above = [
        route for route, apis in ROUTES.items() if apis and (path == route or path.startswith(f"{route}/"))
    ]
    return next(reversed(ROUTES[max(above, key=len)].values())) if above else admin.API


async def _answer(context: RequestContext, route: str, method: str) -> web.StreamResponse:
    headers, methods = context.request.headers, list(ROUTES[route])
    try:
        if route not in _PROBES:
            context.gateway.origins.check(headers.get("Host", "localhost"), headers.get("Origin"))
        if not methods:
            raise NoSuchRoute(
                f"There is no route {context.request.rel_url.raw_path[:256]}. See /openapi.json."
            )
        if method == "OPTIONS":
            return _preflight(context.request, methods)
        if method not in methods:
            context.headers["Allow"] = ", ".join(methods)
            raise WrongMethod(f"This route takes {' or '.join(methods)}.")
        return await context.api.routes[route][method](context)
    except ConnectionError:
        raise
    except ConfigError as error:
        log_exception(f"The gateway cannot use Redis as it is set up: {error}", error)
    except ChatWorkerError as error:
        return await context.fail(error)
    except Exception as error:
        log_exception(f"{method} {route} failed", error)
    return await context.fail(ChatWorkerError("The gateway failed on this request."))


def _preflight(request: web.Request, methods: list[str]) -> web.Response:
    """The answer to a CORS preflight. It allows nothing by itself, since only a listed origin gets named."""
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": ", ".join(methods),
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
