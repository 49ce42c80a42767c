"""Which checkpoints load, and what is said of those that do not."""

import json
from importlib.util import find_spec

import pytest
import torch
import transformers

from harness.architectures import tiny
from harness.engine import ask, generate, random_prompts, serve
from harness.tiny_models import make_model, save_model, shape
from worker.engine import cache, devices
from worker.engine.loading import checkpoint, runners
from worker.errors import ConfigError
from worker.interface import BackendOptions


async def test_model_listed_only_among_those_that_read_images_answers_text(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    config = transformers.Qwen2_5_VLConfig(text_config=shape(rope_parameters=rope), vision_config=vision)
    model, (prompt,) = make_model("Qwen2_5_VLForConditionalGeneration", config=config), random_prompts(40)
    async with serve(save_model(model, tmp_path), settings={"prefill_tokens": "16"}) as backend:
        assert (await ask(backend, prompt)).ids == generate(model, prompt)


@pytest.mark.parametrize(
    ("name", "warns"),
    [
        ("Gemma-4-26B-A4B", True),
        ("Glm4MoeForCausalLM", True),
        ("MixtralForCausalLM", True),
        ("Qwen3MoeForCausalLM", True),
        ("Gemma4ForCausalLM", False),
    ],
)
def test_quantizing_a_mixture_of_experts_warns_that_it_saves_little(name, warns, logs):
    checkpoint.quantization("nf4", tiny(name).config, torch.float32)
    assert any("does not quantize the experts" in line for line in logs) == warns


def run_out(*_, **__):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(("name", "has_experts"), [("MixtralForCausalLM", True), ("LlamaForCausalLM", False)])
@pytest.mark.parametrize(
    "shortage",
    [
        (transformers.AutoModelForCausalLM, "from_pretrained", run_out),
        (devices, "free_memory", lambda device: 0),
        (cache, "allocate", run_out),
        (runners, "warm_up", run_out),
    ],
    ids=["weights", "sizing", "cache", "first-step"],
)
async def test_model_that_does_not_fit_is_told_to_try_quantize_unless_it_has_experts(
    name, has_experts, shortage, tmp_path, monkeypatch
):
    folder = save_model(tiny(name), tmp_path)
    monkeypatch.setattr(*shortage)
    with pytest.raises(ConfigError, match="memory") as refusal:
        async with serve(folder):
            pass
    assert ("quantized already" in str(refusal.value)) == has_experts
    assert ("Try --quantize" in str(refusal.value)) != has_experts


@pytest.mark.parametrize(
    ("method", "packages"),
    [("awq", "gptqmodel"), ("gptq", "gptqmodel optimum"), ("compressed-tensors", "compressed-tensors")],
)
async def test_quantized_checkpoint_names_all_the_packages_that_it_needs(method, packages, llama, tmp_path):
    if any(find_spec(package.replace("-", "_")) for package in packages.split()):
        pytest.skip(f"{packages} is installed")
    save_model(llama, tmp_path)
    file = tmp_path / "config.json"
    quantized = {"quantization_config": {"quant_method": method, "bits": 4}}
    file.write_text(json.dumps(json.loads(file.read_text()) | quantized))
    with pytest.raises(ConfigError, match=f"quantized with {method}.*pip install {packages}$"):
        async with serve(str(tmp_path)):
            pass


@pytest.mark.parametrize(
    ("free_gib", "quantize", "chosen"),
    [([40, 79], None, [1]), ([79, 79], None, [0]), ([16, 16], None, [0, 1]), ([16, 16], "int8", [0])],
)
def test_model_goes_on_one_gpu_if_it_leaves_room_for_the_cache(free_gib, quantize, chosen, monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda device: free_gib[device.index] * 2**30)
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    llama_8b = transformers.LlamaConfig(**sizes)
    size = checkpoint.weight_bytes(llama_8b, BackendOptions(quantize=quantize), torch.bfloat16)
    assert size / 1e9 == pytest.approx(9.08 if quantize else 16.06, abs=0.01)
    gpus = checkpoint.fewest_gpus([torch.device("cuda", 0), torch.device("cuda", 1)], size)
    assert [gpu.index for gpu in gpus] == chosen


@pytest.mark.parametrize("name", ["Llama4ForConditionalGeneration", "Mistral3ForConditionalGeneration"])
def test_size_of_the_weights_is_that_of_the_model_that_loads(name, tmp_path):
    model = tiny(name)
    options = BackendOptions(model=save_model(model, tmp_path), dtype="float32")
    loaded = checkpoint.load_model(model.config, options, [torch.device("cpu")])
    assert checkpoint.weight_bytes(model.config, options, torch.float32) == 4 * loaded.num_parameters()
