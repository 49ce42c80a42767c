"""What the engine takes from a checkpoint's generation_config.json."""

import json
from pathlib import Path

from harness.engine import ask, engine_of, generate, random_prompts, serve
from harness.tiny_models import byte_level_tokenizer, make_model, save_model
from worker.protocol import MAX_INT32, NEUTRAL_SAMPLING

(PROMPT,) = random_prompts(20)
DEFAULTS = {"temperature": 0.3, "top_k": 3, "top_p": 0.3, "min_p": 0.5, "repetition_penalty": 0.3}


def amend(folder, name="generation_config.json", **fields):
    file = Path(folder) / name
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder


async def test_unset_options_get_the_models_defaults_and_the_others_do_not(llama, tmp_path):
    async def ids(**parameters):
        return (await ask(backend, PROMPT, seed=1, max_new_tokens=24, ignore_eos=True, **parameters)).ids

    async with serve(amend(save_model(llama, tmp_path), do_sample=True, **DEFAULTS)) as backend:
        defaulted = await ids(unset=NEUTRAL_SAMPLING)
        assert defaulted == await ids(**DEFAULTS)
        plain = await ids()
        assert plain == await ids(**NEUTRAL_SAMPLING) != defaulted
        for name, value in DEFAULTS.items():
            assert await ids(unset=[name]) == await ids(**{name: value}) != plain
        greedy = await ask(backend, PROMPT, unset=NEUTRAL_SAMPLING)
    assert greedy.ids == generate(llama, PROMPT, repetition_penalty=0.3)


async def test_default_that_is_absent_or_invalid_leaves_the_option_off(llama, tmp_path, logs):
    """transformers itself would use a `top_k` of 50."""
    async with serve(amend(save_model(llama, tmp_path), top_p=7)) as backend:
        unset, off = [await ask(backend, PROMPT, seed=1, unset=names) for names in (NEUTRAL_SAMPLING, ())]
    assert unset.ids == off.ids
    assert any("default top_p of 7 is not valid" in line for line in logs)


async def test_every_end_token_ends_a_reply_and_keeps_its_spelling(llama, tmp_path):
    tokenizer = byte_level_tokenizer().from_pretrained(save_model(llama, tmp_path))
    spellings = ["<|call|>", "<|return|>", "<|end_of_text|>", "</s>", "<|channel|>"]
    tokenizer.add_tokens(spellings, special_tokens=True)
    *ends, channel = ids = tokenizer.convert_tokens_to_ids(spellings)
    folder = amend(save_model(llama, tmp_path, tokenizer), eos_token_id=[*ends[:2], 10**6])
    async with serve(amend(folder, "config.json", eos_token_id=ends[2])) as backend:
        for token_id, spelling in zip(ids, spellings, strict=True):
            reply = await ask(backend, PROMPT, logit_bias={token_id: 100}, max_new_tokens=2)
            count, reason = (2, "length") if token_id == channel else (1, "eos_token")
            assert [(token.text, token.special) for token in reply.tokens] == [(spelling, True)] * count
            assert reply.details.finish_reason == reason


async def test_plain_path_reserves_no_static_cache_and_serves_one_stream(tmp_path):
    dynamic_rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = make_model(rope_parameters=dynamic_rope, max_position_embeddings=32)
    caches = set()
    async with serve(amend(save_model(model, tmp_path), cache_implementation="static")) as backend:
        engine_of(backend).runner._model.register_forward_hook(
            lambda _, __, output: caches.add(type(output.past_key_values).__name__)
        )
        reply = await ask(backend, PROMPT, max_new_tokens=MAX_INT32)
        assert (await backend.ready()).max_concurrency == 1
    assert (reply.ids, caches) == (generate(model, PROMPT, 12), {"DynamicCache"})
