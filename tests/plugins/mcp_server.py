"""A real MCP server. It serves stdio, or HTTP if given a port, by SSE if "sse" follows that."""

import asyncio
import os
import socket
import sys
import time
import uuid
from io import BytesIO
from pathlib import Path
from typing import Annotated

import PIL.Image
import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.streamable_http import EventStore
from pydantic import BaseModel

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
    dot = BytesIO()
    PIL.Image.new("RGB", (1, 1)).save(dot, "PNG")
    return ["A dot:", Image(data=dot.getvalue(), format="png")]


@server.tool()
async def hang() -> None:
    await asyncio.Event().wait()


def have_effect(path):
    with Path(path).open("a") as file:
        file.write("effect\n")


@server.tool()
def crash(path: str) -> None:
    have_effect(path)
    time.sleep(0.02)  # Lets the answer's stream begin.
    os._exit(1)


class Seat(BaseModel):
    row: int


class Meal(BaseModel):
    dish: str


def ask_seat(flight: str) -> Elicit[Seat]:
    return Elicit(f"Which row on {flight}?", Seat)


def ask_meal() -> Elicit[Meal]:
    return Elicit("Which meal?", Meal)


@server.tool()
async def book(
    flight: str,
    path: str,
    seat: Annotated[Seat, Resolve(ask_seat)],
    meal: Annotated[Meal, Resolve(ask_meal)],
    context: Context,
) -> str:
    """Asks two things at once, reports progress, and has one effect."""
    await context.report_progress(1, 4, "Holding the seat")
    have_effect(path)
    return f"{flight}, row {seat.row}, {meal.dish}"


@server.tool()
def by_address(name: str) -> None: ...


# Valid, but a reply follows only the references that start with "#".
server._tool_manager.get_tool("by_address").parameters |= {
    "$id": "urn:example:tool",
    "$defs": {"name": {"type": "string"}},
    "properties": {"name": {"$ref": "urn:example:tool#/$defs/name"}},
}


class NumberedEvents(EventStore):
    """With ids on its events, a client tries to resume a stream that breaks."""

    async def store_event(self, stream_id, message):
        return uuid.uuid4().hex

    async def replay_events_after(self, last_event_id, send_callback): ...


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
        app = server.streamable_http_app(event_store=NumberedEvents(), retry_interval=10)
        app = server.sse_app() if "sse" in sys.argv else app
        uvicorn.Server(uvicorn.Config(guarded(app), log_level="critical")).run([listener])
