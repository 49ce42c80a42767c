"""In float32, the engine's greedy reply is that of transformers' `generate`."""

import pytest
import torch
import transformers

from harness.architectures import tiny
from harness.engine import ask, ask_staggered, generate, random_prompts, serve
from harness.models import DISTILGPT2, SMOLLM
from harness.tiny_models import EOS, VOCABULARY, make_model, save_model
from worker.engine.architectures import BATCHED
from worker.prompting.tokenizer import load_tokenizer

TOPICS = [
    *("rain", "the moon", "why the sky is blue", "a cat that learns to sail across the sea", "tea", "Rome"),
    *("prime numbers, and how to find them quickly", "bread", "日本語", "bees", "sorting a list in Python"),
    *("chess", "a long walk " * 12, "glass", "the Nile and the people who live beside it", "🙂"),
]


@pytest.mark.parametrize("name", [SMOLLM, DISTILGPT2])
async def test_real_model_matches_generate_alone_and_among_16(name, logs):
    tokenizer = load_tokenizer(name)
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n" if name == SMOLLM else "{}"
    prompts = [tokenizer.encode(turn.format(f"Tell me about {topic}.")) for topic in TOPICS]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = [generate(model, prompt) for prompt in prompts]

    async with serve(name) as backend:
        assert (await ask(backend, prompts[0])).ids == expected[0]
        replies = await ask_staggered(backend, prompts)
    assert [reply.ids for reply in replies] == expected
    assert [reply.text for reply in replies] == tokenizer.decode(expected, skip_special_tokens=True)
    assert any("runs batched" in line for line in logs)


@pytest.mark.parametrize("architecture", sorted(BATCHED))
async def test_batched_architecture_matches_generate(architecture, tmp_path, logs):
    model = tiny(architecture)
    # Only this implementation applies a soft cap.
    model.set_attn_implementation("eager")
    prompts = random_prompts(1, 16, 37, 300)
    async with serve(save_model(model, tmp_path), settings={"prefill_tokens": "24"}) as backend:
        replies = await ask_staggered(backend, prompts)
    assert any("runs batched" in line for line in logs)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.ids == generate(model, prompt)
        # A random model may repeat one token whatever it attends to, but not with the same probability.
        logits = model(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(reply.ids)), reply.ids]
        assert [token.logprob for token in reply.tokens] == pytest.approx(expected.tolist(), abs=1e-3)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCABULARY, eos_token_id=EOS, decoder_start_token_id=0, **sizes)
    return make_model("T5ForConditionalGeneration", config=config)


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    return make_model(rope_parameters=rope)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: make_model("BloomForCausalLM"), "BloomForCausalLM is not among"),
        (lambda: make_model("MambaForCausalLM", intermediate_size=None), "MambaForCausalLM is not among"),
        (t5, "it is an encoder-decoder"),
        (dynamic_rope, "changes with the length"),
    ],
    ids=["alibi", "recurrent", "encoder-decoder", "dynamic-rope"],
)
async def test_other_model_runs_one_at_a_time_and_says_why(make, reason, tmp_path, logs):
    model = make()
    prompts = random_prompts(5, 30)
    async with serve(save_model(model, tmp_path)) as backend:
        replies = await ask_staggered(backend, prompts)
        continued = await ask(backend, prompts[1], replies[1].tokens[:5])
    ending = [EOS] if model.config.is_encoder_decoder else []
    assert [reply.ids for reply in replies] == [generate(model, prompt + ending) for prompt in prompts]
    assert continued.ids == replies[1].ids[5:]
    assert any("one request at a time" in line and reason in line for line in logs)
