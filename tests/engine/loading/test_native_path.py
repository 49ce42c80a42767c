"""The native path reads a model's files by itself, and has to find in them what transformers finds."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.engine import ask, engine_of, random_prompts, serve
from harness.kernels import logits_of, make_runner
from harness.tiny_models import make_model, save_model
from worker.engine import architectures
from worker.engine.loading import generation_config
from worker.engine.runners.native.config import parse_config
from worker.engine.runners.native.library import Unavailable
from worker.errors import ConfigError

ROOT = Path(__file__).parents[3]
PROMPTS = random_prompts(20)
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"
SIZES = {
    "vocab_size": 50,
    "hidden_size": 256,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SPELLINGS = [
    {},
    {"num_key_value_heads": 4, "head_dim": 16, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
    {"attention_bias": True, "eos_token_id": [5, 6], "max_position_embeddings": 99, "torch_dtype": "float16"},
    {"mlp_bias": True, "eos_token_id": None, "sliding_window": None, "use_sliding_window": True},
    {"sliding_window": 7, "max_window_layers": 1},
    {"use_sliding_window": True, "num_hidden_layers": 29},
    {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    {"rope_theta": 500000, "rope_scaling": None},
    {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 64, **LLAMA3}},
    {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, "factor": 2.0, "attention_factor": 1.5}},
]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_configuration_means_what_it_means_to_transformers(family, tmp_path):
    for spelling in SPELLINGS:
        text = json.dumps({"model_type": family, **SIZES, **spelling})
        (tmp_path / "config.json").write_text(text)
        ours, theirs = parse_config(json.loads(text)), transformers.AutoConfig.from_pretrained(tmp_path)
        for name in ("num_key_value_heads", "rms_norm_eps", "hidden_act", "tie_word_embeddings"):
            assert getattr(ours, name) == getattr(theirs, name), text
        assert getattr(ours, "eos_token_id", None) == theirs.eos_token_id, text
        assert architectures.context_length(ours) == architectures.context_length(theirs), text

        with torch.device("meta"):
            layers = transformers.AutoModel.from_config(theirs).layers
        # Qwen's attention has a window for each layer, and Mistral's reads the configuration's.
        shared_window = theirs.sliding_window if family == "mistral" else None
        windows = [getattr(layer.self_attn, "sliding_window", shared_window) for layer in layers]
        assert [ours.window(number) for number in range(len(layers))] == windows, text
        assert ours.head_dim == layers[0].self_attn.head_dim, text
        for name, module in layers[0].named_modules():
            if isinstance(module, torch.nn.Linear):
                assert ours.has_bias(name) == (module.bias is not None), text

        modeling = sys.modules[type(layers[0]).__module__]
        rotary = getattr(modeling, f"{family.title()}RotaryEmbedding")(theirs)
        frequencies, scale = ours.rope()
        assert torch.equal(frequencies, rotary.inv_freq), text
        assert scale == rotary.attention_scaling, text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mistral", "layer_types": []}, "ministral is not of the Llama family"),
        ({"per_layer_config": {"1": {"intermediate_size": 4}}}, "not all alike"),
        ({"hidden_size": "256"}, "no usable hidden_size"),
        ({"num_hidden_layers": 0}, "no usable num_hidden_layers"),
        ({"num_key_value_heads": 0}, "no usable num_key_value_heads"),
        ({"num_key_value_heads": 5}, "do not divide evenly"),
        ({"model_type": "mistral", "sliding_window": -1}, "no usable sliding_window"),
    ],
)
def test_configuration_that_would_mislead_the_kernel_is_left_to_transformers(changes, reason):
    with pytest.raises(Unavailable, match=reason):
        parse_config({"model_type": "llama", **SIZES, **changes})


@pytest.mark.parametrize("has_own_file", [True, False])
def test_generation_config_is_the_one_that_transformers_gives_its_model(llama, tmp_path, has_own_file):
    folder, own, config = (
        save_model(llama, tmp_path),
        tmp_path / "generation_config.json",
        tmp_path / "config.json",
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"top_k": 7, "eos_token_id": 9}))
    own.unlink()
    if has_own_file:
        own.write_text('{"do_sample": true, "temperature": 0.5, "eos_token_id": [3, 4]}')
    ours = generation_config.load(folder, None)
    assert ours == transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config
    assert generation_config.sampling_defaults(ours) == (
        {"temperature": 0.5} if has_own_file else {"top_k": 7}
    )


def rewrite(folder, change):
    """Replaces the weights in a saved model with what `change` makes of them."""
    file = Path(folder, "model.safetensors")
    weights = change({name: weight.clone() for name, weight in load_file(file).items()})
    file.unlink()
    save_file(weights, file)
    return folder


def converted(dtype):
    # Thirds are not exact in bfloat16, so they have to be rounded as transformers rounds them.
    return lambda weights: {name: (weight / 3).to(dtype) for name, weight in weights.items()}


def renamed(old, new):
    return lambda weights: {name.replace(old, new): weight for name, weight in weights.items()}


# Whether config.json ties the embeddings, and what is done to the saved weights.
CHECKPOINTS = {
    "float16": (False, converted(torch.float16)),
    "bfloat16": (False, converted(torch.bfloat16)),
    "float32": (False, converted(torch.float32)),
    "float64": (False, converted(torch.float64)),
    "stray-bias": (False, lambda weights: weights | {UP.replace("weight", "bias"): torch.ones(80)}),
    "tied": (True, lambda weights: weights),
    "tied-twice": (True, lambda weights: weights | {HEAD: weights[EMBEDDINGS].clone()}),
    "tied-but-unlike": (True, lambda weights: weights | {HEAD: -weights[EMBEDDINGS]}),
    "head-only": (True, renamed(EMBEDDINGS, HEAD)),
    "body-only": (True, renamed("model.", "")),
}


@pytest.mark.parametrize(("tied", "change"), CHECKPOINTS.values(), ids=CHECKPOINTS)
async def test_checkpoint_gives_the_weights_that_transformers_finds(installed, tmp_path, tied, change):
    folder = rewrite(save_model(make_model(tie_word_embeddings=tied), tmp_path), change)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    async with serve(folder, dtype="auto") as backend:
        (ours,) = logits_of(engine_of(backend).runner, PROMPTS, [20])
    assert torch.equal(ours, logits_of(make_runner(theirs, installed), PROMPTS, [20])[0])


async def test_sharded_checkpoint_loads_and_no_file_stays_mapped(installed, llama, tmp_path):
    async with serve(save_model(llama, tmp_path, max_shard_size="20KB"), dtype="auto") as backend:
        (ours,) = logits_of(engine_of(backend).runner, PROMPTS, [20])
        assert not any(str(tmp_path) in each.path for each in psutil.Process().memory_maps())
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    assert torch.equal(ours, logits_of(make_runner(llama, installed), PROMPTS, [20])[0])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_tied_embeddings_are_held_once(installed, tied, int8):
    packed = make_runner(make_model(tie_word_embeddings=tied), installed, int8=int8)._model
    assert (packed.embeddings.strips == packed.head.strips) == tied


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda weights: {name: weights[name] for name in weights.keys() - {UP}},
            f"lacks weights, such as {UP}",
        ),
        (lambda weights: {name: weights[name] for name in weights.keys() - {HEAD}}, f"such as {HEAD}"),
        (
            lambda weights: weights | {UP: weights[UP][1:]},
            r"\[79, 48\], where config.json calls for \[80, 48\]",
        ),
    ],
    ids=["missing", "untied-without-head", "misshapen"],
)
async def test_checkpoint_that_does_not_fit_its_model_is_refused(installed, llama, tmp_path, change, words):
    with pytest.raises(ConfigError, match=f"^Cannot load .*{words}"):
        async with serve(rewrite(save_model(llama, tmp_path), change), dtype="auto"):
            pass


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(file.read_bytes()[:-9]), Path.unlink])
async def test_cut_or_missing_shard_is_refused_by_name(installed, llama, tmp_path, damage):
    folder = save_model(llama, tmp_path, max_shard_size="100KB")
    shard = max(tmp_path.glob("*.safetensors"))
    damage(shard)
    with pytest.raises(ConfigError, match=f"^Cannot load .*{shard.name}"):
        async with serve(folder, dtype="auto"):
            pass


def as_pickle(folder):
    file = Path(folder, "model.safetensors")
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()


@pytest.mark.parametrize(
    ("convert", "reason"),
    [
        (as_pickle, "its weights are not in safetensors files"),
        (lambda folder: rewrite(folder, converted(torch.float8_e4m3fn)), "is of type float8_e4m3fn"),
    ],
    ids=["pickle", "float8"],
)
async def test_checkpoint_that_it_cannot_read_takes_the_portable_path(
    installed, llama, tmp_path, logs, convert, reason
):
    convert(save_model(llama, tmp_path))
    async with serve(str(tmp_path), dtype="auto") as backend:
        assert (await ask(backend, PROMPTS[0])).tokens
    assert any("Not using the native CPU kernel" in line and reason in line for line in logs)
    assert any(" on cpu)" in line for line in logs)


def test_chat_on_the_native_path_imports_no_heavy_module(installed, folder):
    """Each of these would add from a quarter of a second to several to every start."""
    command = [sys.executable, "-X", "importtime", "-m", "worker", "chat", "Hello"]
    command += [f"--model={folder}", "--device=cpu", "--threads=1", "--max-tokens=4"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    heavy = {"accelerate", "sympy", "triton", "torch._dynamo", "torch.distributed.tensor"}
    heavy |= {"transformers.activations", "transformers.core_model_loading", "transformers.models"}
    assert "worker.engine.runners.native.runner" in imported
    assert not heavy & imported
