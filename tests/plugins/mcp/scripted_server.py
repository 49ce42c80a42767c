"""An MCP server whose answers a test writes, for the faults that the SDK's server cannot have."""

import itertools

from aiohttp import web

SCHEMA = {"type": "object", "properties": {}}


def tool(name, **fields):
    return {"name": name, "inputSchema": SCHEMA, **fields}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


class ScriptedServer:
    """A page for a `Host`, of protocol version 2025-11-25. It refuses a request outside of a session.

    `pages` are the answers to tools/list by cursor. `result` answers every call, and may be a handler.
    """

    def __init__(self, *tools, pages=None, result=None, instructions=None):
        self.pages = pages or {None: {"tools": list(tools)}}
        self.result = result or {"content": [text("ok")]}
        self.instructions = instructions
        self.capabilities = None
        self.open_sessions = set()
        self._numbers = itertools.count()

    def on(self, host, path="/mcp"):
        host.pages[path] = self
        return host.url + path

    async def __call__(self, request):
        session = request.headers.get("Mcp-Session-Id")
        if request.method == "GET":
            return web.Response(status=405)
        if request.method == "DELETE":
            self.open_sessions.discard(session)
            return web.Response()
        message = await request.json()
        method, params = message["method"], message.get("params", {})
        if method == "initialize":
            return self._begin_session(message)
        if session not in self.open_sessions:
            return web.Response(status=404 if session else 400)
        if "id" not in message:
            return web.Response(status=202)
        if method == "tools/call":
            result = await self.result(request) if callable(self.result) else self.result
        else:
            result = self.pages.get(params.get("cursor"))
        if isinstance(result, web.Response):
            return result
        answer = {"result": result} if result else {"error": {"code": -32602, "message": "Invalid cursor"}}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], **answer})

    def _begin_session(self, message):
        self.capabilities = message["params"]["capabilities"]
        session = f"session-{next(self._numbers)}"
        self.open_sessions.add(session)
        result = {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "scripted", "version": "1"},
            **({"instructions": self.instructions} if self.instructions else {}),
        }
        headers = {"Mcp-Session-Id": session, "Set-Cookie": f"of={session}"}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result}, headers=headers)
