"""Checks the engine on your device: parity with `generate`, then speed against it.

The models have random weights, so nothing is downloaded. Exits non-zero if parity fails.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from typing import Any

import torch
import transformers
from loguru import logger
from tokenizers import Tokenizer, models

from worker.backends.base import BackendOptions
from worker.backends.local import LocalBackend
from worker.engine import devices
from worker.errors import ConfigError
from worker.interface import GenerateStreamParameters, GenerateStreamRequest, Token

CHATS, PROMPT_TOKENS, NEW_TOKENS = 16, 128, 64
TOLERANCE = 2e-3
FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma", "gpt_neox")
# Hidden size, MLP size, layers, heads, key-value heads, vocabulary.
SIZES = {
    "tiny": (64, 128, 4, 4, 2, 512),
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1b": (2048, 8192, 16, 32, 8, 49152),
    "7b": (4096, 14336, 32, 32, 8, 32000),
}


def save_random_model(folder: str, family: str, size: str, dtype: torch.dtype, **changes: Any) -> None:
    hidden, mlp, layers, heads, kv_heads, vocabulary = SIZES[size]
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=hidden // heads,
        vocab_size=vocabulary,
        max_position_embeddings=2048,
        eos_token_id=None,
        **changes,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def load_peer(folder: str, device: str, dtype: torch.dtype) -> Any:
    targets = devices.choose_devices(device)
    placement = "balanced" if len(targets) > 1 else {"": targets[0]}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=placement)


def generate(model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


async def ask(backend: LocalBackend, prompt: list[int], count: int, **options: Any) -> list[Token]:
    parameters = GenerateStreamParameters(max_new_tokens=count, do_sample="seed" in options, **options)
    stream = backend.stream(GenerateStreamRequest(inputs=prompt, parameters=parameters))
    return [response.token async for response in stream if response.token is not None]


def random_prompts(lengths: list[int]) -> list[list[int]]:
    return [random.choices(range(3, 512), k=length) for length in lengths]


async def check_parity(family: str, device: str) -> bool:
    prompts = random_prompts([1, 15, 16, 17, 100, 700])
    sampling = {"seed": 1, "temperature": 0.8, "top_k": 100, "top_p": 0.9, "repetition_penalty": 1.2}
    with tempfile.TemporaryDirectory() as folder:
        window = {"sliding_window": 40} if family == "mistral" else {}
        save_random_model(folder, family, "tiny", torch.float32, initializer_range=0.2, **window)
        peer = load_peer(folder, device, torch.float32)
        async with LocalBackend(BackendOptions(model=folder, device=device, dtype="float32")) as backend:
            replies = await asyncio.gather(*(ask(backend, prompt, 16) for prompt in prompts))
            batched = await asyncio.gather(*(ask(backend, prompt, 16, **sampling) for prompt in prompts))
            alone = await ask(backend, prompts[1], 16, **sampling)

    equal, error = 0, 0.0
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = [token.id for token in reply]
        equal += ids == generate(peer, prompt, 16)
        with torch.inference_mode():
            logits = peer(torch.tensor([prompt + ids], device=peer.device)).logits[0, len(prompt) - 1 : -1]
        theirs = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
        error = max(error, *(abs(token.logprob - value) for token, value in zip(reply, theirs, strict=True)))
    repeats = [token.id for token in alone] == [token.id for token in batched[1]]
    passed = equal == len(prompts) and error < TOLERANCE and repeats
    print(
        f"{'ok  ' if passed else 'FAIL'} {family:9}{equal} of {len(prompts)} greedy replies equal, "
        f"log-probabilities within {error:.0e}, a seeded reply {'repeats' if repeats else 'differs'}"
    )
    return passed


async def measure_speed(size: str, device: str) -> None:
    dtype = devices.best_dtype(devices.choose_devices(device), torch.bfloat16)
    lengths = [PROMPT_TOKENS] * CHATS
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder, "llama", size, torch.bfloat16)
        peer = load_peer(folder, device, dtype)
        generate(peer, [3] * PROMPT_TOKENS, 4)
        start = time.perf_counter()
        theirs = len(generate(peer, [4] * PROMPT_TOKENS, NEW_TOKENS)) / (time.perf_counter() - start)
        print(f"generate, one at a time: {theirs:7.1f} tokens/s ({size}, {dtype})")
        del peer

        async with LocalBackend(BackendOptions(model=folder, device=device, concurrency=CHATS)) as backend:
            await asyncio.gather(*(ask(backend, prompt, 4) for prompt in random_prompts(lengths[:4])))
            for chats in (1, CHATS):
                start = time.perf_counter()
                asks = (ask(backend, prompt, NEW_TOKENS) for prompt in random_prompts(lengths[:chats]))
                ours = sum(map(len, await asyncio.gather(*asks))) / (time.perf_counter() - start)
                print(f"engine, {chats:2} at a time:    {ours:7.1f} tokens/s ({ours / theirs:.1f}x)")


async def check(device: str, size: str | None) -> bool:
    targets = devices.choose_devices(device)
    print(f"torch {torch.__version__} on {', '.join(map(str, targets))}")
    results = [await check_parity(family, device) for family in FAMILIES]
    await measure_speed(size or ("135m" if targets[0].type == "cpu" else "1b"), device)
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", choices=SIZES, help="of the timed model (default: 1b, or 135m on a CPU)")
    arguments = parser.parse_args()
    random.seed(0)
    logger.disable("worker")
    transformers.logging.disable_progress_bar()
    if arguments.device == "auto" and devices.choose_devices("auto")[0].type == "cpu":
        sys.exit("torch sees no GPU. Pass --device cpu to check the CPU instead.")
    try:
        sys.exit(0 if asyncio.run(check(arguments.device, arguments.size)) else 1)
    except ConfigError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
