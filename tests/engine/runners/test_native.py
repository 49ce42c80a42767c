"""The native kernel, on each instruction set."""

import asyncio
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

from harness import kernels
from harness.engine import ask, engine_of, random_prompts, serve
from harness.kernels import ODD_MODELS, logits_of, make_runner
from harness.models import SMOLLM
from harness.tiny_models import make_model, save_model
from worker._util import host
from worker.engine.runners.native import build, library
from worker.errors import BackendError
from worker.prompting.tokenizer import load_tokenizer

ROOT = Path(__file__).parents[3]
precisions = pytest.mark.parametrize("int8", [False, True], ids=["bf16", "int8"])


@pytest.fixture(scope="module", params=build.INSTRUCTION_SETS)
def kernel(request):
    return kernels.load(request.param)


def agreement(ours, theirs):
    return (ours.argmax(-1) == theirs.argmax(-1)).float().mean()


def round_to_int8(model):
    """A random model's logits all but tie, so rounding its weights alone changes one top token in
    twenty. Rounding the reference's too leaves only the kernel's own error."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            for group in layer.weight.split(64, dim=1):
                scale = group.abs().amax(1, keepdim=True) / 127
                group.copy_((group / scale).round() * scale)


@precisions
@pytest.mark.parametrize("family", ODD_MODELS)
def test_odd_shapes_give_the_logits_of_float32_transformers(kernel, family, int8):
    model, (prompt,) = ODD_MODELS[family](), random_prompts(200)
    (ours,) = logits_of(make_runner(model, kernel, int8=int8), [prompt], [77])
    theirs = model(torch.tensor([prompt])).logits[0]
    assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() < (0.1 if int8 else 0.04)


@precisions
def test_top_tokens_agree_over_a_context_of_4096(kernel, int8):
    model = make_model(hidden_size=72, head_dim=18, max_position_embeddings=4096)
    (prompt,) = random_prompts(4096)
    (ours,) = logits_of(make_runner(model, kernel, int8=int8, context=4096), [prompt], [500])
    if int8:
        round_to_int8(model)
    assert agreement(ours, model(torch.tensor([prompt])).logits[0]) >= 0.98


@pytest.fixture(scope="module")
def smollm():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).requires_grad_(
        False
    )
    prompt = load_tokenizer(SMOLLM).encode(" ".join((ROOT / "LICENSE").read_text().split()))[:256]
    return model, prompt, model(torch.tensor([prompt])).logits[0]


@precisions
def test_top_tokens_agree_on_a_real_model(kernel, smollm, int8):
    model, prompt, theirs = smollm
    (ours,) = logits_of(make_runner(model, kernel, int8=int8), [prompt], [256])
    assert agreement(ours, theirs) >= (0.95 if int8 else 0.98)


@precisions
@pytest.mark.parametrize("family", ODD_MODELS)
def test_logits_are_bit_identical_in_any_batch_chunking_and_team(kernel, family, int8):
    model, prompts = ODD_MODELS[family](), random_prompts(70, 9, 130)
    runner = make_runner(model, kernel, int8=int8)
    alone = [logits_of(runner, [prompt], [1])[0] for prompt in prompts]
    for threads, chunk_sizes in [(1, [200, 200, 200]), (1, [1, 2, 4]), (3, [37, 5, 64])]:
        torch.set_num_threads(threads)
        together = logits_of(make_runner(model, kernel, int8=int8), prompts, chunk_sizes)
        assert all(map(torch.equal, together, alone))


@pytest.mark.parametrize("quantize", [None, "int8"])
async def test_seeded_reply_is_identical_batched_preempted_and_resumed(installed, folder, quantize, logs):
    prompts, options = random_prompts(*[20] * 6), {"dtype": "auto", "quantize": quantize}
    parameters = {"seed": 5, "top_p": 0.9, "max_new_tokens": 60, "ignore_eos": True, "top_n_tokens": 2}
    async with serve(folder, **options) as first, serve(folder, kv_memory=2**16, **options) as second:
        alone = [await ask(first, prompt, **parameters) for prompt in prompts]
        resumed = await ask(second, prompts[0], alone[0].tokens[:23], **parameters)
        together = await asyncio.gather(*(ask(second, prompt, **parameters) for prompt in prompts))
        assert engine_of(second).scheduler.preemptions > 0
    # Tokens compare by their log-probabilities too.
    assert together == alone
    assert resumed.tokens == alone[0].tokens[23:]
    assert any(f"{quantize or 'bfloat16'} on the native {installed.name} kernel" in line for line in logs)


@pytest.mark.parametrize("quantize", [None, "int8"])
async def test_weights_that_are_not_numbers_give_an_error_and_no_token(installed, tmp_path, quantize):
    model = make_model()
    model.get_input_embeddings().weight[5, 0] = torch.nan
    async with serve(save_model(model, tmp_path), dtype="auto", quantize=quantize) as backend:
        with pytest.raises(BackendError, match="not a number"):
            await ask(backend, [7, 5, 8])


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"dtype": "float32"}, "--dtype is float32"),
        ({}, {"settings": {"native": "off"}}, "native=off is set"),
        ({"architecture": "GemmaForCausalLM"}, {}, "gemma is not of the Llama family"),
        ({"hidden_act": "gelu"}, {}, "the activation is not SiLU"),
    ],
)
async def test_portable_path_runs_and_the_log_says_why(tmp_path, logs, changes, options, reason):
    async with serve(save_model(make_model(**changes), tmp_path), **{"dtype": "auto"} | options) as backend:
        assert (await ask(backend, [5, 6])).tokens
    assert any(f"Not using the native CPU kernel, because {reason}." in line for line in logs)
    assert any(" on cpu)" in line for line in logs)


def test_instruction_set_is_chosen_by_the_cpu_and_by_what_was_built(monkeypatch, tmp_path):
    built = dict.fromkeys(build.INSTRUCTION_SETS, kernels.compiled("avx2"))
    monkeypatch.setattr(build, "library_path", lambda name: built.get(name, tmp_path / "absent.so"))

    def chosen(features, wanted="auto"):
        monkeypatch.setattr(host, "cpu_features", lambda: frozenset(features))
        return library.load_kernel(wanted).name

    everything = build.INSTRUCTION_SETS["avx512"].features
    assert (chosen(everything), chosen(everything, "avx2")) == ("avx512", "avx2")
    assert chosen(set(everything) - {"avx512_bf16"}) == "avx2"
    with pytest.raises(library.Unavailable, match="a CPU with avx512 or avx2"):
        chosen(["sse2"])
    del built["avx512"]
    assert chosen(everything) == "avx2"
    built.clear()
    with pytest.raises(library.Unavailable, match="not built"):
        chosen(everything)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_wheel_has_the_kernel_only_if_there_is_a_compiler(installed, tmp_path, has_compiler):
    pytest.importorskip("hatchling")
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    # With the libraries already there, the hook has only to pack them.
    unwanted = shutil.ignore_patterns("__pycache__", *[] if has_compiler else ["*.so"])
    shutil.copytree(ROOT / "worker", tmp_path / "worker", ignore=unwanted)
    environment = os.environ | ({} if has_compiler else {"CXX": str(tmp_path / "no-compiler")})
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)

    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        names = {Path(name).name for name in archive.namelist()}
    assert "step.cpp" in names
    assert (build.library_path(installed.name).name in names) == has_compiler
    assert wheel.name.endswith("linux_x86_64.whl" if has_compiler else "any.whl")


SANITIZED = """
import sys, numpy, torch
from harness import kernels
from harness.engine import random_prompts
from worker.engine.runners.native import library, weights

def allocate_apart(arena, size):
    # The sanitizer guards the ends of each allocation, not of each part of a slab.
    arena._slabs.append(numpy.empty(size, numpy.uint8))
    return arena._slabs[-1]

weights.Arena.allocate = allocate_apart
torch.set_num_threads(2)
for path in sys.argv[1:]:
    kernel = library.Kernel("sanitized", path)
    for make in kernels.ODD_MODELS.values():
        for int8 in (False, True):
            runner = kernels.make_runner(make(), kernel, int8=int8, context=64)
            logits = kernels.logits_of(runner, random_prompts(64, 1, 7), [29, 1, 1])
            assert torch.cat(logits).isfinite().all()
print("all in bounds", flush=True)
runner._model.head.outputs += 64
kernels.logits_of(runner, [[1]], [1])
"""


def test_kernel_stays_in_bounds_under_address_sanitizer():
    paths = [kernels.compiled(name, "-Og", "-fsanitize=address") for name in build.INSTRUCTION_SETS]
    lookups = (["c++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    preload = " ".join(subprocess.check_output(lookup, text=True).strip() for lookup in lookups)
    environment = os.environ | {"LD_PRELOAD": preload, "OMP_WAIT_POLICY": "passive"}
    environment["ASAN_OPTIONS"] = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16:symbolize=0"
    command = [sys.executable, "-c", SANITIZED, *paths]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "all in bounds" in done.stdout, done.stderr
    # The script ends by overrunning on purpose, which shows that the sanitizer was watching.
    assert "heap-buffer-overflow" in done.stderr
