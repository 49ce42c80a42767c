"""Builds of the native kernel, and a way to get logits out of one."""

import hashlib
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from harness.engine import sequence
from harness.tiny_models import make_model
from worker._util import host
from worker.engine import cache
from worker.engine.batch import Batch
from worker.engine.runners.native import build, library
from worker.engine.runners.native.checkpoint import Checkpoint
from worker.engine.runners.native.config import parse_config
from worker.engine.runners.native.runner import NativeRunner
from worker.engine.sequence import Chunk

EMULATION = Path(__file__).with_name("avx512_emulation.h")
_SECOND_LAYER_SLIDES = {"layer_types": ["full_attention", "sliding_attention"], "use_sliding_window": True}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 128}
# No size is a multiple of a vector, and a key-value head serves from one to seven query heads.
ODD_MODELS = {
    "llama": lambda: make_model(
        hidden_size=70, intermediate_size=129, num_attention_heads=7, num_key_value_heads=1, head_dim=10,
        vocab_size=403, attention_bias=True, mlp_bias=True, rope_parameters=dict(_YARN), sliding_window=5,
    ),
    "mistral": lambda: make_model(
        "MistralForCausalLM", num_attention_heads=3, num_key_value_heads=3, head_dim=80, sliding_window=21
    ),
    "qwen2": lambda: make_model("Qwen2ForCausalLM", sliding_window=40, **_SECOND_LAYER_SLIDES),
    "qwen3": lambda: make_model(
        "Qwen3ForCausalLM", hidden_size=150, num_attention_heads=6, head_dim=34, tie_word_embeddings=True
    ),
}  # fmt: skip


def has(name):
    return host.cpu_features().issuperset(build.INSTRUCTION_SETS[name].features)


def compiled(name, *flags):
    """The path of a build that runs here: AVX-512 is emulated if this CPU lacks it."""
    if not has("avx2"):
        pytest.skip("the native kernel needs Linux and AVX2")
    if has(name) and not flags and build.library_path(name).exists():
        return build.library_path(name)
    emulating = ["-DVECTOR_BITS=512", "-mavx2", "-mfma", "-Wno-psabi", "-O2", "-include", str(EMULATION)]
    flags = [*(build.INSTRUCTION_SETS[name].flags if has(name) else emulating), *flags]
    digest = hashlib.sha256(repr(flags).encode() + EMULATION.read_bytes()).hexdigest()[:8]
    path = Path(__file__).with_name("__pycache__") / f"{digest}-{build.library_path(name).name}"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        try:
            build.compile_kernel(path, flags)
        except build.BuildError as error:
            if "cannot run" in str(error):
                pytest.skip(str(error))
            raise
    return path


def make_runner(model, kernel, *, int8=False, context=256):
    budget = cache.Budget(context=context, concurrency=4)
    config = parse_config(model.config.to_dict())
    with tempfile.NamedTemporaryFile() as file:
        save_file({name: weight.bfloat16() for name, weight in model.named_parameters()}, file.name)
        runner = NativeRunner(config, Checkpoint([file.name]), kernel, int8=int8, budget=budget)
    runner.cache.fill(0xFF)  # Not a number, so that reading an unwritten slot shows.
    return runner


def logits_of(runner, prompts, chunk_sizes):
    """Every position's logits. The prompts share steps, each advancing by its own chunk size."""
    sequences = [sequence([*prompt, 0]) for prompt in prompts]
    for number, each in enumerate(sequences):
        each.prompt_logprobs = [None]
        # Backwards, and interleaved with the others'.
        pages = range(runner.limits.pages - 1 - number, -1, -len(prompts))
        each.pages = list(pages[: -(-len(prompts[number]) // runner.limits.page_size)])
    rows = {each: [] for each in sequences}
    while chunks := [
        Chunk(each, each.computed, min(each.computed + size, len(each.tokens) - 1))
        for each, size in zip(sequences, chunk_sizes, strict=True)
        if each.pending > 1
    ]:
        batch = Batch(chunks)
        parts = runner.forward(batch).split([chunk.length for chunk in batch.chunks])
        for chunk, logits in zip(batch.chunks, parts, strict=True):
            rows[chunk.sequence].append(logits)
            chunk.sequence.computed = chunk.end
    return [torch.cat(parts) for parts in rows.values()]


def load(name, *flags):
    return library.Kernel(name, compiled(name, *flags))
