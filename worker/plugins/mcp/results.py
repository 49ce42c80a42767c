"""An MCP result, as what the model reads and what only the user sees. No I/O."""

from mcp import types
from pydantic_core import from_json, to_json

from worker.errors import ToolError
from worker.plugins.base import CallContext, ToolResult


def read_result(result: types.CallToolResult, context: CallContext) -> str | ToolResult:
    """The result for the model. Blocks that are only for the user are emitted. Raises `ToolError`."""
    blocks = []
    for block in result.content:
        if block.annotations and set(block.annotations.audience or ()) == {"user"}:
            context.emit("content", block.model_dump(mode="json", by_alias=True, exclude_none=True))
        else:
            blocks.append(block)
    images = [] if result.is_error else [data for data in map(_image_in, blocks) if data]
    texts = [_as_text(block) for block in blocks if not (images and _image_in(block))]
    # A block for the user counts too: its copy in the structured content is no more for the model.
    if result.structured_content is not None and not _repeats_text(result):
        texts.append(to_json(result.structured_content).decode())
    text = "\n".join(filter(None, texts))
    if result.is_error:
        raise ToolError(text or "The tool failed, and its server gave no reason.")
    return ToolResult(text, images) if images else text or "Done."


def _repeats_text(result: types.CallToolResult) -> bool:
    """Whether the structured content only says again what the blocks say."""
    structured = result.structured_content
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    values = list(map(_parsed, texts))
    if structured in values:
        return True
    if not result.content or not (isinstance(structured, dict) and len(structured) == 1):
        return False
    # SDKs wrap a value that is no object under one key, and write each item of a list as a block.
    [inner] = structured.values()
    blocks = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]
    return inner in (*texts, *values, texts, values, blocks)


def _parsed(text: str) -> object:
    try:
        return from_json(text)
    except ValueError:
        return text


def _image_in(content: types.ContentBlock) -> str | None:
    """The block's image in base64, if it is one."""
    match content:
        case types.ImageContent(data=data):
            return data
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=data, mime_type=str(kind))):
            return data if kind.startswith("image/") else None
    return None


def _as_text(content: types.ContentBlock) -> str:
    match content:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink():
            return f"[{content.name}: {content.uri}]"
    return f"[{content.type}, which cannot be shown as text]"
