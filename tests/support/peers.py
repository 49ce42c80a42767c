"""Real model servers on loopback, which .ci/install-backend-peers installs. Without them a test skips."""

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from harness.models import SMOLLM
from harness.redis_servers import free_port
from harness.waiting import DEADLINE

PEERS = Path(__file__).parents[2] / ".peers"
LLAMA_KEY = "llama-test-key"
LLAMA_CONTEXT = 512

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch_json(url, body=None, *, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    with _direct.open(request, timeout=DEADLINE) as response:
        return json.load(response)


@contextmanager
def llama_server(*flags):
    """The URL of llama.cpp serving SmolLM2, behind `LLAMA_KEY`."""
    program = _find("LLAMA_SERVER", "llama/bin/llama-server")
    from harness.gguf_model import write_gguf

    weights, port = write_gguf(SMOLLM, PEERS / f"{Path(SMOLLM).name}.gguf"), free_port()
    command = [program, "--model", weights, "--host", "127.0.0.1", "--port", port, "--api-key", LLAMA_KEY]
    command += ["--offline", "--no-webui", "--cache-ram", 0, "--parallel", 2, "--ctx-size", 2 * LLAMA_CONTEXT]
    # With more threads it spins, and crawls whenever the cores are shared.
    with _serving([*command, "--threads", 1, *flags], port, "/health") as url:
        yield url


@contextmanager
def webui(*, other_handlers=1):
    """The URL of webui_app.py on Gradio 3.25."""
    python, port = _find("GRADIO3_PYTHON", "gradio3/bin/python"), free_port()
    command = [python, "-I", Path(__file__).with_name("webui_app.py"), port, other_handlers]
    with _serving(command, port, "/startup-events") as url:
        yield url


def webui_state(url):
    return json.loads(fetch_json(f"{url}/api/state", {"data": []})["data"][0])


def _find(variable, installed):
    path = Path(os.environ.get(variable) or PEERS / installed)
    if not path.exists():
        pytest.skip(f"{path.name} is missing: run .ci/install-backend-peers, or set {variable}")
    return path


@contextmanager
def _serving(command, port, route):
    url = f"http://127.0.0.1:{port}"
    # A proxy on loopback would be a way out for Gradio's calls.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with (
        tempfile.TemporaryDirectory() as folder,
        open(f"{folder}/log", "w+") as log,
        subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, cwd=folder, env=environment
        ) as process,
    ):
        try:
            end = time.monotonic() + 2 * DEADLINE
            while not _answers(url + route):
                if process.poll() is not None or time.monotonic() > end:
                    pytest.fail(f"{command[0]} did not start:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _answers(url):
    with suppress(OSError):
        fetch_json(url)
        return True
    return False
