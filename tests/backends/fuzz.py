"""Feeds damaged streams to the SSE parser and the chunk reader, under a memory cap.

python -m tests.backends.fuzz [SECONDS]
"""

import json
import random
import resource
import sys
import time
from contextlib import suppress
from itertools import count

from pydantic_core import to_json

from worker.backends.base import BackendOptions
from worker.backends.remote.base import DONE
from worker.backends.remote.openai import OpenAiBackend
from worker.backends.remote.openai.dialects import DIALECTS
from worker.backends.remote.openai.reader import ChunkReader
from worker.errors import ChatWorkerError
from worker.net.sse import SseParser
from worker.protocol import ToolCall

MAX_MEMORY_BYTES = 2**30

_SCORED = {"token": "a", "logprob": -1, "id": 1, "top_logprobs": [{"token": "b", "logprob": -2}]}
_CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}, "extra_content": {"a": "b"}}
_PARTS = [{"type": "thinking", "thinking": [{"type": "text", "text": "a"}]}, {"type": "text", "text": "b"}]
_CHOICES = [
    {"delta": {"content": "é🙂"}, "logprobs": {"content": [_SCORED]}, "token_ids": [1]},
    {"text": "a", "logprobs": {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1}]}},
    {"delta": {"reasoning": "a", "reasoning_details": [{"type": "t", "text": "a"}]}, "token_ids": [1, 2]},
    {"delta": {"content": _PARTS}},
    {"delta": {"tool_calls": [_CALL]}},
]
_USAGE = {"prompt_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}, "reasoning_tokens": 1}
_ERROR = {"error": {"message": "context length is 5", "code": 400, "detail": [{"loc": [], "msg": "a"}]}}
_ODD_VALUES = [None, True, -1, 2**70, 1e308, float("nan"), "", "a", "\ud800", [], [[]], [None], {}, {"a": {}}]
_ODD_VALUES.append(json.loads("[" * 192 + "]" * 192))
_ODD_BYTES = [
    b"\n",
    b"\r",
    b"\n\n",
    b":",
    b"data:",
    b"error:",
    b"event: error\n",
    b"\xff",
    b"\0",
    b'"',
    b"[" * 3000,
]
_BACKEND = OpenAiBackend(BackendOptions(urls=("http://127.0.0.1:1",)))  # Never connected to.


def check(seed):
    """One damaged stream gives the same outcome however it is split: storable tokens, or an error of ours."""
    dice = random.Random(seed)
    stream = _stream(dice)
    cuts = sorted(dice.randrange(len(stream) + 1) for _ in range(dice.randrange(20)))
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True)]
    top_n = dice.choice([0, 0, 0, 2])
    outcome = _read([stream], top_n)
    assert _read(pieces, top_n) == outcome, seed
    return outcome[-1]


def _stream(dice):
    chunks = [{"choices": [dice.choice(_CHOICES)]} for _ in range(dice.randrange(6))]
    chunks.append(
        _ERROR if dice.random() < 0.1 else {"choices": [{"finish_reason": "stop"}], "usage": _USAGE}
    )
    stream = bytearray("".join(f"data: {json.dumps(_damaged(chunk, dice))}\n\n" for chunk in chunks).encode())
    for _ in range(dice.choice([0, 0, 1, 3])):
        at = dice.randrange(len(stream))
        stream[at : at + dice.randrange(3)] = dice.choice(_ODD_BYTES)
    return bytes(stream)


def _damaged(value, dice):
    if dice.random() < 0.02:
        return dice.choice(_ODD_VALUES)
    if isinstance(value, dict):
        return {name: _damaged(inner, dice) for name, inner in value.items() if dice.random() > 0.01}
    return [_damaged(inner, dice) for inner in value] if isinstance(value, list) else value


def _read(pieces, top_n):
    parser, reader, tokens = SseParser(), ChunkReader(top_n=top_n), []
    try:
        for event in (event for piece in pieces for event in parser.feed(piece)):
            if (chunk := _BACKEND._payload(event)) is not None and chunk is not DONE:
                tokens += reader.feed(chunk) or ()
        details = reader.details(done=True, dialect=DIALECTS["generic"])
    except ChatWorkerError as error:
        return tokens, error.code
    assert all(type(token.text) is str for token in tokens)
    for attached in (details.server_data or {}, *(call.server_data for call in details.tool_calls)):
        to_json(ToolCall(id="a", name="a", server_data=attached))
    return tokens, details, "finished"


if __name__ == "__main__":
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    end = time.monotonic() + (float(sys.argv[1]) if sys.argv[1:] else 120)
    for seed in count():
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
        if time.monotonic() > end:
            break
    print(f"{seed + 1} streams, at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB")
