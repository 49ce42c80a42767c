"""Whole models through the GPU path."""

import asyncio

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.architectures import NAMES, tiny
from harness.engine import ask, ask_staggered, engine_of, generate, random_prompts, sequence, serve
from harness.gpu import DEVICE, compare_paths, path_of
from harness.tiny_models import save_model
from worker.engine import cache
from worker.engine.batch import Batch
from worker.engine.gpu.kernels import attention, layers
from worker.engine.gpu.runner import GpuRunner
from worker.engine.sequence import Chunk

ON = {"gpu_kernels": "on", "prefill_tokens": "40"}
FUSED = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
# The interpreter is slow, so it gets the models that between them use every kernel and feature.
INTERPRETED = {"Qwen2ForCausalLM", "Qwen3ForCausalLM", "Gemma2ForCausalLM", "GptOssForCausalLM"}
ARCHITECTURES = [pytest.param(name, marks=[] if name in INTERPRETED else [pytest.mark.gpu]) for name in NAMES]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_a_model_matches_generate_in_float32(architecture, tmp_path):
    model = tiny(architecture)
    model.set_attn_implementation("eager")
    prompts, count = (random_prompts(1, 16, 37, 300), 12) if DEVICE == "cuda" else (random_prompts(2, 60), 3)
    async with serve(save_model(model, tmp_path), device=DEVICE, settings=ON) as backend:
        replies = await ask_staggered(backend, prompts, max_new_tokens=count)
        assert engine_of(backend).runner.is_fused == (architecture in FUSED)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.ids == generate(model, prompt, count)
        logits = model(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(reply.ids)), reply.ids]
        assert [token.logprob for token in reply.tokens] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", NAMES)
async def test_both_paths_are_as_close_in_bfloat16_as_transformers_is(architecture, tmp_path):
    errors = await compare_paths(architecture, "cuda", str(tmp_path))
    assert errors.accepts(errors.portable), errors
    assert errors.accepts(errors.kernels), errors
    assert "kernels" in errors.path


@pytest.mark.gpu
async def test_a_gpu_gets_the_whole_path_once_it_is_turned_on(folder, logs):
    async with serve(folder, device="auto", dtype="auto") as backend:
        assert path_of(engine_of(backend).runner) == "not used"
    async with serve(folder, device="auto", dtype="auto", settings=ON) as backend:
        assert path_of(engine_of(backend).runner) == "kernels, fused, graphs"
    assert any("with the GPU kernels" in line for line in logs)


@pytest.mark.gpu
async def test_replies_are_the_cpus_under_drafts_preemption_and_every_batch_size(folder):
    prompts = [prompt * 3 for prompt in random_prompts(*range(1, 71))]

    def options(number):
        sampling = {"seed": number, "temperature": 0.3, "top_p": 0.8, "frequency_penalty": -0.5}
        extra = [{}, sampling, {"prompt_logprobs": True}, {"grammar": {"type": "regex", "value": "(ab)+"}}]
        return {"max_new_tokens": 10 + number} | extra[number % 4]

    replies = {}
    for device in ("cpu", "cuda"):
        settings = {"gpu_kernels": "on"}
        async with serve(
            folder, device=device, concurrency=70, kv_memory=2**21, settings=settings
        ) as backend:
            asks = (ask(backend, prompt, **options(number)) for number, prompt in enumerate(prompts))
            replies[device] = [reply.ids for reply in await asyncio.gather(*asks)]
            engine = engine_of(backend)
    assert replies["cuda"] == replies["cpu"]
    assert engine.scheduler.preemptions > 0
    assert engine.accepted_tokens > 0


@pytest.mark.gpu
async def test_a_model_that_waits_for_the_device_runs_without_graphs(tmp_path, monkeypatch, logs):
    model = tiny("GemmaForCausalLM")
    mlp = type(model.model.layers[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x) + 0 * x.sum().item())
    (prompt,) = random_prompts(20)
    async with serve(save_model(model, tmp_path), device="cuda", settings=ON) as backend:
        assert (await ask(backend, prompt)).ids == generate(model, prompt)
        assert path_of(engine_of(backend).runner) == "kernels"
    assert any("Not using CUDA graphs" in line for line in logs)


async def test_kernels_that_cannot_start_leave_the_portable_path(llama, folder, monkeypatch, logs):
    def refuse(*_):
        raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(attention, "attend_tiles", refuse)
    (prompt,) = random_prompts(20)
    async with serve(folder, device=DEVICE, settings=ON) as backend:
        assert (await ask(backend, prompt)).ids == generate(llama, prompt)
    assert any("Not using the GPU kernels" in line and "shared memory" in line for line in logs)


async def test_a_device_that_cannot_run_the_kernels_gets_the_portable_path(folder, monkeypatch, logs):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    async with serve(folder, settings=ON) as backend:
        assert path_of(engine_of(backend).runner) == "not used"
    assert any("Not using the GPU kernels, because they need an NVIDIA GPU" in line for line in logs)


class Recording(TorchDispatchMode):
    """What a CUDA graph would hold: each operation and launch, with the memory that was there before it."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self._made = {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.record(operation, arguments, options)
        result = operation(*arguments, **options or {})
        inputs = {each.untyped_storage().data_ptr() for each in tensors_in((arguments, options))}
        for tensor in tensors_in(result):
            if (address := tensor.untyped_storage().data_ptr()) not in inputs:
                self._made[address] = tensor  # Kept, so that no address comes up twice.
        return result

    def record(self, *call):
        self.calls.append(torch.utils._pytree.tree_map_only(torch.Tensor, self._describe, call))

    def _describe(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        place = list(self._made).index(address) if address in self._made else address
        return place, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def tensors_in(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def decoding(*lengths, first_page=0):
    chunks = []
    for length in lengths:
        each = sequence(random_prompts(length)[0])
        each.pages = list(range(first_page, first_page + -(-length // 16)))
        first_page += len(each.pages)
        chunks.append(Chunk(each, length - 1, length))
    return Batch(chunks)


def make_runner(architecture):
    return GpuRunner(tiny(architecture).to(DEVICE), budget=cache.Budget(context=64, concurrency=4))


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "Gemma2ForCausalLM"])
@torch.inference_mode()
def test_two_steps_of_one_padded_size_could_be_one_graph(architecture, monkeypatch):
    # A GPU's layers are not packed, and packed weights have no address to compare.
    monkeypatch.setattr("worker.engine.runners.paged.prepack_linears", lambda model: None)
    steps = make_runner(architecture).decode_steps
    steps.graphs.clear()
    recordings, step = [], steps._step

    def recorded(rows):
        with Recording() as recording:
            recordings.append(recording)
            return step(rows)

    steps._step = recorded
    for kernel in (value for module in (attention, layers) for value in vars(module).values()):
        if hasattr(kernel, "run"):
            monkeypatch.setattr(
                kernel, "run", lambda *a, kernel=kernel, **k: recordings[-1].record(kernel, a, k)
            )
    for batch in (decoding(3, 40, 17), decoding(60, 1, 2, 33, first_page=5)):
        steps.run(batch, batch.positions)

    first, second = (recording.calls for recording in recordings)
    assert first == second
    names = {str(call[0]) for call in first}
    assert any("_attend" in getattr(call[0], "__name__", "") for call in first)
    reads_back = ("_local_scalar_dense", "aten.item", "nonzero", "is_nonzero", "lift_fresh")
    assert not [name for name in names if any(word in name for word in reads_back)]


@torch.inference_mode()
def test_padding_writes_only_to_the_spare_page():
    runner = make_runner("LlamaForCausalLM")
    for layer in runner.cache:
        layer.zero_()
    batch = decoding(3, 40, 17)
    runner.forward(batch)
    for layer in runner.cache:
        written = layer.flatten(1).any(1).nonzero().flatten().tolist()
        assert written == sorted([*batch.slots(16), runner.limits.pages * 16])
