"""A model whose markers are special tokens, on each server for which the worker writes the prompt."""

from random import Random

import pytest

from harness.lightllm_server import LightLlmServer
from harness.model_server import Special
from harness.openai_server import OpenAiServer
from harness.tgi_server import TgiServer
from tests.support.families import FAMILIES, cut
from tests.support.replies import answer, request
from worker.backends.base import BackendOptions
from worker.backends.registry import create_backend

FAMILY = FAMILIES["mistral-think+mistral"]
CORK = ("tide", {"port": "Cork"})
SERVERS = {
    "tgi": TgiServer,
    "lightllm": LightLlmServer,
    **{it: lambda it=it: OpenAiServer(flavor=it) for it in ("vllm", "sglang", "llamacpp")},
}


def generate(inputs, parameters):
    if inputs.endswith("[/THINK]"):
        return ['{"n"', ": 42}"]
    text = FAMILY.writes("", CORK, thought="Hm.") if "tide" in inputs else FAMILY.writes("42", thought="Hm.")
    return [Special(it.text) if it.special else it.text for it in cut(text, Random(0), special=True)]


@pytest.mark.parametrize("name", SERVERS)
async def test_thoughts_calls_and_grammars_work(name):
    kind, settings = (name, {}) if name in ("tgi", "lightllm") else ("openai", {"api": "completions"})
    grammar = {"type": "json", "value": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    cases = [({}, "42", []), ({"tools": [{"name": "tide"}]}, "", [CORK])]
    async with SERVERS[name]() as server:
        server.generate = generate
        async with await create_backend(
            kind, BackendOptions(urls=(server.url,), settings=settings)
        ) as backend:
            if "grammar" in (await backend.ready()).options:
                cases.append(({"grammar": grammar}, '{"n": 42}', []))
            for options, text, calls in cases:
                final = (await answer(request(**options), backend, template=FAMILY.template)).final
                made = [(call.name, call.arguments) for call in final.tool_calls]
                assert (final.reasoning, final.text, made) == ("Hm.", text, calls)
    assert len(cases) == 3 or name == "lightllm"
