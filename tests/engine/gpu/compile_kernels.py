"""Compiles, with no GPU, every kernel that the GPU path launches for some models, and prints what it built.

Triton is given a driver that names a target, and each launch stops after compiling. So the variants are those
that the real launches would ask for. It needs a process of its own, without `TRITON_INTERPRET`.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from harness.architectures import tiny
from harness.engine import sequence
from worker.engine import cache
from worker.engine.batch import Batch
from worker.engine.gpu.runner import GpuRunner
from worker.engine.sequence import Chunk

# Each feature, each head size of real models and each dtype comes up at least once.
MODELS = [
    ("LlamaForCausalLM", torch.bfloat16, {"head_dim": 128}),
    ("Qwen3ForCausalLM", torch.float16, {"head_dim": 64}),
    ("GptOssForCausalLM", torch.bfloat16, {"head_dim": 64, "num_attention_heads": 16}),
    ("Gemma2ForCausalLM", torch.bfloat16, {"head_dim": 256}),
    ("Gemma4ForCausalLM", torch.bfloat16, {"head_dim": 128, "global_head_dim": 512}),
    ("Phi3ForCausalLM", torch.float32, {"head_dim": 96}),
]


class Driver:
    capability = 0

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def main():
    driver, built, launch = Driver(), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, *arguments, warmup, **options):
        for driver.capability in map(int, sys.argv[1:]):
            binary = launch(kernel, *arguments, warmup=True, **options)
            assert binary.asm["cubin"]
            built[binary.hash] = [binary.name, driver.capability, binary.metadata.shared]
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.dtype == torch.int64 and argument.dim() == 2:
                argument.zero_()  # The drawn ids, which are used as indices.

    triton.JITFunction.run = compile_only
    late = 0
    for architecture, dtype, sizes in MODELS:
        runner = GpuRunner(tiny(architecture, **sizes).to(dtype), budget=cache.Budget(512, concurrency=4))
        at_start = len(built)
        for spans in ([(0, 1)], [(15, 16), (0, 16), (7, 40)], [(0, 300)], [(0, 17)] * 3 + [(4, 5)]):
            step(runner, spans)
        late += len(built) - at_start
    print(json.dumps({"built": list(built.values()), "late": late}))


def step(runner, spans):
    chunks = [Chunk(sequence([5] * end, seed=1), start, end) for start, end in spans]
    for chunk in chunks:
        chunk.sequence.pages = list(range(-(-chunk.end // 16)))
    runner.sample(runner.forward(Batch(chunks)), [chunk.sequence for chunk in chunks])


if __name__ == "__main__":
    with torch.inference_mode():
        main()
