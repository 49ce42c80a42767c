"""The engine and its peers, behind one way of asking: `tokens(prompt, count, seed)` streams a reply."""

import asyncio
import json
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

from harness import processes
from harness.gguf_model import write_gguf
from harness.redis_servers import free_port
from harness.waiting import until
from worker import Client
from worker.protocol import TokenResponse

CONCURRENCY = 16
SAMPLING = {"temperature": 0.8, "top_p": 0.95}


class Prompt(NamedTuple):
    text: str
    ids: list[int]


class Contender(NamedTuple):
    tokens: Callable[[Prompt, int, int | None], AsyncIterator[None]]
    """Yields as each token arrives. Without a seed it is greedy."""
    process: psutil.Process | None = None

    def memory(self) -> float | None:
        """The resident MiB of its process and that one's children, or `None` if it runs in ours."""
        if self.process is None:
            return None
        return sum(each.memory_info().rss for each in [self.process, *self.process.children(True)]) / 2**20


@asynccontextmanager
async def worker(
    redis_url: str, name: str, model: str, threads: int, *, says: str, native: str = "auto", **flags: Any
) -> AsyncIterator[Contender]:
    """A `chat-worker run` process, asked through the queue. `says` is the path that its log must name."""
    settings = {"model": model, "served_name": name, "threads": threads, "concurrency": CONCURRENCY}
    # Replies to random words fall into loops, which speculation would race through, and no peer speculates.
    settings["backend_option"] = [f"native={native}", "speculation=off"]
    async with (
        processes.worker(coordinator=redis_url, device="cpu", **settings, **flags) as process,
        Client(redis_url) as client,
    ):
        if says not in process.log:
            raise SystemExit(f"The {name} worker is not on the path to be measured:\n{process.log}")

        async def tokens(prompt: Prompt, count: int, seed: int | None) -> AsyncIterator[None]:
            options = {"do_sample": False} if seed is None else {"seed": seed, **SAMPLING}
            reply = await client.submit(
                prompt.text, model=name, max_new_tokens=count, ignore_eos=True, **options
            )
            async for event in reply:
                if isinstance(event, TokenResponse) and event.generated:
                    yield
            if (usage := (await reply.result()).usage).prompt_tokens != len(prompt.ids):
                raise SystemExit(f"The worker read {usage.prompt_tokens} tokens, not {len(prompt.ids)}.")

        yield Contender(tokens, psutil.Process(process.pid))


def _gguf(program: str, model: str, precision: str, folder: Path) -> Path:
    """The model's weights for llama.cpp. The `llama-quantize` beside `program` makes all but BF16."""
    weights = write_gguf(model, folder / "BF16.gguf")
    if precision == "BF16":
        return weights
    quantize = Path(shutil.which(program) or program).with_name("llama-quantize")
    if not quantize.exists():
        raise SystemExit(f"{precision} needs {quantize}. Build it too.")
    quantized = folder / f"{precision}.gguf"
    subprocess.run([quantize, weights, quantized, precision], check=True, capture_output=True)
    return quantized


@asynccontextmanager
async def llama_server(
    program: str, model: str, precision: str, threads: int, slots: int, context: int
) -> AsyncIterator[Contender]:
    with tempfile.TemporaryDirectory() as folder:
        weights, port = _gguf(program, model, precision, Path(folder)), free_port()
        flags = f"--host 127.0.0.1 --port {port} --offline --no-webui --cache-ram 0 -ub 128"
        sizes = f"-t {threads} -np {slots} -c {slots * context}"
        server = await asyncio.create_subprocess_exec(
            program,
            "-m",
            weights,
            *flags.split(),
            *sizes.split(),
            stderr=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:

                async def is_up() -> bool:
                    if server.returncode is not None:
                        raise SystemExit(f"llama-server exited with {server.returncode}.")
                    with suppress(aiohttp.ClientError):
                        async with session.get("/health") as response:
                            return response.ok
                    return False

                async def tokens(prompt: Prompt, count: int, seed: int | None) -> AsyncIterator[None]:
                    options = (
                        {"temperature": 0}
                        if seed is None
                        else {"seed": seed, "top_k": 0, "min_p": 0, **SAMPLING}
                    )
                    body = {"prompt": prompt.ids, "n_predict": count, "ignore_eos": True, "stream": True}
                    seen = 0
                    async with session.post(
                        "/completion", json=body | options, raise_for_status=True
                    ) as response:
                        async for line in response.content:
                            # One event can stand for the several tokens of a character.
                            while (
                                line.startswith(b"data:") and seen < json.loads(line[5:])["tokens_predicted"]
                            ):
                                seen += 1
                                yield

                await until(is_up)
                yield Contender(tokens, psutil.Process(server.pid))
        finally:
            with suppress(ProcessLookupError):
                server.kill()
            await server.wait()


def _load(model: str, threads: int) -> Any:
    """In the dtype that is faster on this CPU, which is also the portable path's choice."""
    import torch
    import transformers

    from worker.engine.devices import best_dtype

    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    dtype = best_dtype([torch.device("cpu")], torch.bfloat16)
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


@asynccontextmanager
async def generate(model: str, threads: int) -> AsyncIterator[Contender]:
    """transformers' `generate`, one request at a time, in this process. Greedy, and not streamed."""
    import torch

    def run(prompt: Prompt, count: int) -> int:
        ids = torch.tensor([prompt.ids])
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        output = loaded.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return output.shape[1] - ids.shape[1]

    with ThreadPoolExecutor(1) as thread:
        loaded = await asyncio.wrap_future(thread.submit(_load, model, threads))

        async def tokens(prompt: Prompt, count: int, seed: int | None) -> AsyncIterator[None]:
            for _ in range(await asyncio.wrap_future(thread.submit(run, prompt, count))):
                yield

        yield Contender(tokens)


@asynccontextmanager
async def continuous_batching(model: str, threads: int) -> AsyncIterator[Contender]:
    """transformers' own batching loop, in this process. Greedy."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    # On a thread that ends: while two threads have OpenMP teams, both sleep where they would spin.
    with ThreadPoolExecutor(1) as thread:
        loaded = await asyncio.wrap_future(thread.submit(_load, model, threads))
    with loaded.continuous_batching_context_manager(
        GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(max_batch_tokens=256, num_blocks=2 * CONCURRENCY),
    ) as manager:

        async def tokens(prompt: Prompt, count: int, seed: int | None) -> AsyncIterator[None]:
            outputs: asyncio.Queue[Any] = asyncio.Queue()
            name, seen = str(id(outputs)) + str(hash(prompt.text)), 0
            manager.register_result_handler(name, outputs.put_nowait)
            manager.add_request(prompt.ids, name, max_new_tokens=count, streaming=True)
            while seen < count:
                output = await outputs.get()
                if output.error:
                    raise SystemExit(f"transformers failed: {output.error}")
                while seen < len(output.generated_tokens):
                    seen += 1
                    yield

        yield Contender(tokens)
