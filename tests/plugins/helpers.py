"""What the plugin tests share."""

import asyncio
import socket
from contextlib import asynccontextmanager
from dataclasses import replace
from types import ModuleType

import uvicorn
from aiohttp import web

from harness.waiting import soon, until
from worker.plugins.base import CallContext
from worker.plugins.loading import open_toolbox
from worker.plugins.sources import read_sources
from worker.protocol import WorkRequest

CONTEXT = CallContext(call_id="call_1", reply_id="reply", tenant="acme", user="ada", metadata={})


def module_of(*members):
    module = ModuleType("sample")
    vars(module).update({member.__name__: member for member in members})
    return module


def loaded(target, options=None, policy=None, **extras):
    """A toolbox with one plugin."""
    named = {f"it.{name}": value for name, value in (options or {}).items()}
    return open_toolbox(read_sources([f"it={target}"], named), policy, **extras)


async def use(toolbox, tool, /, **arguments):
    return await soon(toolbox.tools[tool](arguments, CONTEXT))


async def use_with(toolbox, tool, secrets):
    """Call a tool that has no arguments, for a request with these secrets."""
    return await soon(toolbox.tools[tool]({}, replace(CONTEXT, secrets=secrets)))


def request_for(*plugins, **parameters):
    chat = [{"role": "user", "content": "Hi"}]
    return WorkRequest(id="reply", input=chat, parameters={"plugins": plugins, **parameters})


@asynccontextmanager
async def serving(app):
    """The URL of an ASGI app."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        running = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await soon(running)


class Host:
    """A loopback server whose `pages` are JSON values, texts or handlers. Any other path answers "ok"."""

    def __init__(self, address="127.0.0.1", port=0):
        self.address, self.port = address, port
        self.pages = {}
        self.requests = []

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._answer, handler_cancellation=True))
        await self._runner.setup()
        await web.TCPSite(self._runner, self.address, self.port).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://{self.address}:{self.port}"
        return self

    async def __aexit__(self, *exc_info):
        await self._runner.cleanup()

    @property
    def paths(self):
        return [request.raw_path for request in self.requests]

    async def _answer(self, request):
        await request.read()
        self.requests.append(request)
        page = self.pages.get(request.path, "ok")
        if callable(page):
            return await page(request)
        return web.Response(text=page) if isinstance(page, str) else web.json_response(page)


def responding(**response):
    async def answer(request):
        return web.Response(**response)

    return answer


def redirect(location, status=307):
    return responding(status=status, headers={"Location": location})


def api(method="get", path="/ping", *, document=None, **operation):
    """An OpenAPI document whose one operation is called ping."""
    return {
        "openapi": "3.0.3",
        "paths": {path: {method: {"operationId": "ping", **operation}}},
        **(document or {}),
    }


def json_body(schema):
    return {"required": True, "content": {"application/json": {"schema": schema}}}
