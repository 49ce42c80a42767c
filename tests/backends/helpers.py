"""Shorthand for the backends' tests."""

from worker.backends.base import BackendOptions
from worker.backends.registry import load_kind
from worker.interface import GenerateStreamParameters, GenerateStreamRequest, Token
from worker.protocol import Message

_OF_THE_REQUEST = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "conversation",
    "route",
    "unset",
    "seed_is_ours",
    "markers",
)


def connect(kind, url, **options):
    return load_kind(kind)(BackendOptions(urls=(url,), **options))


def chat(*turns):
    """The user and the assistant take turns."""
    return [Message(role=("user", "assistant")[n % 2], content=text) for n, text in enumerate(turns)]


def request(inputs="Say something", generated=(), **parameters):
    fields = {name: parameters.pop(name) for name in _OF_THE_REQUEST if name in parameters}
    tokens = [Token(text=token) if isinstance(token, str) else token for token in generated]
    fields["reasoning"] = tuple(token for token in tokens if token.reasoning)
    tokens = tuple(token for token in tokens if not token.reasoning)
    return GenerateStreamRequest(
        inputs=inputs, generated=tokens, parameters=GenerateStreamParameters(**parameters), **fields
    )


async def collect(backend, *args, **kwargs):
    return [item async for item in backend.stream(request(*args, **kwargs))]


def tokens_of(items):
    return [item.token for item in items if item.token is not None]


def thought(*texts):
    return [Token(text=text, reasoning=True) for text in texts]


def thought_of(items):
    return "".join(token.text for token in tokens_of(items) if token.reasoning)


def text_of(items):
    return "".join(token.text for token in tokens_of(items) if not (token.special or token.reasoning))
