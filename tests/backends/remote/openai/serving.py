"""An OpenAI-compatible stand-in, with a backend that talks to it."""

from contextlib import asynccontextmanager

from harness.openai_server import OpenAiServer
from tests.backends.helpers import connect


@asynccontextmanager
async def serving(flavor="vllm", *, settings=None, model=None, make=OpenAiServer, extra=None, **fields):
    async with (
        make(flavor=flavor, **fields) as server,
        connect("openai", server.url, settings=settings or {}, model=model, extra=extra or {}) as backend,
    ):
        yield server, backend
