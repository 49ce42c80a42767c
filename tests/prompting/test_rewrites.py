"""Whatever rewrites a message keeps its media, its reasoning and its server's data."""

import pytest

from worker.prompting import fitting
from worker.prompting.escaping import MarkerEscaper
from worker.prompting.formats.tools import with_instructions, without_tool_roles
from worker.protocol import Message, ToolDefinition

IMAGE = {"type": "image", "media_type": "image/png", "data": "AAAA"}
PARTS = [{"type": "text", "text": "<a>" + "word " * 100}, IMAGE]
CALL = {"id": "c", "name": "look", "server_data": {"signature": "<a>"}}
CHAT = [
    Message(role="system", parts=PARTS),
    Message(role="user", parts=PARTS),
    Message(role="assistant", parts=PARTS, tool_calls=[CALL], reasoning="Hm.", server_data={"turn": "<a>"}),
    Message(role="tool", parts=PARTS, tool_call_id="c"),
]
REWRITES = {
    "escaping": lambda chat: [MarkerEscaper(["<a>"]).message(message) for message in chat],
    "cutting": lambda chat: fitting.keep_ends(chat, 10),
    "halving results": fitting.halve_results,
    "instructions": lambda chat: with_instructions(chat, "Be brief."),
    "prompted tools": lambda chat: without_tool_roles(chat, [ToolDefinition(name="look")]),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_rewrite_changes_only_text(rewrite):
    chat = REWRITES[rewrite](CHAT)
    assert chat != CHAT
    for message in chat:
        assert [part.model_dump() for part in message.parts if part.type == "image"] == [IMAGE]
        assert message.content == "\n".join(part.text for part in message.parts if part.type == "text")
    assert (chat[2].reasoning, chat[2].server_data) == ("Hm.", {"turn": "<a>"})
    assert all(call.server_data == CALL["server_data"] for call in chat[2].tool_calls)


def test_escaping_reaches_reasoning_and_every_part():
    message = Message(role="assistant", parts=[*PARTS, *PARTS], reasoning="<a>")
    assert "<a>" not in MarkerEscaper(["<a>"]).message(message).model_dump_json()
