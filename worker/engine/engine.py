"""The engine's step: choose work, run the model, record the results."""

from collections.abc import Callable
from functools import partial
from itertools import count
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

    def __init__(self, runner: ModelRunner, *, share_prefixes: bool = True, speculate: bool = False) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.limits, share_prefixes=share_prefixes, speculate=speculate)
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        """How many of `drafted_tokens` saved their sequence a step."""

    def remove(self, sequence: Sequence) -> None:
        """Stop working on a sequence. Harmless if it has ended."""
        self.scheduler.remove(sequence)
        self.runner.forget(sequence)
        if sequence.constraint is not None:
            sequence.constraint.close()

    @torch.inference_mode()
    def step(self, launched: Callable[[], None] = lambda: None) -> list[StepResult]:
        """Advances the running sequences. Raises `FatalError` if a device can no longer be used.

        A sequence has one result for each token that it gains, in order.
        `launched` is called after each forward pass has been launched, before anything waits for its
        logits, so its work overlaps with a GPU's. A step may have no forward pass, or several.
        """
        failures = self._receive_masks(list(self.scheduler.running))
        if chunks := self.scheduler.schedule():
            return failures + self._run(chunks, launched)
        if late := self.scheduler.running:
            # Each awaits a mask or an image. Only briefly, as a new request or a cancel may be waiting too.
            wait([each.constraint.fileno() for each in late if each.constraint], _MASK_PATIENCE)
        return failures

    def _receive_masks(self, sequences: list[Sequence]) -> list[StepResult]:
        """Takes the masks that have come. Returns the failures of the grammars that cannot go on."""
        failures: list[StepResult] = []
        for sequence in sequences:
            try:
                if sequence.constraint is not None:
                    sequence.constraint.receive(_MASK_PATIENCE)
            except InvalidRequest as error:
                self.remove(sequence)
                failures.append((sequence, error))
        return failures

    def _run(self, chunks: list[Chunk], launched: Callable[[], None]) -> list[StepResult]:
        try:
            logits, rows, draws = self._compute(Batch(chunks), launched)
        except Exception as error:
            failure = self._diagnose(error)
        else:
            drafts = {chunk.sequence: chunk.draft for chunk in chunks if chunk.draft}
            for chunk in chunks:
                self.scheduler.complete(chunk)
            results = [self._record(sequence, draw) for sequence, draw in zip(rows, draws, strict=True)]
            return results + self._verify(drafts, logits, rows, results)
        # Past the handler, the traceback no longer keeps the failed step's tensors alive.
        return self._retry_in_halves(chunks, failure, partial(self._run, launched=launched))

    def _compute(
        self, batch: Batch, launched: Callable[[], None]
    ) -> tuple[torch.Tensor, dict[Sequence, int], list[Draw | None]]:
        """The batch's logits, the row of each sequence that is due a token, and the draws from those rows."""
        logits = self.runner.forward(batch)
        launched()
        rows, first = {}, 0
        for chunk in batch.chunks:
            outputs, scored = chunk.outputs, chunk.scored_tokens
            if scored:
                _score_prompt(chunk.sequence, logits[first : first + scored])
            if chunk.yields_token:
                rows[chunk.sequence] = first + scored
            first += outputs
        return logits, rows, self._sample(logits, rows)

    def _sample(self, logits: torch.Tensor, rows: dict[Sequence, int]) -> list[Draw | None]:
        if not rows:
            return []
        if len(rows) < len(logits):
            logits = logits.index_select(0, devices.upload(list(rows.values()), logits.device))
        return self.runner.sample(logits, list(rows))

    def _verify(
        self,
        drafts: dict[Sequence, list[int]],
        logits: torch.Tensor,
        rows: dict[Sequence, int],
        latest: list[StepResult],
    ) -> list[StepResult]:
        """Goes on drawing, in rounds, for the sequences whose draws have matched their drafts so far.

        Each round is what a step without drafts would do, except that its logits are there already. So a
        sequence may leave after any round, as it does when its grammar is slow.
        """
        self.drafted_tokens += sum(map(len, drafts.values()))
        results: list[StepResult] = []
        for offset in count():
            matched = [
                sequence
                for sequence, result in latest
                if _goes_on_with(result, drafts.get(sequence, [])[offset : offset + 1])
            ]
            results += self._receive_masks(matched)
            due = {sequence: rows[sequence] + offset + 1 for sequence in matched if not sequence.awaits_mask}
            if not due:
                break
            try:
                draws = self._sample(logits, due)
            except Exception as error:
                self._diagnose(error)  # If the fault lasts, the next step finds the request that causes it.
                break
            self.accepted_tokens += len(due)
            for sequence in due:
                self.scheduler.complete(Chunk(sequence, sequence.computed, sequence.computed + 1))
            latest = [self._record(sequence, draw) for sequence, draw in zip(due, draws, strict=True)]
            results += latest
        return results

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

    def _diagnose(self, error: Exception) -> ChatWorkerError:
        if isinstance(error, InvalidRequest):  # An image is decoded only when a step needs it.
            return error.with_traceback(None)
        devices.raise_if_broken(error, self.runner.devices)
        if devices.is_out_of_memory(error):
            logger.warning("A step ran out of memory. If this recurs, lower --kv-memory or --concurrency.")
            return BackendOverloaded("The model ran out of memory.")
        logger.error("A step failed: {}: {}", type(error).__name__, devices.first_line(error))
        return BackendError(f"The model failed on this request ({type(error).__name__}).")

    def _retry_in_halves(
        self, chunks: list[Chunk], failure: ChatWorkerError, run: Callable[[list[Chunk]], list[StepResult]]
    ) -> list[StepResult]:
        """Runs a failed step again in halves, which need less memory and single out a request at fault."""
        if len(chunks) > 1:
            half = len(chunks) // 2
            return run(chunks[:half]) + run(chunks[half:])
        sequence, start, end = chunks[0]
        if chunks[0].draft:
            return run([Chunk(sequence, start, len(sequence.tokens))])
        middle = sequence.chunk_end((start + end) // 2)
        if (
            isinstance(failure, BackendOverloaded)
            and start < middle < end
            and self.runner.limits.prefill_tokens
        ):
            # The first half yields no token, so any outcome of it is the sequence's failure.
            return run([Chunk(sequence, start, middle)]) or run([Chunk(sequence, middle, end)])
        self.remove(sequence)
        return [(sequence, failure)]


def _goes_on_with(result: Generated | ChatWorkerError, guess: list[int]) -> bool:
    """Whether the result is the guessed token, and the reply does not end with it."""
    return isinstance(result, Generated) and not result.finish_reason and [result.draw.token_id] == guess


def _score_prompt(sequence: Sequence, logits: torch.Tensor) -> None:
    """Records the log-probabilities of the prompt's next tokens, one for each row."""
    if sequence.prompt_logprobs is not None:
        known = len(sequence.prompt_logprobs)
        sequence.prompt_logprobs += score(logits, sequence.tokens[known : known + len(logits)])
