"""Gives a chat back what its client dropped from an earlier reply that ended in calls. No I/O.

A stock client returns only a turn's text, and each call's id, name and arguments. But the model needs the
worker's own tool rounds too, and some servers refuse a chat without their ids, their reasoning or their
opaque fields. So the id that a caller gets for a call names the stored reply, which has all of that.
"""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence

from worker.gateway.bodies import Json
from worker.protocol import GeneratedTextResponse, ToolCall

MAX_RESTORED_REPLIES = 256

# The 22 bytes of a reply's id, and 4 that tell its calls apart. OpenAI takes no id longer than these 40.
_PUBLIC_ID = re.compile(r"call_([\w-]{35})", re.ASCII)
_REPLY_ID = re.compile(r"([0-9a-f]{12})-([0-9a-f]{32})")


def public_id(final: GeneratedTextResponse, call: ToolCall) -> str:
    """The id under which a caller gets this call. It names the reply only if there is anything to restore."""
    has_more = final.steps or final.last_turn or any(other.server_data for other in final.tool_calls)
    if not has_more or not _REPLY_ID.fullmatch(final.request_id):
        return call.id
    name = bytes.fromhex(final.request_id.replace("-", "")) + hashlib.sha256(call.id.encode()).digest()[:4]
    return "call_" + base64.urlsafe_b64encode(name).decode().rstrip("=")


def named_replies(chat: Sequence[Json]) -> list[str]:
    """The ids of the replies that the chat's calls name, latest first, and at most `MAX_RESTORED_REPLIES`."""
    ids = dict.fromkeys(_reply_of(message) for message in reversed(chat))
    return [reply_id for reply_id in ids if reply_id][:MAX_RESTORED_REPLIES]


def restored(chat: Sequence[Json], finals: Mapping[str, GeneratedTextResponse]) -> list[Json]:
    """The chat, with all that these replies added to it. Whatever the client changed stays changed."""
    messages: list[Json] = []
    own_ids: dict[str, str] = {}
    answered: set[str] = set()
    for message in chat:
        final = finals.get(_reply_of(message))
        stored = {public_id(final, call): call for call in final.tool_calls} if final else {}
        if final and any(call["id"] in stored for call in message["tool_calls"]):
            own_ids |= {given: call.id for given, call in stored.items()}
            *steps, turn = _turns(message, final, stored)
            # The rounds before the calls happened only once. A client may have sent them itself, as those of
            # Responses do, or have made a message of each call.
            rounds = {step["tool_call_id"] for step in steps if step["role"] == "tool"}
            messages += [turn] if rounds & answered else [*steps, turn]
            answered |= rounds
        elif message.get("tool_call_id") in own_ids:
            messages.append(message | {"tool_call_id": own_ids[message["tool_call_id"]]})
        else:
            messages.append(message)
            answered.add(message.get("tool_call_id", ""))
    return messages


def _reply_of(message: Json) -> str:
    """The id of the reply that a message's calls name, or an empty string."""
    for call in message.get("tool_calls", ()):
        if found := _PUBLIC_ID.fullmatch(call["id"]):
            digits = base64.urlsafe_b64decode(found[1] + "=").hex()
            return f"{digits[:12]}-{digits[12:44]}"
    return ""


def _turns(given: Json, final: GeneratedTextResponse, stored: Mapping[str, ToolCall]) -> list[Json]:
    """The reply's turns, of which the client has only a summary: all their text, and the last one's calls."""
    *steps, turn = final.messages
    if given["content"].strip() != final.text.strip():
        steps = [step | {"content": ""} if step["role"] == "assistant" else step for step in steps]
        turn["content"] = given["content"]
    if given.get("reasoning", "").strip() not in ("", final.reasoning.strip()):
        turn["reasoning"] = given["reasoning"]
    turn["tool_calls"] = [
        call | stored[call["id"]].model_dump(include={"id", "server_data"}) if call["id"] in stored else call
        for call in given["tool_calls"]
    ]
    return [*steps, turn]
