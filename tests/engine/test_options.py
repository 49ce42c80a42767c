"""The options that reach beyond the sampler."""

import asyncio

import pytest
import torch
import transformers

from harness.engine import ask, generate, random_prompts, serve
from harness.tiny_models import EOS, VOCABULARY, byte_level_tokenizer, make_model, save_model
from tests.engine.test_parity import t5
from worker.errors import InvalidRequest, UnsupportedOption
from worker.interface import GenerateStreamParameters

PROMPT, OTHER = random_prompts(40, 9)


async def test_every_option_is_declared(folder):
    async with serve(folder) as backend:
        capabilities = await backend.ready()
    not_the_engines = {"max_new_tokens", "do_sample", "stop", "details", "extra", "plugins"}
    not_the_engines |= {"reasoning_effort", "chat_template_kwargs"}  # These are for the chat template.
    assert capabilities.options == GenerateStreamParameters.model_fields.keys() - not_the_engines
    assert capabilities.continues_grammar


async def test_each_request_gets_its_own_number_of_top_tokens(folder, llama):
    async with serve(folder) as backend:
        replies = await asyncio.gather(*(ask(backend, PROMPT, seed=1, top_n_tokens=n) for n in (5, 0, 2)))
    assert [{len(token.top) for token in reply.tokens} for reply in replies] == [{5}, {0}, {2}]
    best = llama(torch.tensor([PROMPT + replies[0].ids])).logits[0, len(PROMPT) - 1 :].log_softmax(-1).topk(5)
    for token, logprobs, ids in zip(replies[0].tokens, *best, strict=False):
        assert [each.token_id for each in token.top] == ids.tolist()
        assert [each.log_prob for each in token.top] == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert [each.text for each in token.top] == byte_level_tokenizer().decode(ids[:, None])


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "BloomForCausalLM"], ids=["batched", "plain"])
async def test_prompt_logprobs_match_the_model(architecture, tmp_path):
    model, text = make_model(architecture), "Tea costs 3 € in this café, and the quick brown fox knows it."
    prompt = byte_level_tokenizer().encode(text)
    expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    async with serve(save_model(model, tmp_path), settings={"prefill_tokens": "7"}) as backend:
        plain = await ask(backend, prompt)
        other, reply, single = await asyncio.gather(
            ask(backend, OTHER), *(ask(backend, ids, prompt_logprobs=True) for ids in (prompt, prompt[:1]))
        )
        continued = await ask(backend, prompt, reply.tokens[:2], prompt_logprobs=True)
    assert [token.log_prob for token in reply.prompt_tokens] == pytest.approx(
        [None, *expected.tolist()], abs=1e-4
    )
    assert [token.token_id for token in reply.prompt_tokens] == prompt
    assert "".join(token.text for token in reply.prompt_tokens) == text
    assert [token.log_prob for token in single.prompt_tokens] == [None]
    assert (reply.ids, other.ids) == (plain.ids, generate(model, OTHER))
    assert plain.prompt_tokens == continued.prompt_tokens == ()


async def test_encoder_decoder_refuses_prompt_logprobs(tmp_path):
    async with serve(save_model(t5(), tmp_path)) as backend:
        assert "prompt_logprobs" not in (await backend.ready()).options
        with pytest.raises(UnsupportedOption, match=r"^prompt_logprobs"):
            await ask(backend, PROMPT, prompt_logprobs=True)


async def test_truncate_keeps_the_end_of_a_prompt_that_would_not_fit(folder, llama):
    async with serve(folder, max_context=32) as backend:
        reply = await ask(backend, PROMPT, truncate=10)
    assert (reply.ids, reply.details.prompt_tokens) == (generate(llama, PROMPT[-10:]), 10)


async def test_ignore_eos_goes_on_past_the_end_token(folder):
    async with serve(folder) as backend:
        assert (await ask(backend, PROMPT, logit_bias={EOS: 100})).ids == [EOS]
        assert (await ask(backend, PROMPT, logit_bias={EOS: 100}, ignore_eos=True)).ids == [EOS] * 12


async def test_bias_for_an_unknown_token_fails_that_request_alone(folder, llama):
    async with serve(folder) as backend:
        asks = ask(backend, PROMPT), ask(backend, PROMPT, logit_bias={1: 1, VOCABULARY: 1})
        good, bad = await asyncio.gather(*asks, return_exceptions=True)
    assert good.ids == generate(llama, PROMPT)
    assert (type(bad), str(bad)) == (InvalidRequest, "logit_bias: token ids must be from 0 to 399")


async def test_watermarked_reply_is_that_of_generate(folder, llama):
    async with serve(folder) as backend:
        reply = await ask(backend, PROMPT, watermark=True)
    assert reply.ids == generate(llama, PROMPT, watermarking_config=transformers.WatermarkingConfig())
    assert reply.ids != generate(llama, PROMPT)
