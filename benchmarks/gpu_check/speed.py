"""Times both paths beside transformers and the card's bandwidth, on Llama 3's shapes with random weights.

Speculation is off, as a random model repeats itself and would flatter it.
"""

import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models

from harness.engine import ask, serve
from worker.engine import devices

# Hidden size, MLP size, layers, heads, key-value heads, vocabulary.
SIZES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "1b": (2048, 8192, 16, 32, 8, 128256),
    "8b": (4096, 14336, 32, 32, 8, 128256),
}
ROUNDS = 3


class Load(NamedTuple):
    """Chats that start together. Their speed is all new tokens over the whole time, prompts included."""

    chats: int
    prompt_tokens: int
    new_tokens: int
    samples: bool = False

    def __str__(self) -> str:
        return f"{self.chats} x {self.prompt_tokens}+{self.new_tokens}{' top-p' if self.samples else ''}"

    def prompts(self) -> list[list[int]]:
        return [random.choices(range(3, 512), k=self.prompt_tokens) for _ in range(self.chats)]


LOADS = [Load(1, 128, 256), Load(64, 128, 256), Load(64, 128, 256, samples=True), Load(64, 1024, 256)]
SAMPLING = {"temperature": 0.8, "top_p": 0.95}

Run = Callable[[Load], Awaitable[int]]
"""Runs a load, and returns how many tokens it generated."""


def save_random_model(folder: str, size: str, device: torch.device) -> int:
    """Returns the bytes of weights that a step must read, which are all but the embeddings."""
    hidden, mlp, layers, heads, kv_heads, vocabulary = SIZES[size]
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=2048,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return 2 * model.num_parameters(exclude_embeddings=True)


def measure_bandwidth(device: torch.device) -> float:
    """Bytes a second that a large copy reads and writes."""
    source = torch.randint(
        255, (2**30 if device.type == "cuda" else 2**24,), dtype=torch.uint8, device=device
    )
    target, rates = source.clone(), []
    for _ in range(5):
        target[0].item()
        start = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        target[0].item()
        rates.append(40 * len(source) / (time.perf_counter() - start))
    return max(rates)


async def measure(name: str, run: Run, rounds: int = 1) -> list[float]:
    """Tokens a second under each load, after a short run of it to warm up."""
    rates = []
    for load in LOADS:
        await run(load._replace(new_tokens=min(2, load.new_tokens)))
        samples = []
        for _ in range(rounds):
            start = time.perf_counter()
            samples.append(await run(load) / (time.perf_counter() - start))
        rates.append(statistics.median(samples))
    print(f"{name:28}" + "".join(f"{rate:20,.0f}" for rate in rates), flush=True)
    return rates


async def measure_engine(name: str, folder: str, device: str, kernels: str, rounds: int) -> list[float]:
    settings = {"gpu_kernels": kernels, "speculation": "off", "native": "off"}
    concurrency = max(load.chats for load in LOADS)
    async with serve(
        folder, device=device, dtype="auto", concurrency=concurrency, settings=settings
    ) as backend:

        async def run(load: Load) -> int:
            options = {"max_new_tokens": load.new_tokens} | ({"seed": 1, **SAMPLING} if load.samples else {})
            replies = await asyncio.gather(*(ask(backend, prompt, **options) for prompt in load.prompts()))
            return sum(len(reply.tokens) for reply in replies)

        return await measure(name, run, rounds)


async def measure_transformers(folder: str, device: torch.device) -> list[float]:
    """For each load, the better of transformers' two ways to batch."""
    dtype = devices.best_dtype([device], torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map={"": device})

    def options(load: Load) -> dict[str, Any]:
        return {"do_sample": True, "top_k": 0, **SAMPLING} if load.samples else {"do_sample": False}

    async def padded(load: Load) -> int:
        ids = torch.tensor(load.prompts(), device=device)
        mask = torch.ones_like(ids)
        output = model.generate(ids, attention_mask=mask, max_new_tokens=load.new_tokens, **options(load))
        return output.cpu().numel() - ids.numel()

    # A manager's sampling is fixed, and starting one is slow. So there is one for each kind, kept running.
    managers: dict[bool, Any] = {}

    def stop_managers() -> None:
        while managers:
            _, manager = managers.popitem()
            manager.stop(block=True)
            model.destroy_cached_continuous_batching_manager()
        devices.free_memory(device)

    async def continuous(load: Load) -> int:
        if load.samples not in managers:
            stop_managers()
            pages = max(each.chats * -(-(each.prompt_tokens + each.new_tokens) // 256) for each in LOADS)
            managers[load.samples] = model.init_continuous_batching(
                transformers.GenerationConfig(eos_token_id=-1, **options(load)),
                transformers.ContinuousBatchingConfig(max_batch_tokens=2048, num_blocks=2 * pages),
            )
            managers[load.samples].start()
        manager = managers[load.samples]
        for prompt in load.prompts():
            manager.add_request(prompt, max_new_tokens=load.new_tokens)
        results = [manager.get_result(timeout=600) for _ in range(load.chats)]
        if failed := [result for result in results if result is None or result.error]:
            raise SystemExit(f"transformers failed: {failed[0] and failed[0].error}")
        return sum(len(result.generated_tokens) for result in results)

    rates = await measure("transformers, generate", padded)
    try:
        return list(map(max, rates, await measure("transformers, continuous", continuous)))
    finally:
        stop_managers()


async def compare(device: str, size: str) -> bool:
    """Prints the speeds. Returns whether the GPU path is faster than the portable path under every load."""
    random.seed(0)
    target = devices.choose_devices(device)[0]
    bandwidth = measure_bandwidth(target)
    print(f"\n{f'Tokens/s, {size}':28}" + "".join(f"{load!s:>20}" for load in LOADS))
    with tempfile.TemporaryDirectory() as folder:
        limit = bandwidth / save_random_model(folder, size, target)
        kernels = await measure_engine("GPU path", folder, device, "on", ROUNDS)
        devices.free_memory(target)
        portable = await measure_engine("Portable path", folder, device, "off", 1)
        devices.free_memory(target)
        peer = await measure_transformers(folder, target)
    for name, theirs in (("Against portable", portable), ("Against transformers", peer)):
        print(
            f"{name:28}"
            + "".join(f"{ours / other:19.1f}x" for ours, other in zip(kernels, theirs, strict=True))
        )
    print(
        f"The card copies {bandwidth / 1e9:,.0f} GB/s, which allows one chat {limit:,.0f} tokens/s. "
        f"The GPU path reaches {kernels[0] / limit:.0%} of that."
    )
    return all(ours > other for ours, other in zip(kernels, portable, strict=True))
