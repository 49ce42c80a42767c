"""The step: choose work, run the model, record the results. No threads and no I/O."""

from typing import Literal, NamedTuple, Protocol

import torch
from loguru import logger

from worker.backends.local import devices
from worker.backends.local.sampler import sample
from worker.backends.local.scheduler import Scheduler
from worker.backends.local.sequence import Chunk, Limits, Sequence
from worker.errors import BackendError, BackendOverloaded, FatalError


class Runner(Protocol):
    limits: Limits
    devices: frozenset[torch.device]

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        """Compute the chunks, and return a row of logits for each that yields a token, in order.

        If the limits allow several chunks or partial ones, a failed call must be safe to repeat.
        """
        ...

    def forget(self, sequence: Sequence) -> None:
        """Drop whatever is kept for the sequence besides its pages."""


class Generated(NamedTuple):
    token_id: int
    logprob: float
    finish_reason: Literal["length", "eos_token"] | None


Outcome = tuple[Sequence, Generated | BackendError]


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.limits)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Stop working on a sequence. Harmless if it has ended."""
        self.scheduler.remove(sequence)
        self.runner.forget(sequence)

    @torch.inference_mode()
    def step(self) -> list[Outcome]:
        """Advance the running sequences. Raises `FatalError` if a device can no longer be used."""
        chunks = self.scheduler.schedule()
        return self._run(chunks) if chunks else []

    def _run(self, chunks: list[Chunk]) -> list[Outcome]:
        due = [chunk.sequence for chunk in chunks if chunk.yields_token]
        try:
            logits = self.runner.forward(chunks)
            draws = sample(logits, due) if due else []
        except Exception as error:
            failure = self._diagnose(error)
        else:
            for chunk in chunks:
                self.scheduler.complete(chunk)
            return [self._record(sequence, draw) for sequence, draw in zip(due, draws, strict=True)]
        # Past the handler, the traceback no longer keeps the failed step's tensors alive.
        logits = torch.empty(0)
        return self._retry_in_halves(chunks, failure)

    def _record(self, sequence: Sequence, draw: tuple[int, float] | None) -> Outcome:
        if draw is None:
            self.remove(sequence)
            return sequence, BackendError("The model's output was not a number. Another --dtype may help.")
        token_id, logprob = draw
        sequence.tokens.append(token_id)
        if finish_reason := sequence.finish_reason:
            self.remove(sequence)
        return sequence, Generated(token_id, logprob, finish_reason)

    def _diagnose(self, error: Exception) -> BackendError:
        if devices.is_broken(error, self.runner.devices):
            raise FatalError(f"The device failed: {devices.first_line(error)}") from error
        if devices.is_out_of_memory(error):
            logger.warning("A step ran out of memory. If this recurs, lower --kv-memory or --concurrency.")
            return BackendOverloaded("The model ran out of memory.")
        logger.error("A step failed: {}: {}", type(error).__name__, devices.first_line(error))
        return BackendError(f"The model failed on this request ({type(error).__name__}).")

    def _retry_in_halves(self, chunks: list[Chunk], failure: BackendError) -> list[Outcome]:
        """Smaller steps need less memory, and single out the request that is at fault."""
        if len(chunks) > 1:
            half = len(chunks) // 2
            return self._run(chunks[:half]) + self._run(chunks[half:])
        sequence, start, end = chunks[0]
        if isinstance(failure, BackendOverloaded) and end - start > 1 and self.runner.limits.prefill_tokens:
            middle = (start + end) // 2
            # The first half yields no token, so any outcome of it is the sequence's failure.
            return self._run([Chunk(sequence, start, middle)]) or self._run([Chunk(sequence, middle, end)])
        self.remove(sequence)
        return [(sequence, failure)]
