"""The plain path reads a long prompt in parts, where that gives the same result."""

import pytest
import torch

from harness.engine import ask, engine_of, generate, random_prompts, serve
from harness.tiny_models import make_model, save_model

(PROMPT,) = random_prompts(50)
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"], "head_dim": None}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}}


@pytest.mark.parametrize(
    ("architecture", "changes", "passes"),
    [
        ("BloomForCausalLM", {}, [16, 16, 16, 2]),
        ("Cohere2ForCausalLM", WINDOWS, [16, 16, 16, 2]),
        ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}, [50]),
        ("LlamaForCausalLM", DYNAMIC_ROPE, [50]),
    ],
    ids=["alibi", "windows", "hybrid", "dynamic-rope"],
)
async def test_prompt_is_read_in_parts_if_the_model_allows(architecture, changes, passes, tmp_path):
    model, lengths = make_model(architecture, **changes), []
    async with serve(save_model(model, tmp_path), settings={"prefill_tokens": "16"}) as backend:
        embeddings = engine_of(backend).runner._model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, arguments: lengths.append(arguments[0].shape[1]))
        reply = await ask(backend, PROMPT)
        assert lengths == passes + [1] * (len(reply.ids) - 1)
        scored = await ask(backend, PROMPT, prompt_logprobs=True)

    assert reply.ids == scored.ids == generate(model, PROMPT)
    text = PROMPT + reply.ids
    logits = model(torch.tensor([text])).logits[0, :-1]
    expected = logits.log_softmax(-1)[range(len(logits)), text[1:]].tolist()
    logprobs = [token.log_prob for token in scored.prompt_tokens[1:]]
    logprobs += [token.logprob for token in reply.tokens]
    assert logprobs == pytest.approx(expected, abs=1e-3)


async def test_model_that_makes_its_own_mask_reads_its_prompt_whole(tmp_path):
    model = make_model("CpmAntForCausalLM", dim_head=8, dim_ff=32)
    async with serve(save_model(model, tmp_path), settings={"prefill_tokens": "16"}) as backend:
        assert (await ask(backend, PROMPT)).ids == generate(model, PROMPT)
