"""Chooses the work of each step."""

from collections import deque

from worker.engine.pages import PagePool
from worker.engine.sequence import Chunk, RunnerLimits, Sequence


class Scheduler:
    """Decides which sequences run, and which of their tokens each step computes.

    Sequences are admitted in order of arrival. When pages run out, the newest sequence gives its own up
    and is recomputed later. Any one sequence fits the cache, so the oldest always advances.
    """

    def __init__(self, limits: RunnerLimits, *, share_prefixes: bool = True) -> None:
        self._limits = limits
        self._share_prefixes = share_prefixes
        self.pool = PagePool(limits.pages, limits.page_size)
        # Both are in order of arrival, and everything running arrived before everything waiting.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self.prompt_tokens = 0
        self.reused_tokens = 0
        """How many of `prompt_tokens` were found in the cache."""

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self._limits.cache_tokens:
            raise ValueError("the sequence could outgrow the whole cache")
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free the sequence's slot and pages. A second call does nothing."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """One token of every sequence that is decoding, and a bounded share of prefill."""
        self._grow_running()
        chunks = []
        budget = self._limits.prefill_tokens or self._limits.cache_tokens
        served = 0
        # A newcomer is admitted only when it can start, so it finds what those before it have cached.
        while served < len(self.running) or (budget and self._admit()):
            sequence = self.running[served]
            served += 1
            length = sequence.pending
            if length > 1:
                length = min(length, budget)
                budget -= length
            if length:
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + length))
        return chunks

    def complete(self, chunk: Chunk) -> None:
        """Record that the chunk's keys and values are in the cache."""
        chunk.sequence.computed = chunk.end
        if self._share_prefixes:
            self.pool.publish(*chunk)

    def audit(self) -> None:
        self.pool.audit(self.running)

    def _grow_running(self) -> None:
        served = 0
        while served < len(self.running):
            sequence = self.running[served]
            if self.pool.shortfall(sequence) <= self.pool.free:
                self.pool.grow(sequence)
                served += 1
            else:
                newest = self.running.pop()
                self.pool.release(newest)
                self.waiting.appendleft(newest)
                newest.was_preempted = True
                self.preemptions += 1

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._limits.sequences:
            return False
        # Leave a page for each running sequence, or the newcomer is preempted straight away.
        if not self.pool.admit(self.waiting[0], spare=len(self.running)):
            return False
        sequence = self.waiting.popleft()
        self.running.append(sequence)
        if not sequence.was_preempted:
            self.prompt_tokens += len(sequence.tokens)
            self.reused_tokens += sequence.computed
        return True
