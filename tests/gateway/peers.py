"""The real clients, sync and async, behind one way of calling them."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import huggingface_hub
import openai
import pytest

from harness.waiting import DEADLINE

both_ways = pytest.mark.parametrize("way", ["sync", "async"])


async def call(method, *arguments, **options):
    """Its result, or all that it streamed as a list."""
    result = await asyncio.to_thread(method, *arguments, **options)
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncIterator):
        return [item async for item in result]
    return await asyncio.to_thread(list, result) if isinstance(result, Iterator) else result


@asynccontextmanager
async def openai_client(url, way, key="unused"):
    kind = openai.OpenAI if way == "sync" else openai.AsyncOpenAI
    client = kind(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=DEADLINE)
    try:
        yield client
    finally:
        await call(client.close)


@asynccontextmanager
async def hub_client(url, way, key="unused"):
    kind = huggingface_hub.InferenceClient if way == "sync" else huggingface_hub.AsyncInferenceClient
    client = kind(base_url=url, api_key=key, provider="hf-inference", timeout=DEADLINE)
    try:
        yield client
    finally:
        await call(client.close)


def text_generation():
    return pytest.importorskip("text_generation", reason="run .ci/install-gateway-peers")


def tgi_client(url, way):
    package = text_generation()
    return (package.Client if way == "sync" else package.AsyncClient)(url, timeout=DEADLINE)
