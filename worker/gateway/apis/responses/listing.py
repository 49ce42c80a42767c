"""A stored chat as the pages of `GET /v1/responses/{id}/input_items`. No I/O."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field

from worker.errors import InvalidRequest
from worker.gateway.apis.responses import ids
from worker.gateway.bodies import Json, RequestModel
from worker.gateway.sse import to_json
from worker.protocol import Message
from worker.protocol.messages import ImagePart, TextPart


class PageQuery(RequestModel):
    """Which items to list."""

    after: str | None = Field(None, description="An item's id")
    limit: int = Field(20, ge=1, le=100, description="From 1 to 100")
    order: Literal["asc", "desc"] = Field("desc", description="asc or desc")


def page(reply_id: str, chat: Sequence[Json], query: PageQuery) -> Json:
    """Raises `InvalidRequest` if `after` is none of the items."""
    found = (item for message in chat for item in _items(Message.model_validate(message)))
    items = [
        {"id": ids.item_id(prefix, reply_id, f"in{number}"), **item}
        for number, (prefix, item) in enumerate(found)
    ]
    if query.order == "desc":
        items.reverse()
    if query.after is not None:
        places = {item["id"]: place for place, item in enumerate(items)}
        if query.after not in places:
            raise InvalidRequest("that is not the id of one of this response's input items", field="after")
        items = items[places[query.after] + 1 :]
    data = items[: query.limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, **ends, "has_more": len(items) > len(data)}


def _items(message: Message) -> Iterator[tuple[str, Json]]:
    """A message's items, each after the prefix of its id."""
    done = {"status": "completed"}
    if message.role == "tool":
        output = _parts(message) if message.parts else message.content
        yield (
            "fco",
            {"type": "function_call_output", "call_id": message.tool_call_id, "output": output} | done,
        )
        return
    if message.reasoning:
        yield "rs", {"type": "reasoning", "summary": [{"type": "summary_text", "text": message.reasoning}]}
    if message.content or not message.tool_calls:
        yield "msg", {"type": "message", "role": message.role, "content": _parts(message)} | done
    for call in message.tool_calls:
        arguments = call.raw_arguments or to_json(call.arguments)
        yield (
            "fc",
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments} | done,
        )


def _parts(message: Message) -> list[Json]:
    parts: list[Json] = []
    for part in message.parts or [TextPart(type="text", text=message.content)]:
        if isinstance(part, TextPart) and message.role == "assistant":
            parts.append({"type": "output_text", "text": part.text, "annotations": []})
        elif isinstance(part, TextPart):
            parts.append({"type": "input_text", "text": part.text})
        elif isinstance(part, ImagePart):
            parts.append({"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"})
        else:
            parts.append({"type": "input_file", "filename": part.filename, "file_data": part.url})
    return parts
