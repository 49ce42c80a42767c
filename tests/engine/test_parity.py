"""In float32, the engine's greedy reply is that of transformers' `generate`."""

import pytest
import torch
import transformers

from harness.architectures import NAMES, SHORT_RANGE, tiny, wrapped
from harness.engine import ask, ask_staggered, engine_of, generate, random_prompts, sequence, serve
from harness.models import DISTILGPT2, SMOLLM
from harness.tiny_models import EOS, VOCABULARY, make_model, save_model
from worker.engine import cache
from worker.engine.attention import portable
from worker.engine.batch import Batch
from worker.engine.runners.paged import PagedRunner
from worker.engine.sequence import Chunk
from worker.prompting.tokenizer import load_tokenizer

TOPICS = [
    *("rain", "the moon", "why the sky is blue", "a cat that learns to sail across the sea", "tea", "Rome"),
    *("prime numbers, and how to find them quickly", "bread", "日本語", "bees", "sorting a list in Python"),
    *("chess", "a long walk " * 12, "glass", "the Nile and the people who live beside it", "🙂"),
]


def generate_together(model, prompts):
    """What `generate` gives for each prompt, from one padded batch, which takes a fraction of the time."""
    width, end = max(map(len, prompts)), model.generation_config.eos_token_id
    ids = torch.tensor([[end] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    output = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=12, pad_token_id=end)
    return [reply[: reply.index(end) + 1] if end in reply else reply for reply in output[:, width:].tolist()]


@pytest.mark.parametrize("name", [SMOLLM, DISTILGPT2])
async def test_real_model_matches_generate_alone_and_among_16(name, logs):
    tokenizer = load_tokenizer(name)
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n" if name == SMOLLM else "{}"
    prompts = [tokenizer.encode(turn.format(f"Tell me about {topic}.")) for topic in TOPICS]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = generate_together(model, prompts)

    async with serve(name) as backend:
        assert (await ask(backend, prompts[0])).ids == expected[0]
        replies = await ask_staggered(backend, prompts)
    assert [reply.ids for reply in replies] == expected
    assert [reply.text for reply in replies] == tokenizer.decode(expected, skip_special_tokens=True)
    assert any("runs batched" in line for line in logs)


def check_reply(model, prompt, reply, new_tokens=12):
    """A random model may repeat one token whatever it attends to, but not with the same probability."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=new_tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert reply.ids == output.sequences[0, len(prompt) :].tolist()
    expected = torch.cat(output.logits).log_softmax(-1)[range(len(reply.ids)), reply.ids]
    assert [token.logprob for token in reply.tokens] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
async def test_batched_architecture_matches_generate(name, tmp_path, logs):
    model = tiny(name)
    # Only this implementation applies a soft cap.
    model.set_attn_implementation("eager")
    prompts = random_prompts(1, 16, 37, 300)
    async with serve(save_model(model, tmp_path), settings={"prefill_tokens": "24"}) as backend:
        replies = await ask_staggered(backend, prompts)
    assert any("runs batched" in line for line in logs)
    for prompt, reply in zip(prompts, replies, strict=True):
        check_reply(model, prompt, reply)


async def test_long_rope_keeps_short_and_long_texts_apart_in_the_cache(tmp_path):
    model = tiny("Phi-4-mini")
    (text,) = random_prompts(SHORT_RANGE + 30)
    # They all share their first pages.
    lengths = (SHORT_RANGE - 11, SHORT_RANGE + 20, SHORT_RANGE - 11, SHORT_RANGE, SHORT_RANGE + 1)
    prompts = [text[:length] for length in lengths]
    async with serve(save_model(model, tmp_path)) as backend:
        replies = [await ask(backend, prompt, max_new_tokens=20) for prompt in prompts]
        continued = [
            await ask(backend, prompts[0], replies[0].tokens[:count], max_new_tokens=20) for count in (5, 15)
        ]
    for prompt, reply in zip(prompts, replies, strict=True):
        check_reply(model, prompt, reply, 20)
    assert len(replies[0].ids) == 20, "the reply has to outgrow the short range"
    assert [reply.ids for reply in continued] == [replies[0].ids[5:], replies[0].ids[15:]]


async def test_long_rope_draft_stops_at_the_end_of_the_short_range(tmp_path):
    model, prompt = tiny("Phi-4-mini"), [*random_prompts(SHORT_RANGE - 25)[0], *[7] * 20]
    async with serve(save_model(model, tmp_path)) as backend:
        reply = await ask(backend, prompt, logit_bias={7: 100})
        assert engine_of(backend).accepted_tokens
    logits = torch.stack([model(torch.tensor([prompt + [7] * count])).logits[0, -1] for count in range(12)])
    expected = logits.log_softmax(-1)[:, 7].tolist()
    assert [token.logprob for token in reply.tokens] == pytest.approx(expected, abs=1e-3)


def prompt_logits(model, prompt):
    """The portable path's logits after the prompt, which it computes in one step."""
    runner = PagedRunner(model, budget=cache.Budget(context=len(prompt), concurrency=1))
    text = sequence(prompt)
    text.pages = list(range(runner.limits.pages))
    with torch.inference_mode():
        return runner, runner.forward(Batch([Chunk(text, 0, len(prompt))]))[0]


def test_layers_that_share_keys_take_no_room_in_the_cache():
    runner, _ = prompt_logits(tiny("Gemma4ForCausalLM"), [1])
    assert [layer.head_size for layer in runner.shapes] == [12, 12, 24]


def test_llama_4_is_batched_with_its_image_encoder_too():
    """Its checkpoint loads as the text model alone."""
    model, (prompt,) = tiny("Llama4ForConditionalGeneration"), random_prompts(50)
    expected = model(torch.tensor([prompt])).logits[0, -1]
    torch.testing.assert_close(prompt_logits(model, prompt)[1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "GptOssForCausalLM"])
def test_soft_caps_and_sinks_hold_a_bounded_number_of_scores(name, monkeypatch):
    model, (prompt,) = tiny(name), random_prompts(100)
    model.set_attn_implementation("eager")
    expected = model(torch.tensor([prompt])).logits[0, -1]
    sizes, weights = [], portable._weights

    def measure(layer, scores, mask):
        sizes.append(scores.numel())
        return weights(layer, scores, mask)

    monkeypatch.setattr(portable, "_weights", measure)
    monkeypatch.setattr(portable, "_MAX_SCORES", 5000)
    torch.testing.assert_close(prompt_logits(model, prompt)[1], expected, atol=1e-4, rtol=0)
    assert max(sizes) <= 5000


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCABULARY, eos_token_id=EOS, decoder_start_token_id=0, **sizes)
    return make_model("T5ForConditionalGeneration", config=config)


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    return make_model(rope_parameters=rope)


def other_text_model():
    """As Mistral Small 4 is built, with latent attention."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    latent = {"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 4, "head_dim": None}
    return wrapped("Mistral3ForConditionalGeneration", "Mistral4ForCausalLM", experts | latent)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: make_model("BloomForCausalLM"), "BloomForCausalLM is not among"),
        (lambda: make_model("MambaForCausalLM", intermediate_size=None), "MambaForCausalLM is not among"),
        (t5, "it is an encoder-decoder"),
        (dynamic_rope, "changes with the length"),
        (other_text_model, "its text model, Mistral4Model, is not among"),
    ],
    ids=["alibi", "recurrent", "encoder-decoder", "dynamic-rope", "other-text-model"],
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
