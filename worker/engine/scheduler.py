"""Chooses the work of each step."""

from collections import deque
from itertools import islice

from worker.engine.pages import PagePool
from worker.engine.sequence import Chunk, RunnerLimits, Sequence
from worker.engine.speculation import choose_drafts


class Scheduler:
    """Decides which sequences run, and which of their tokens each step computes.

    Sequences are admitted in order of arrival, except that one waits for a prefix that another is computing.
    When pages run out, the newest sequence gives its own up and is recomputed later. Any one sequence fits
    the cache, so the oldest always advances.
    """

    def __init__(self, limits: RunnerLimits, *, share_prefixes: bool = True, speculate: bool = False) -> None:
        self._limits = limits
        self._share_prefixes = share_prefixes
        # A runner that cannot compute a prompt in parts cannot take a rejected token back either.
        self._draft_rows = limits.speculation_rows if speculate and limits.prefill_tokens else 0
        self.pool = PagePool(limits.pages, limits.page_size)
        self.running: list[Sequence] = []
        """In order of admission."""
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
        self._check_range(sequence)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free the sequence's slot and pages. A second call does nothing."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """One token of every sequence that is decoding, a bounded share of prefill, and drafts."""
        for sequence in self.running:
            sequence.draft.clear()
            self._check_range(sequence)
        self._grow_running()
        followers = self._admit()
        ready = [sequence for sequence in self.running if not sequence.awaits_mask]
        lengths = dict.fromkeys(ready, 1)
        lengths |= self._share_prefill([sequence for sequence in ready if sequence.pending > 1], followers)
        if (rows := sum(lengths.values())) < self._draft_rows:
            self._draft([sequence for sequence in ready if sequence.pending == 1], rows)
        return [
            Chunk(each, each.computed, each.computed + length + len(each.draft))
            for each, length in lengths.items()
            if length
        ]

    def complete(self, chunk: Chunk) -> None:
        """Record that the chunk's keys and values are in the cache.

        A drafted position counts only once its token has been accepted, so no page that holds a rejected
        token is offered to others. The next step writes over such a position.
        """
        sequence = chunk.sequence
        sequence.computed = min(chunk.end, len(sequence.tokens))
        for span in sequence.images_in(chunk.start, chunk.end):
            if span.end <= sequence.computed:
                span.image.release()
        if self._share_prefixes:
            self.pool.publish(sequence, chunk.start, sequence.computed)

    def audit(self) -> None:
        self.pool.audit(self.running)

    def _check_range(self, sequence: Sequence) -> None:
        """Drops the keys of a sequence that has outgrown the short range, so that they are computed again."""
        short_range = self._limits.short_range
        if short_range and len(sequence.tokens) > short_range and not sequence.is_long:
            sequence.is_long = True
            sequence.page_hashes.clear()
            self.pool.release(sequence)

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
                self.preemptions += 1

    def _admit(self) -> list[tuple[Sequence, Sequence]]:
        """Starts the sequences that fit. Returns those that wait for a prefix, each with who computes it."""
        followers = []
        for sequence in list(self.waiting):
            if len(self.running) >= self._limits.sequences:
                break
            if (leader := self._leader_of(sequence)) is not None:
                followers.append((sequence, leader))
                continue
            # Leave a page for each running sequence, or the newcomer is preempted straight away.
            if not self.pool.admit(sequence, spare=len(self.running)):
                break
            self.waiting.remove(sequence)
            self.running.append(sequence)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
                self.prompt_tokens += len(sequence.tokens)
                self.reused_tokens += sequence.computed
        return followers

    def _draft(self, decoding: list[Sequence], rows: int) -> None:
        """Gives drafts to the sequences that are likely to gain. No sequence is preempted for a draft."""
        guesses = [islice(each.lookup.guesses(each.tokens), self._draft_room(each)) for each in decoding]
        for sequence, draft in zip(decoding, choose_drafts(guesses, rows, self._draft_rows), strict=True):
            sequence.draft = draft
            while draft and self.pool.shortfall(sequence) > self.pool.free:
                draft.pop()
            self.pool.grow(sequence)

    def _draft_room(self, sequence: Sequence) -> int:
        """The most tokens that the sequence's draft may have."""
        # The row of the last drafted token yields one more, which has to fit the reply's budget too.
        end = sequence.max_length - 1
        if self._limits.short_range and not sequence.is_long:
            end = min(end, self._limits.short_range)
        return end - len(sequence.tokens)

    def _leader_of(self, sequence: Sequence) -> Sequence | None:
        """A running sequence whose prefill is about to cache more of this one's prompt."""
        if not self._share_prefixes:
            return None
        prefilling = (other for other in self.running if other.pending > 1)
        return next((other for other in prefilling if self.pool.is_about_to_cache(other, sequence)), None)

    def _share_prefill(
        self, prompts: list[Sequence], followers: list[tuple[Sequence, Sequence]]
    ) -> dict[Sequence, int]:
        """How many tokens each prompt gets in this step.

        Half of the budget is kept for the oldest, so that none starves. The rest goes to whichever has the
        fewest tokens left, so that a short chat never waits for all of a long one. Prompts of one length
        still go one after the other, which gives earlier first tokens than equal shares would. A share
        that would end inside an image that attends both ways goes on to the end of it.
        """
        budget = self._limits.prefill_tokens or self._limits.cache_tokens
        shares = dict.fromkeys(prompts, 0)
        if not prompts:
            return shares
        computable = {sequence: self._count_computable(sequence) for sequence in prompts}
        shares[prompts[0]] = min(computable[prompts[0]], budget // 2)
        budget -= shares[prompts[0]]
        left = {sequence: sequence.pending - shares[sequence] for sequence in prompts}
        # A prompt is as urgent as the shortest one that waits for its prefix.
        for follower, leader in followers:
            if leader in left:
                left[leader] = min(left[leader], len(follower.tokens) - leader.computed)
        for sequence in sorted(prompts, key=left.__getitem__):
            more = min(computable[sequence] - shares[sequence], budget)
            shares[sequence] += more
            budget -= more
        for sequence, share in shares.items():
            if share:
                shares[sequence] = sequence.chunk_end(sequence.computed + share) - sequence.computed
        return shares

    def _count_computable(self, sequence: Sequence) -> int:
        """How many of a prompt's pending tokens come before an image that is not ready.

        An image is prepared only once a step could reach it, and after the one before it. So a cached image
        is never decoded, few are in memory, and a prompt with many takes turns with the others.
        """
        if budget := self._limits.prefill_tokens:
            for span in sequence.images_in(sequence.computed, sequence.computed + budget):
                if not span.image.prepare():
                    return max(0, span.start - sequence.computed)
        return sequence.pending
