"""A vLLM-like chat route whose model thinks, pays twice with a tool, and then answers."""

import json
import re

from aiohttp import web

from harness.model_server import ModelServer, Received, document, sse

PASSES = (("First one.", "Paying. ", 1), ("Now two.", "", 2), ("All paid.", "That makes three.", None))
"""Each one's reasoning, text and amount to pay."""
HELD_AFTER = 3


class ThinkingServer(ModelServer):
    """A pass is at most `HELD_AFTER` chunks. Told to `stop after "X"`, the pass with X has more, and the
    chunk of that number ends with X."""

    def _routes(self):
        models = {
            "object": "list",
            "data": [{"id": self.model_id, "owned_by": "vllm", "max_model_len": 8192}],
        }
        return [
            document("/health", dict),
            document("/v1/models", lambda: models),
            web.post("/v1/chat/completions", self._complete),
        ]

    async def _complete(self, request):
        body = await request.json()
        return await self._answer(request, Received("", body, {}), None, _chunks(body))


def _chunks(body):
    messages = body["messages"]
    thought, text, amount = PASSES[sum(message["role"] == "tool" for message in messages)]
    if body.get("continue_final_message"):
        thought, text = "", text.removeprefix(messages[-1]["content"])
    mark = re.search('stop after "(.*?)"', messages[0]["content"])
    deltas = []
    for field, whole in (("reasoning_content", thought), ("content", text)):
        pieces = [whole]
        if mark and mark[1] in whole:
            end = whole.index(mark[1]) + len(mark[1])
            start = end - (HELD_AFTER - 1 - len(deltas))
            pieces = [whole[:start], *whole[start:end], whole[end:]]
        deltas += [{field: piece} for piece in pieces if piece]
    for delta in deltas:
        yield {"choices": [{"index": 0, "delta": delta}]}
    function = {"name": "pay", "arguments": json.dumps({"amount": amount})}
    # An id of vLLM's own form. Any other would have to go back to the server, which only a new worker does.
    call = {"index": 0, "id": f"chatcmpl-tool-{amount or 0:032x}", "function": function}
    last = {"tool_calls": [call]} if amount else {}
    choice = {"index": 0, "delta": last, "finish_reason": "tool_calls" if amount else "stop"}
    yield sse({"choices": [choice]}) + b"data: [DONE]\n\n"
