"""A real MCP server. With a port as its argument it serves HTTP, and otherwise stdio."""

import asyncio
import os
import socket
import sys
from pathlib import Path

import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="about.me")
def about(context: Context) -> dict:
    return {"pid": os.getpid(), "environment": dict(os.environ), "meta": context.request_context.meta}


@server.tool()
def refuse() -> str:
    raise ToolError("Not today.")


@server.tool()
def picture() -> list:
    return ["A dot:", Image(data=b"dot", format="png")]


@server.tool()
async def hang() -> None:
    await asyncio.Event().wait()


@server.tool()
def crash(path: str) -> None:
    with Path(path).open("a") as file:
        file.write("effect\n")
    os._exit(1)


def guarded(app):
    async def check(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer mcp-key") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    return check


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(guarded(server.streamable_http_app()), log_level="critical")).run(
            [listener]
        )
