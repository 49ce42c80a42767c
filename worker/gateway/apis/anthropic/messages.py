"""The messages of a request to Anthropic's API, as ours. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import ClassVar, Literal

from worker.errors import InvalidRequest
from worker.gateway.apis.anthropic import blocks
from worker.gateway.apis.anthropic.blocks import AnyBlock, Block, Content, Piece
from worker.gateway.bodies import MAX_CALLS, Json, RequestModel
from worker.protocol import attachments

# Claude Code opens its system prompt with this line. It differs between chats, which would defeat a cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")

_Turn = list[tuple[str, Block]]
"""The blocks of one role's consecutive messages, each with its place in the request."""


class InputMessage(RequestModel):
    """A message of the chat."""

    unsupported: ClassVar[Mapping[str, str]] = {"tool_calls": "this API has blocks of the type tool_use"}

    role: Literal["user", "assistant", "system"]
    content: Content[AnyBlock]


def our_chat(system: Sequence[blocks.Text], messages: Sequence[InputMessage]) -> list[Json]:
    """The chat in our form. As in Anthropic's API, consecutive messages of one role are one turn."""
    for kind in (blocks.ToolUse, blocks.ToolResult):
        if sum(isinstance(block, kind) for message in messages for block in message.content) > MAX_CALLS:
            raise InvalidRequest(f"a chat may have at most {MAX_CALLS} calls", field="messages")
    chat: list[Json] = []
    if prompt := "\n".join(filter(None, (_BILLING_LINE.sub("", block.text) for block in system))):
        chat.append({"role": "system", "content": prompt})
    for role, numbered in groupby(enumerate(messages), key=lambda pair: pair[1].role):
        turn: _Turn = [
            (f"messages.{index}.content.{number}", block)
            for index, message in numbered
            for number, block in enumerate(message.content)
        ]
        chat += [_assistant_turn(turn)] if role == "assistant" else _other_turn(role, turn)
    return chat


def _assistant_turn(turn: _Turn) -> Json:
    """Its runs of text are joined as they are, since a thought can part them in the middle of a word."""
    texts, thoughts, calls = [], [], []
    for field, block in turn:
        if isinstance(block, blocks.Text):
            texts.append(block.text)
        elif isinstance(block, blocks.Thinking):
            thoughts.append(block.thinking)
        elif isinstance(block, blocks.ToolUse):
            calls.append({"id": block.id, "name": block.name, "arguments": block.input})
        elif not isinstance(block, blocks.RedactedThinking):
            raise InvalidRequest("the assistant's messages have only text, thinking and calls", field=field)
    # Models need back the reasoning of a turn with calls, and drop that of an answered turn.
    reasoning = "".join(thoughts) if calls else ""
    return {"role": "assistant", "content": "".join(texts), "tool_calls": calls, "reasoning": reasoning}


def _other_turn(role: str, turn: _Turn) -> Iterator[Json]:
    """A message for each result, which has to follow its call, and then one for all the other blocks."""
    pieces: list[Piece] = []
    has_results = False
    for field, block in turn:
        if isinstance(block, blocks.ToolResult):
            has_results = True
            content = attachments.content(list(block.pieces(field)))
            yield {"role": "tool", "tool_call_id": block.tool_use_id, **content}
        else:
            pieces += block.pieces(field)
    if any(pieces) or not has_results:
        yield {"role": role, **attachments.content(pieces)}
