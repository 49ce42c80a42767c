"""Every backend against the contract. Those with a real server meet it in that server's test module."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from harness.lightllm_server import LightLlmServer
from harness.model_server import ponders, says
from harness.models import DISTILGPT2
from harness.openai_server import FLAVORS, OpenAiServer
from harness.tgi_server import TgiServer
from tests.backends.helpers import connect
from worker.backends.base import BackendOptions
from worker.backends.registry import create_backend
from worker.testing.backend_contract import BackendContract

EXAMPLE = Path(__file__).parents[2] / "examples" / "backend"
THINKER = ponders(thought=2)
STAND_INS = {
    "tgi-0.9": ("tgi", lambda: TgiServer(version=(0, 9)), {}),
    "tgi-3.3": ("tgi", TgiServer, {}),
    "lightllm": ("lightllm", LightLlmServer, {"grammar": "yes"}),
    "vllm-completions": ("openai", OpenAiServer, {"api": "completions"}),
    "llamacpp-thinking": (
        "openai",
        lambda: OpenAiServer(flavor="llamacpp", thinks=True, generate=THINKER),
        {},
    ),
    **{f"{name}-chat": ("openai", lambda name=name: OpenAiServer(flavor=name), {}) for name in FLAVORS},
}


class TestStandIns(BackendContract):
    @pytest.fixture(params=STAND_INS)
    async def backend(self, request):
        kind, make_server, settings = STAND_INS[request.param]
        async with make_server() as self.server, connect(kind, self.server.url, settings=settings) as backend:
            yield backend

    def running(self):
        return self.server.open_streams


class TestPool(BackendContract):
    @pytest.fixture
    async def backend(self):
        async with TgiServer() as first, TgiServer() as second:
            options = BackendOptions(urls=(first.url, second.url))
            async with await create_backend(None, options) as pool:
                yield pool


class TestLorem(BackendContract):
    @pytest.fixture
    async def backend(self):
        async with await create_backend("lorem", BackendOptions(settings={"delay": "0"})) as backend:
            yield backend


class TestLocal(BackendContract):
    prompt = "Monday, Tuesday, Wednesday,"

    @pytest.fixture
    async def backend(self):
        options = BackendOptions(model=DISTILGPT2, device="cpu", dtype="float32", kv_memory=2**26, threads=1)
        async with await create_backend("local", options) as backend:
            yield backend

    def encode(self, text):
        return Tokenizer.from_pretrained(DISTILGPT2).encode(text).ids


async def test_the_contract_fails_a_backend_that_starts_a_continuation_anew():
    async with TgiServer(generate=says(*"abcdefgh")) as server, connect("tgi", server.url) as backend:
        with pytest.raises(AssertionError):
            await BackendContract().test_a_continuation_brings_only_the_rest(backend)


def test_the_example_installs_by_entry_point_and_passes_the_contract(tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", tmp_path / "site", source], check=True
    )
    shutil.copy(source / "test_parrot.py", tmp_path)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "site"), str(EXAMPLE.parents[1])])
    command = [sys.executable, "-m", "pytest", "-q", "test_parrot.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "10 passed" in result.stdout
