"""Stand-ins for hosted APIs that attach something to a tool call, and are particular about getting it back.

Asked with tools, each calls the first. Once it has a result, it answers with text.
"""

import json
import re
from dataclasses import dataclass, field

from harness.model_server import HttpError, sse
from harness.openai_server import DONE, OpenAiServer

APIS = ("mistral", "deepseek", "groq", "gemini", "openrouter")
THOUGHT = "Ask the tool."
SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}
DETAILS = [
    {"type": "reasoning.text", "index": 0, "text": THOUGHT, "signature": "c2ln"},
    {"type": "reasoning.encrypted", "index": 1, "data": "ZGF0YQ=="},
]
USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 60,
    "total_tokens": 1060,
    "prompt_tokens_details": {"cached_tokens": 768},
    "completion_tokens_details": {"reasoning_tokens": 48},
}

_MESSAGE_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}
_THINKING = [{"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]}]


@dataclass(kw_only=True)
class HostedApi(OpenAiServer):
    flavor: str = "openai"
    api: str = "mistral"
    call_id: str = "Qx7Lm2Za9"
    refused: list = field(default_factory=list)
    """The body of each request that it refused."""

    def _refusal(self, body, length, limit):
        refusal = self._own_refusal(body) or super()._refusal(body, length, limit)
        if refusal:
            self.refused.append(body)
        return refusal

    def _own_refusal(self, body):
        messages = body["messages"]
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        calling = [message for message in messages if "tool_calls" in message]
        unknown = sorted({name for message in messages for name in message} - _MESSAGE_FIELDS)
        if {it["tool_call_id"] for it in messages if it["role"] == "tool"} - {call["id"] for call in calls}:
            return self._bad("A result answers no call.")
        match self.api:
            case "mistral" if unknown or "seed" in body:
                place = ["body", "messages", 1, "assistant", unknown[0]] if unknown else ["body", "seed"]
                detail = [{"type": "extra_forbidden", "loc": place, "msg": "Extra inputs are not permitted"}]
                return HttpError(422, json.dumps({"object": "error", "message": {"detail": detail}}))
            case "mistral" if odd := [it["id"] for it in calls if not re.fullmatch(r"[^\W_]{9}", it["id"])]:
                return self._bad(f"Tool call id was {odd[0]} but must be a-z, A-Z, 0-9, with a length of 9.")
            case "deepseek" if any("reasoning_content" not in message for message in calling):
                return self._bad(
                    "The `reasoning_content` in the thinking mode must be passed back to the API."
                )
            case "groq" if unknown:
                return self._bad(
                    f"'messages.1' : for 'role:assistant', property '{unknown[0]}' is unsupported"
                )
            case "gemini" if "seed" in body:
                return self._bad('Invalid JSON payload received. Unknown name "seed": Cannot find field.')
            case "gemini" if any(call.get("extra_content") != SIGNATURE for call in calls):
                return self._bad("Function call is missing a thought_signature in functionCall parts.")
            case "openrouter" if any(message.get("reasoning_details") != DETAILS for message in calling):
                return self._bad("Provider returned error")
        return None

    def _bad(self, message):
        return HttpError(400, json.dumps(self._error(message, 400)))

    def _events(self, received, limit, prefill, chat):
        body = received.parameters
        if "tools" not in body or body["messages"][-1]["role"] == "tool":
            yield from super()._events(received, limit, prefill, chat)
            return
        function = {"name": body["tools"][0]["function"]["name"], "arguments": "{}"}
        call = {"index": 0, "id": self.call_id, "type": "function", "function": function}
        first = {"type": "reasoning.text", "index": 0}
        deltas = {
            "mistral": [{"content": _THINKING}],
            "deepseek": [{"reasoning_content": THOUGHT, "content": None}],
            "groq": [{"reasoning_content": THOUGHT}],
            "gemini": [],
            "openrouter": [
                {"reasoning": THOUGHT[:3], "reasoning_details": [first | {"text": THOUGHT[:3]}]},
                {"reasoning": THOUGHT[3:], "reasoning_details": [first | {"text": THOUGHT[3:]}]},
                {"reasoning_details": [first | {"signature": "c2ln"}]},
                {"reasoning_details": DETAILS[1:]},
            ],
        }[self.api]
        if self.api == "gemini":
            call["extra_content"] = SIGNATURE
        for delta in (*deltas, {"tool_calls": [call]}):
            yield sse({"choices": [{"index": 0, "delta": delta}]})
        yield sse({"choices": [{"delta": {}, "finish_reason": "tool_calls"}], "usage": USAGE}) + DONE
