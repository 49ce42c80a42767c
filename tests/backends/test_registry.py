import subprocess
import sys

import pytest

from harness.lightllm_server import LightLlmServer
from harness.openai_server import OpenAiServer
from harness.tgi_server import TgiServer
from tests.backends.helpers import chat, collect
from worker.backends.base import BackendOptions
from worker.backends.registry import create_backend
from worker.errors import BackendUnavailable, ConfigError


async def detect(*urls, **options):
    return await create_backend(None, BackendOptions(urls=urls, **options))


@pytest.mark.parametrize(
    ("make", "fields", "path", "kind"),
    [
        (TgiServer, {}, "", "tgi"),
        (TgiServer, {"version": (0, 9)}, "/generate_stream", "tgi"),
        (TgiServer, {"version": None}, "/", "tgi"),
        (LightLlmServer, {}, "", "lightllm"),
        (OpenAiServer, {}, "/", "openai"),
        (OpenAiServer, {"flavor": "tgi"}, "/v1/", "openai"),
        (OpenAiServer, {"flavor": "webui"}, "/v1/chat/completions", "openai"),
        (OpenAiServer, {"flavor": "openai", "prefix": "/api/v1"}, "/api/v1", "openai"),
        (OpenAiServer, {"flavor": "openai", "prefix": "/v1beta/openai"}, "/v1beta/openai/", "openai"),
        (OpenAiServer, {"flavor": "openai", "prefix": "/x"}, "/x/chat/completions?api-version=1", "openai"),
    ],
)
async def test_the_kind_is_detected_from_a_url_as_people_write_it(logs, make, fields, path, kind):
    async with make(**fields) as server, await detect(server.url + path) as backend:
        inputs = "Hi" if (await backend.ready()).input == "text" else chat("Hi")
        assert (await collect(backend, inputs))[-1].is_end
    assert backend.kind == kind
    assert f"Found a server for --backend {kind} at {server.url}" in "".join(logs)


async def test_a_server_that_is_loading_or_down_can_be_waited_for():
    async with TgiServer(loading=True) as server, OpenAiServer() as other:
        with pytest.raises(BackendUnavailable):
            await detect(server.url)
        await server.stop()
        with pytest.raises(BackendUnavailable, match="cannot be reached"):
            await detect(server.url)
        async with await detect(server.url, other.url) as pool:
            assert (await pool.ready()).input == "messages"


async def test_a_wrong_path_or_password_is_a_configuration_error():
    async with TgiServer() as server:
        with pytest.raises(ConfigError, match="No known kind"):
            await detect(f"{server.url}/elsewhere")
        server.basic_auth = ("me", "right")
        with pytest.raises(ConfigError, match="credentials") as caught:
            await detect(server.url.replace("//", "//me:s3cret@"))
    assert "s3cret" not in str(caught.value)


async def test_an_unknown_kind_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match=r"no backend 'vllm'.*lightllm, local, lorem, openai, tgi"):
        await create_backend("vllm", BackendOptions())
    with pytest.raises(ConfigError, match="use openai"):
        await create_backend("Ollama", BackendOptions())
    with pytest.raises(ConfigError, match=r"needs a --backend-url\.$"):
        await create_backend("openai", BackendOptions())


def test_one_kind_loads_without_the_others_or_anything_heavy():
    code = "import sys, worker.backends.registry as r; r.load_kind('openai'); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "worker.backends.remote.openai" in loaded
    assert not loaded & {
        "torch",
        "transformers",
        "worker.backends.remote.tgi",
        "worker.backends.remote.gradio",
    }
