"""Decoding speed with speculation against without. docs/performance.md has the figures.

Two engines answer the same requests, and whichever is behind takes the next step, so both meet the same
moments of a noisy machine. Only the steps that follow the prompts are timed.
"""

import argparse
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, cycle, islice

from benchmarks.speculation_prompts import PROMPTS
from worker.engine.engine import Engine
from worker.engine.loading import loader
from worker.engine.sequence import Sequence
from worker.interface import BackendOptions, GenerateStreamParameters
from worker.prompting.template import ChatTemplate
from worker.prompting.tokenizer import load_tokenizer
from worker.protocol import Message

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_CHATS = 16


@dataclass
class Contender:
    """An engine, and its totals for one race."""

    engine: Engine
    tokens: int = 0
    steps: int = 0
    seconds: float = 0

    def start(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.engine.scheduler.add(sequence)
        while not all(sequence.reply for sequence in sequences):
            self.engine.step()

    def step(self) -> None:
        began = time.perf_counter()
        self.tokens += len(self.engine.step())
        self.seconds += time.perf_counter() - began
        self.steps += 1


def race(
    engines: list[Engine], prompts: list[list[int]], ends: frozenset[int], new_tokens: int, *, sample: bool
) -> list[Contender]:
    """Has each engine answer the prompts together, until one of its replies ends."""

    def sequence(seed: int, prompt: list[int]) -> Sequence:
        options = GenerateStreamParameters(do_sample=sample, temperature=0.7, top_p=0.95, seed=seed)
        return Sequence(
            tokens=list(prompt),
            prompt_length=len(prompt),
            max_length=len(prompt) + new_tokens,
            parameters=options.normalized(),
            end_ids=ends,
        )

    contenders = [Contender(engine) for engine in engines]
    batches = [[sequence(*each) for each in enumerate(prompts)] for _ in contenders]
    entries = list(zip(contenders, batches, strict=True))
    for contender, batch in entries:
        contender.start(batch)
    while running := [entry for entry in entries if not any(each.finish_reason for each in entry[1])]:
        behind, _ = min(running, key=lambda entry: sum(len(each.tokens) for each in entry[1]))
        behind.step()
    for contender, batch in entries:
        for each in batch:
            contender.engine.remove(each)
    for on, off in zip(*batches, strict=True):
        if any(ours != theirs for ours, theirs in zip(on.tokens, off.tokens, strict=False)):
            print("Two replies differ. On the native path that is a fault; elsewhere it may be rounding.")
    return contenders


def report(name: str, races: list[list[Contender]]) -> None:
    """Prints a row of the table: the totals over the races, and the ratio in each."""
    on, off = zip(*races, strict=True)
    tokens, steps = sum(each.tokens for each in on), sum(each.steps for each in on)
    ratios = ", ".join(f"{_rate(ours) / _rate(theirs):.2f}" for ours, theirs in races)
    speeds = f"{_rate(*off):.1f} | {_rate(*on):.1f} | {_rate(*on) / _rate(*off):.2f}x"
    print(f"| {name} | {speeds} | {ratios} | {tokens / steps:.2f} |", flush=True)


def _rate(*contenders: Contender) -> float:
    return sum(each.tokens for each in contenders) / sum(each.seconds for each in contenders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--new-tokens", type=int, default=256, help="open chat gets half, and 16 chats a quarter"
    )
    arguments = parser.parse_args()

    template = ChatTemplate(load_tokenizer(arguments.model))
    prompts = {
        kind: [template.encode_chat(template.text([Message(role="user", content=text)])) for text in texts]
        for kind, texts in PROMPTS.items()
    }
    with ExitStack() as stack:
        engines = []
        for switch in ("on", "off"):
            options = BackendOptions(
                model=arguments.model,
                device=arguments.device,
                threads=arguments.threads,
                max_context=512,
                concurrency=_CHATS,
                settings={"speculation": switch},
            )
            engine, model = loader.load(options)
            engines.append(engine)
            if model.grammars is not None:
                stack.enter_context(closing(model.grammars))

        print("| Replies | Tokens/s, off | Tokens/s, on | On against off | By prompt | Tokens a step, on |")
        print("|---|--:|--:|--:|---|--:|")
        ends = model.vocabulary.end_ids
        for kind, group in prompts.items():
            # A small model's greedy chat falls into loops, which would flatter speculation.
            is_chat = kind == "open chat"
            length = arguments.new_tokens // 2 if is_chat else arguments.new_tokens
            report(f"1 chat, {kind}", [race(engines, [each], ends, length, sample=is_chat) for each in group])
        mixed = list(islice(cycle(chain(*prompts.values())), _CHATS))
        together = race(engines, mixed, frozenset(), arguments.new_tokens // 4, sample=True)
        report(f"{_CHATS} chats of all kinds", [together])


if __name__ == "__main__":
    main()
