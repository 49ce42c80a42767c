"""Compares the GPU path with the portable path in 16 bits, for the tests and for `make gpu-check`."""

import asyncio
import copy
import statistics
from typing import NamedTuple

import torch

from harness.architectures import tiny
from harness.engine import ask, engine_of, random_prompts, serve
from harness.tiny_models import save_model
from worker.engine import devices

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Where the kernels run: on the GPU, or else in Triton's interpreter."""
# Heads of the size that real models have, so that the kernels are those that serve.
REAL_HEADS = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 256}
PROMPT_LENGTHS, NEW_TOKENS = ((1, 15, 16, 17, 100, 300, 450), 24) if DEVICE == "cuda" else ((20,), 2)


class Errors(NamedTuple):
    """Mean errors of log-probabilities in 16 bits, against transformers in float32."""

    transformers: float
    portable: float
    kernels: float
    path: str
    """Which parts of the GPU path ran."""

    def accepts(self, error):
        """Rounding costs every path about what it costs transformers. A mistake costs many times more."""
        return error <= 2 * self.transformers + 0.005


def path_of(runner):
    if not hasattr(runner, "decode_steps"):
        return "not used"
    parts = {"kernels": True, "fused": runner.is_fused, "graphs": runner.decode_steps.graphs}
    return ", ".join(part for part, is_used in parts.items() if is_used)


async def compare_paths(architecture, device, folder):
    target = devices.choose_devices(device)[0]
    # Triton's interpreter cannot compute in bfloat16.
    dtype = "float16" if target.type == "cpu" else "bfloat16"
    exact = tiny(architecture, **REAL_HEADS)
    # Only this implementation applies soft caps and sinks.
    exact.set_attn_implementation("eager")
    save_model(exact, folder)
    exact.to(target)
    rounded = copy.deepcopy(exact)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.to(devices.DTYPES[dtype])

    prompts = random_prompts(*PROMPT_LENGTHS)
    ours, theirs = [], []
    for kernels in ("off", "on"):
        settings = {"gpu_kernels": kernels, "native": "off", "prefill_tokens": "200"}
        async with serve(folder, device=device, dtype=dtype, settings=settings) as backend:
            # Sampled, as the likeliest token's probability says little about the others.
            asks = (
                ask(backend, prompt, seed=1, max_new_tokens=NEW_TOKENS, ignore_eos=True) for prompt in prompts
            )
            replies = await asyncio.gather(*asks)
            path = path_of(engine_of(backend).runner)
        errors = []
        for prompt, reply in zip(prompts, replies, strict=True):
            expected = _logprobs(exact, prompt, reply.ids)
            errors += (torch.tensor([token.logprob for token in reply.tokens]) - expected).abs().tolist()
            theirs += (_logprobs(rounded, prompt, reply.ids) - expected).abs().tolist()
        ours.append(statistics.fmean(errors))
    return Errors(statistics.fmean(theirs), *ours, path)


@torch.inference_mode()
def _logprobs(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(reply)), reply].cpu()
