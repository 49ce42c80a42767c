"""From options to a loaded model, or to one line that says what is wrong."""

import asyncio
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from aiohttp import web
from aiohttp.test_utils import TestServer
from safetensors.torch import load_file, save_file

from harness.engine import ask, ask_staggered, engine_of, generate, random_prompts, serve
from harness.tiny_models import make_model, save_model
from harness.waiting import soon
from worker.engine import cache, devices
from worker.engine.loading import checkpoint
from worker.errors import ConfigError

PROMPTS = random_prompts(9, 30)
GIB = 2**30


async def refusal(model, **options):
    with pytest.raises(ConfigError) as caught:
        async with serve(model, **options):
            pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cuda:99"}, "--device 'cuda:99' is not available"),
        ({"dtype": "int3"}, "--dtype 'int3'"),
        ({"quantize": "gptq"}, "--quantize 'gptq'"),
        ({"threads": 0}, "--threads must be at least 1"),
        ({"kv_memory": 10}, "--kv-memory is too small"),
        ({"kv_memory": 2**50}, "--kv-memory is more than"),
        ({"settings": {"colour": "red"}}, "no option 'colour'"),
    ],
)
async def test_wrong_option_is_named(folder, options, words):
    assert words in await refusal(folder, **options)


async def test_missing_or_damaged_model_is_refused(llama, tmp_path):
    assert "needs --model" in await refusal(None)
    assert "no such folder" in await refusal(str(tmp_path / "absent"))
    assert "Cannot load" in await refusal(str(tmp_path))

    folder, file = save_model(llama, tmp_path), tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items() if "norm" not in name}
    save_file(weights, file)
    assert "lacks weights" in await refusal(folder)
    file.write_bytes(b"cut short")
    assert "Cannot load" in await refusal(folder)


async def test_loading_turns_cudnn_attention_off(folder):
    torch.backends.cuda.enable_cudnn_sdp(True)
    async with serve(folder):
        assert not torch.backends.cuda.cudnn_sdp_enabled()


async def test_sharded_checkpoint_loads(llama, tmp_path):
    async with serve(save_model(llama, tmp_path, max_shard_size="100KB")) as backend:
        assert (await ask(backend, PROMPTS[0])).ids == generate(llama, PROMPTS[0])


@pytest.mark.parametrize("method", ["int8", "nf4"])
async def test_quantized_model_stays_close_and_so_does_its_checkpoint(method, tmp_path, logs):
    pytest.importorskip("bitsandbytes")
    model = make_model(hidden_size=64, intermediate_size=128, head_dim=16)
    folder = save_model(model, tmp_path / "plain")
    settings = checkpoint.quantization(method, model.config, torch.float32)
    quantized = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **settings)
    saved = save_model(quantized, tmp_path / "quantized")
    expected = generate(quantized, PROMPTS[0], 4)

    for source in (folder, saved):
        async with serve(source, quantize=method) as backend:
            assert (await ask(backend, PROMPTS[0], max_new_tokens=4)).ids == expected
            layer = engine_of(backend).runner._model.model.layers[0].mlp.up_proj
            assert type(layer).__module__.startswith("bitsandbytes")
    assert sum("quantized already" in line for line in logs) == 1


async def test_model_under_accelerates_hooks_runs_batched(folder, llama, monkeypatch):
    """Layers on several GPUs get hooks that move each call's arguments. So do these, on one CPU."""
    from accelerate import dispatch_model

    load_model = checkpoint.load_model

    def load_with_hooks(*arguments):
        parts = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm"]
        places = dict.fromkeys([*parts, "lm_head"], "cpu")
        model = dispatch_model(load_model(*arguments), places, main_device="cpu", force_hooks=True)
        assert hasattr(model.model.layers[1], "_hf_hook")
        return model

    monkeypatch.setattr(checkpoint, "load_model", load_with_hooks)
    async with serve(folder) as backend:
        replies = await ask_staggered(backend, PROMPTS)
    assert [reply.ids for reply in replies] == [generate(llama, prompt) for prompt in PROMPTS]


def test_auto_spreads_over_every_gpu_and_the_fullest_sizes_the_cache(monkeypatch):
    gpus = [torch.device("cuda", 0), torch.device("cuda", 1)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "free_memory", {gpus[0]: 40 * GIB, gpus[1]: 10 * GIB}.get)
    assert devices.choose_devices("auto") == gpus
    assert checkpoint.placement(gpus) == {"device_map": "balanced", "max_memory": {0: 36 * GIB, 1: 9 * GIB}}

    layers = [cache.LayerShape(8, 128, torch.bfloat16, gpu) for gpu in gpus for _ in range(16)]
    # A page takes 1 MiB on each, and the second can spare 8 GiB.
    assert cache.count_pages(layers, cache.Budget(context=32768, concurrency=64)) == 8192


def test_each_layers_cache_lies_on_its_device():
    places = [torch.device("cpu"), torch.device("meta")]
    layers = [cache.LayerShape(2, 8, torch.float32, place) for place in places]
    assert [tensor.device for tensor in cache.allocate(layers, 3)] == places


LOADER = """
import asyncio, json, sys
from worker.backends.base import BackendOptions
from worker.backends.local import LocalBackend
from worker.errors import ConfigError

async def load(name):
    try:
        async with LocalBackend(BackendOptions(model=name, device="cpu", threads=1)):
            return "loaded"
    except ConfigError as error:
        return str(error)

print(json.dumps([asyncio.run(load(name)) for name in sys.argv[1:]]))
"""


def read_files(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def answer_as_hub(request, files):
    if request.path.endswith("/revision/main"):
        return web.json_response({"id": "acme/granted", "sha": "a" * 40})
    if "/tree/" in request.path and request.path.endswith(("/main", "a" * 40)):
        listed = [{"type": "file", "path": name, "size": len(files[name]), "oid": "b" * 40} for name in files]
        return web.json_response(listed)
    name, headers = request.path.rpartition("/")[2], {"X-Repo-Commit": "a" * 40}
    if "/resolve/" not in request.path or name not in files:
        return web.Response(status=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
    digest = hashlib.sha256(files[name]).hexdigest()
    return web.Response(body=files[name], headers=headers | {"ETag": f'"{digest}"'})


def hub_environment(server, home):
    environment = os.environ | {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "HF_HUB_OFFLINE": "0"}
    return environment | {"HF_HUB_DISABLE_TELEMETRY": "1"}


async def test_ctrl_c_during_a_download_ends_the_process_without_waiting_for_it(llama, tmp_path):
    files = read_files(save_model(llama, tmp_path / "model", max_shard_size="100KB"))
    downloading, over = asyncio.Event(), asyncio.Event()

    async def hub(request):
        if request.method == "GET" and request.path.endswith(".safetensors"):
            downloading.set()
            await over.wait()
        return answer_as_hub(request, files)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", hub)
    async with TestServer(app) as server:
        # The worker would reach its coordinator only after the load.
        flags = ["--backend=local", "--model=acme/granted", f"--coordinator=ws://127.0.0.1:{server.port}"]
        flags.append("--model-config-name=distilgpt2")
        environment = hub_environment(server, tmp_path) | {"HF_HUB_DOWNLOAD_TIMEOUT": "3600"}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "worker", "run", *flags, env=environment
        )
        try:
            await soon(downloading.wait())
            process.send_signal(signal.SIGINT)
            assert await soon(process.wait()) == 0
        finally:
            over.set()
            if process.returncode is None:
                process.kill()
                await process.wait()


async def test_hub_access_follows_the_token_and_offline_mode(folder, tmp_path):
    """The hub's client reads its environment once, so each case needs a process."""
    asked, files = [], read_files(folder)

    async def hub(request):
        asked.append(request.path)
        if "acme/granted" not in request.path or request.headers.get("Authorization") != "Bearer hf_secret":
            gated = "acme/typo" not in request.path
            code = "GatedRepo" if gated else "RepoNotFound"
            return web.Response(status=403 if gated else 404, headers={"X-Error-Code": code})
        return answer_as_hub(request, files)

    async def load(*names, **variables):
        environment = hub_environment(server, tmp_path) | variables
        command = [sys.executable, "-c", LOADER, *names]
        done = await asyncio.to_thread(
            subprocess.run, command, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "hf_secret" not in done.stdout + done.stderr
        return json.loads(done.stdout)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", hub)
    async with TestServer(app) as server:
        granted, gated, typo = await load("acme/granted", "acme/gated", "acme/typo", HF_TOKEN="hf_secret")
        assert granted == "loaded"
        assert "Ask for access at https://huggingface.co/acme/gated" in gated
        assert "no such folder or hub model" in typo

        asked.clear()
        cached, absent = await load("acme/granted", "acme/gated", HF_HUB_OFFLINE="1")
        assert (cached, asked) == ("loaded", [])
        assert "HF_HUB_OFFLINE is set" in absent
