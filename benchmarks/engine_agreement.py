"""How often the native kernel's top token is that of float32 transformers, on real text."""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

from harness import kernels
from harness.models import SMOLLM
from worker.engine.runners.native import build
from worker.prompting.tokenizer import load_tokenizer


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--kernel", action="append", choices=build.INSTRUCTION_SETS, help="default: all")
    arguments = parser.parse_args()

    # Python's language reference, which every installation has.
    text = " ".join(topics["specialnames"].split())
    prompt = load_tokenizer(arguments.model).encode(text)[: arguments.tokens]
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    theirs = model(torch.tensor([prompt])).logits[0].argmax(-1)
    for name in arguments.kernel or build.INSTRUCTION_SETS:
        for int8 in (False, True):
            runner = kernels.make_runner(model, kernels.load(name), int8=int8, context=len(prompt))
            equal = (kernels.logits_of(runner, [prompt], [256])[0].argmax(-1) == theirs).float()
            print(
                f"{name}{'' if kernels.has(name) else ' (emulated)'} {'int8' if int8 else 'bf16'}: "
                f"{equal.mean():.1%} of {len(prompt)} positions, "
                f"{equal.chunk(4)[-1].mean():.1%} of the last quarter",
                flush=True,
            )


if __name__ == "__main__":
    main()
