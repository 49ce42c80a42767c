"""The engine's step: choose work, run the model, record the results."""

from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from typing import Literal, NamedTuple

import torch
from loguru import logger

from worker.engine import devices
from worker.engine.batch import Batch
from worker.engine.runners.base import ModelRunner
from worker.engine.sampling.sampler import Draw, score
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Chunk, Sequence
from worker.errors import BackendError, BackendOverloaded, ChatWorkerError, InvalidRequest

# Seconds that a step waits for a grammar's mask. A sequence whose mask takes longer sits the step out.
_MASK_PATIENCE = 0.005


class Generated(NamedTuple):
    """A sequence's next token, and why the sequence ends with it, if it does."""

    draw: Draw
    finish_reason: Literal["length", "eos_token"] | None


StepResult = tuple[Sequence, Generated | ChatWorkerError]


class Engine:
    """Generates tokens for many sequences at once, a step at a time. For one thread only."""

    def __init__(self, runner: ModelRunner, *, share_prefixes: bool = True) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.limits, share_prefixes=share_prefixes)

    def remove(self, sequence: Sequence) -> None:
        """Stop working on a sequence. Harmless if it has ended."""
        self.scheduler.remove(sequence)
        self.runner.forget(sequence)
        if sequence.constraint is not None:
            sequence.constraint.close()

    @torch.inference_mode()
    def step(self, launched: Callable[[], None] = lambda: None) -> list[StepResult]:
        """Advances the running sequences. Raises `FatalError` if a device can no longer be used.

        `launched` is called after each forward pass has been launched, before anything waits for its
        logits, so its work overlaps with a GPU's. A step may have no forward pass, or several.
        """
        failures = self._receive_masks()
        if chunks := self.scheduler.schedule():
            return failures + self._run(chunks, launched)
        if late := [each.constraint.fileno() for each in self.scheduler.running if each.constraint]:
            # Only briefly, as a new request or a cancel may be waiting for the next step.
            wait(late, _MASK_PATIENCE)
        return failures

    def _receive_masks(self) -> list[StepResult]:
        """Takes the masks that have come. Returns the failures of the grammars that cannot go on."""
        failures: list[StepResult] = []
        for sequence in list(self.scheduler.running):
            try:
                if sequence.constraint is not None:
                    sequence.constraint.receive(_MASK_PATIENCE)
            except InvalidRequest as error:
                self.remove(sequence)
                failures.append((sequence, error))
        return failures

    def _run(self, chunks: list[Chunk], launched: Callable[[], None]) -> list[StepResult]:
        batch = Batch(chunks)
        due = [chunk.sequence for chunk in batch.chunks if chunk.yields_token]
        try:
            draws = self._compute(batch, due, launched)
        except Exception as error:
            failure = self._diagnose(error)
        else:
            for chunk in chunks:
                self.scheduler.complete(chunk)
            return [self._record(sequence, draw) for sequence, draw in zip(due, draws, strict=True)]
        # Past the handler, the traceback no longer keeps the failed step's tensors alive.
        return self._retry_in_halves(chunks, failure, partial(self._run, launched=launched))

    def _compute(self, batch: Batch, due: list[Sequence], launched: Callable[[], None]) -> list[Draw | None]:
        logits, chunks = self.runner.forward(batch), batch.chunks
        launched()
        if any(chunk.scored_tokens for chunk in chunks):
            parts = zip(chunks, logits.split([chunk.outputs for chunk in chunks]), strict=True)
            logits = torch.cat([_score_prompt(chunk, rows) for chunk, rows in parts])
        return self.runner.sample(logits, due) if due else []

    def _record(self, sequence: Sequence, draw: Draw | None) -> StepResult:
        if draw is None:
            self.scheduler.pool.withdraw(sequence)
            self.remove(sequence)
            return sequence, BackendError("The model's output was not a number. Another --dtype may help.")
        sequence.tokens.append(draw.token_id)
        if finish_reason := sequence.finish_reason:
            self.remove(sequence)
        elif sequence.constraint is not None:
            sequence.constraint.advance(draw.token_id)
        return sequence, Generated(draw, finish_reason)

    def _diagnose(self, error: Exception) -> BackendError:
        devices.raise_if_broken(error, self.runner.devices)
        if devices.is_out_of_memory(error):
            logger.warning("A step ran out of memory. If this recurs, lower --kv-memory or --concurrency.")
            return BackendOverloaded("The model ran out of memory.")
        logger.error("A step failed: {}: {}", type(error).__name__, devices.first_line(error))
        return BackendError(f"The model failed on this request ({type(error).__name__}).")

    def _retry_in_halves(
        self, chunks: list[Chunk], failure: BackendError, run: Callable[[list[Chunk]], list[StepResult]]
    ) -> list[StepResult]:
        """Runs a failed step again in halves, which need less memory and single out a request at fault."""
        if len(chunks) > 1:
            half = len(chunks) // 2
            return run(chunks[:half]) + run(chunks[half:])
        sequence, start, end = chunks[0]
        if isinstance(failure, BackendOverloaded) and end - start > 1 and self.runner.limits.prefill_tokens:
            middle = (start + end) // 2
            # The first half yields no token, so any outcome of it is the sequence's failure.
            return run([Chunk(sequence, start, middle)]) or run([Chunk(sequence, middle, end)])
        self.remove(sequence)
        return [(sequence, failure)]


def _score_prompt(chunk: Chunk, logits: torch.Tensor) -> torch.Tensor:
    """Use up the rows that predict a token of the prompt. Returns the row to draw from, if any."""
    sequence, count = chunk.sequence, chunk.scored_tokens
    if count and sequence.prompt_logprobs is not None:
        known = len(sequence.prompt_logprobs)
        sequence.prompt_logprobs += score(logits[:count], sequence.tokens[known : known + count])
    return logits[count:]
