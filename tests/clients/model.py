"""A stand-in for vLLM whose model thinks, calls tools and reads images, by what the chat holds."""

import base64
import json
import re

from harness import pictures
from harness.model_server import sse
from harness.openai_server import DONE, OpenAiServer

THOUGHT = "Let me see."
CITY = {"name": "Tromsø", "population": 78745}


class AgentServer(OpenAiServer):
    """It refuses what `OpenAiServer` does."""

    def _events(self, received, limit, prefill, chat):
        turn = next_turn(received.parameters)
        deltas = [{"reasoning": word} for word in words_of(THOUGHT)]
        if isinstance(turn, str):
            deltas += [{"content": word} for word in words_of(turn)]
        else:
            function = {"name": turn[0], "arguments": json.dumps(turn[1])}
            call = {"index": 0, "id": f"chatcmpl-tool-{len(self.requests):032x}", "function": function}
            deltas.append({"tool_calls": [call]})
        for delta in deltas:
            yield sse({"choices": [{"index": 0, "delta": delta}]})
        end = {"index": 0, "delta": {}, "finish_reason": "stop" if isinstance(turn, str) else "tool_calls"}
        usage = {"prompt_tokens": self.count_tokens(received.inputs), "completion_tokens": len(deltas)}
        yield sse({"choices": [end], "usage": usage}) + DONE


def words_of(text):
    return re.findall(r"\s*\S+", text)


def functions_in(body):
    """The schema of each tool's arguments, by its name."""
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in body.get("tools", ())}


def next_turn(body):
    """The model's answer, or the name and the arguments of its call."""
    messages, functions = body["messages"], functions_in(body)
    if "response_format" in body:
        return json.dumps(CITY)
    if "locate" in functions:
        match [message["content"] for message in messages if message["role"] == "tool"]:
            case []:
                return "locate", {"person": "Ada"}
            case [city]:
                return "weather", {"city": city}
            case [*_, weather]:
                return f"There is {weather}."
    if functions:  # Some clients ask for structured output as the arguments of a call.
        return next(iter(functions)), CITY
    if isinstance(parts := messages[-1]["content"], list):
        image = base64.b64decode(parts[-1]["image_url"]["url"].partition(",")[2])
        _, left, right = pictures.looks(image)
        return f"It is {left} and {right}."
    return "You are Ada." if any(message["role"] == "assistant" for message in messages) else "Hello, Ada 🙂"
