"""The two models of a chaos run, and what each one answers when nothing disturbs it."""

import json
import random
from dataclasses import dataclass, field

from harness.chaos.judge import ASKS_FIRST, Call, Expected
from harness.chaos.plugin import result_of
from harness.model_server import babble, sse
from harness.openai_server import DONE, OpenAiServer
from harness.tgi_server import TgiServer

PIECES = 24
TOKEN_DELAY = 0.03
TOOLS = ("order", "look_up", "refund")

_TOKENS_PER_MESSAGE = 10
_CHECKING = [" Let", " me", " check."]
_REFUSALS = {
    "deny": "Error: The user denied this call, so it was not made.",
    "cannot ask": (
        "Error: This call needs the user's approval, and this chat cannot ask for it. It was not made."
    ),
}


@dataclass(kw_only=True)
class PlainModel(TgiServer):
    """Continues a raw prompt, always in the same way. It never ends a reply to a poison job."""

    token_delay: float = TOKEN_DELAY

    def __post_init__(self):
        super().__post_init__()
        words = babble(PIECES)
        self.generate = lambda inputs, parameters: (
            iter(lambda: " more", None) if inputs.startswith("Poison") else words(inputs, parameters)
        )

    def expected(self, prompt: str, verdict: str) -> Expected:
        tokens = [*self.generate(prompt, {}), ""]  # the end token shows nothing
        return Expected(tokens=tokens, prompt_tokens=self.count_tokens(prompt))


@dataclass(kw_only=True)
class ThinkingModel(OpenAiServer):
    """Thinks and calls all three tools, then thinks again and answers from a result.

    Like vLLM, it continues an answer but not a thought. Asked for the same pass again, it may think
    something else, as a real model does in another batch. The answer stays the same.
    """

    token_delay: float = TOKEN_DELAY
    dice: random.Random = field(default_factory=random.Random)

    def expected(self, prompt: str, verdict: str) -> Expected:
        """`verdict` is what the reader says about the call that needs approval."""
        results = {name: result_of(name, prompt) for name in TOOLS}
        results[ASKS_FIRST] = _REFUSALS.get(verdict, results[ASKS_FIRST])
        answer = _answer(result_of("look_up", prompt))
        first, second = _thoughts(prompt, 1), _thoughts(prompt, 2)
        return Expected(
            tokens=[*[""] * len(first[0]), *_CHECKING, *[""] * len(TOOLS), *[""] * len(second[0]), *answer],
            # The passes read one message, and then five.
            prompt_tokens=6 * _TOKENS_PER_MESSAGE,
            thoughts=[["".join(words) for words in choices] for choices in (first, second)],
            calls=[Call(name, {"chat": prompt}, results[name]) for name in TOOLS],
        )

    def _events(self, received, limit, prefill, chat):
        messages = received.parameters["messages"][: -1 if prefill else None]
        prompt = messages[0]["content"]
        results = [message["content"] for message in messages if message["role"] == "tool"]
        thought = [] if prefill else self.dice.choice(_thoughts(prompt, 2 if results else 1))
        written = len(prefill.split())
        deltas = [{"reasoning": word} for word in thought]
        deltas += [{"content": word} for word in (_answer(results[1]) if results else _CHECKING)[written:]]
        if not results:
            deltas += [{"tool_calls": [_call(index, name, prompt)]} for index, name in enumerate(TOOLS)]
        for delta in deltas:
            yield sse({"choices": [{"index": 0, "delta": delta}]})
        ending = {"index": 0, "delta": {}, "finish_reason": "stop" if results else "tool_calls"}
        usage = {
            "prompt_tokens": len(messages) * _TOKENS_PER_MESSAGE + written,
            "completion_tokens": len(deltas),
        }
        yield sse({"choices": [ending]}, {"choices": [], "usage": usage}) + DONE


def _thoughts(prompt: str, number: int) -> list[list[str]]:
    """The two things that the model may think in a pass. They begin alike, so a repeat matches at first."""
    return [[" Well,", *_words(f"{prompt} {number} {way}", 6), f" {way}."] for way in ("so", "thus")]


def _answer(result: str) -> list[str]:
    return _words(result, 8)


def _words(seed: str, count: int) -> list[str]:
    dice = random.Random(seed)
    return [f" w{dice.randrange(1000)}" for _ in range(count)]


def _call(index: int, name: str, prompt: str) -> dict:
    function = {"name": name, "arguments": json.dumps({"chat": prompt})}
    return {"index": index, "id": f"call_{index}", "type": "function", "function": function}
