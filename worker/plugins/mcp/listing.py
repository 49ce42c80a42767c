"""A server's list of tools, read so that one faulty tool does not cost the others."""

from dataclasses import dataclass, field
from typing import Any

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

MAX_PAGES = 100
BAD_SCHEMA = "its schema cannot be used. The server has to give a valid JSON schema of an object"


@dataclass
class Listing:
    """What a server says of itself when a connection is made."""

    tools: dict[str, types.Tool] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a tool cannot be offered, and the remedy, by its name."""
    instructions: str = ""

    async def read(self, client: Client) -> None:
        self.instructions = client.instructions or ""
        cursor, seen = None, set[str | None]()
        while cursor not in seen:  # Some servers end with an empty cursor, which leads to the first page.
            if len(seen) == MAX_PAGES:
                self.left_out["its later tools"] = f"the server has to list them in {MAX_PAGES} pages at most"
                return
            seen.add(cursor)
            try:
                page = await client.list_tools(cursor=cursor)
            except MCPError as error:
                if cursor == "" and not isinstance(error, ConnectionClosedError):
                    return  # Others end with one, and then refuse it.
                raise
            for tool in page.tools:
                if self.tools.setdefault(tool.name, tool) != tool:
                    self.left_out[f"a second {tool.name}"] = "the server has to give it a name of its own"
            cursor = page.next_cursor

    def repair(self, page: dict[str, Any]) -> dict[str, Any]:
        """A page with only the tools and fields that can be used, since the SDK takes all or nothing."""
        if not isinstance(page.get("tools"), list):
            return page
        tools = []
        for tool in page["tools"]:
            name = tool.get("name") if isinstance(tool, dict) else None
            if not (name and isinstance(name, str)):
                self.left_out["a tool"] = "it has no name. The server has to give it one"
            elif problem := _problem(tool):
                self.left_out[name] = problem
            else:
                tools.append(_essentials(tool))
        return page | {"tools": tools}


def _problem(tool: dict[str, Any]) -> str | None:
    match tool:
        case {"execution": {"taskSupport": "required"}}:
            return "it runs only as an MCP task. The server has to allow a plain call"
        case {"_meta": {"ui": {"visibility": list(audience)}}} if "model" not in audience:
            return "it is only for the server's own interface. The server has to make it visible to the model"
    match _schema(tool):
        case {"type": "object", "properties": dict(properties)} as schema:
            required = schema.get("required", [])
            if (
                all(isinstance(inner, dict | bool) for inner in properties.values())
                and isinstance(required, list)
                and all(isinstance(text, str) for text in (*required, schema.get("$schema", "")))
            ):
                return None
    return BAD_SCHEMA


def _schema(tool: dict[str, Any]) -> Any:
    """A tool's schema, with what servers leave out or set to null for a tool without arguments."""
    schema = tool.get("inputSchema") or {}
    if not isinstance(schema, dict):
        return schema
    return {"type": "object", "properties": {}} | {
        key: item for key, item in schema.items() if item is not None
    }


def _essentials(tool: dict[str, Any]) -> dict[str, Any]:
    hints = tool["annotations"] if isinstance(tool.get("annotations"), dict) else {}
    return {
        **{key: tool[key] for key in ("name", "title", "description") if isinstance(tool.get(key), str)},
        "inputSchema": _schema(tool),
        "annotations": {key: hints.get(key) is True for key in ("readOnlyHint", "idempotentHint")},
    }
