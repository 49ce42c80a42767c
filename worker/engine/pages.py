"""Allocates the pages of the KV cache, and finds the pages that can be used again (prefix caching).

A full page has a hash of its sequence's scope, and of all the tokens and images up to its end. Sequences that
begin alike share such pages, and nobody writes to them. A hashed page that loses its last holder stays until
its memory is needed.
"""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

from worker.engine.sequence import Sequence


class PagePool:
    """The state of every page: held by sequences, idle with a cached prefix, or blank."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.total = pages
        self._page_size = page_size
        # Each page is in exactly one of these three.
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Pages with a hash and no holder, the least recently used first."""
        self._blank = list(reversed(range(pages)))
        """A stack: used pages are taken first, as a CPU commits a page's memory on its first use."""

        self._pages_by_hash: dict[bytes, int] = {}
        self._hashes_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def shortfall(self, sequence: Sequence) -> int:
        """How many more pages the sequence needs for the tokens it has, and for its draft."""
        length = len(sequence.tokens) + len(sequence.draft)
        return math.ceil(length / self._page_size) - len(sequence.pages)

    def admit(self, sequence: Sequence, *, spare: int) -> bool:
        """Give a sequence that holds none its pages, unless that would leave fewer than `spare` free."""
        shared = []
        # A position whose logits are needed has to be computed, cached or not.
        for index in range(sequence.first_output // self._page_size):
            if (page := self._pages_by_hash.get(self._hash(sequence, index))) is None:
                break
            shared.append(page)
        if self.shortfall(sequence) - sum(page in self._holders for page in shared) + spare > self.free:
            return False
        for page in shared:
            self._hold(sequence, page)
        sequence.computed = len(shared) * self._page_size
        self.grow(sequence)
        return True

    def is_about_to_cache(self, computing: Sequence, wanting: Sequence) -> bool:
        """Whether the next page that `computing` fills is one that `wanting` lacks, and could then share."""
        index = computing.computed // self._page_size
        if index >= min(len(computing.tokens), wanting.first_output) // self._page_size:
            return False
        digest = self._hash(computing, index)
        return digest not in self._pages_by_hash and digest == self._hash(wanting, index)

    def grow(self, sequence: Sequence) -> None:
        """Cover the sequence's shortfall, which the caller has checked against `free`."""
        for _ in range(self.shortfall(sequence)):
            if not self._blank:
                self._forget(next(iter(self._idle)))
            self._hold(sequence, self._blank.pop())

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer for reuse the pages that were filled by computing the positions `start` to `end`."""
        for index in range(start // self._page_size, end // self._page_size):
            digest, page = self._hash(sequence, index), sequence.pages[index]
            if self._pages_by_hash.setdefault(digest, page) == page:
                self._hashes_by_page[page] = digest

    def withdraw(self, sequence: Sequence) -> None:
        """Keep others from the sequence's pages, whose contents cannot be trusted."""
        for page in self._hashes_by_page.keys() & sequence.pages:
            self._forget(page)

    def release(self, sequence: Sequence) -> None:
        # Last first, since a page is of no use once the one before it is evicted.
        for page in reversed(sequence.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._hashes_by_page:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
        sequence.pages.clear()
        sequence.computed = 0

    def audit(self, holders: Iterable[Sequence]) -> None:
        """Raise unless every page is blank, idle, or held by just those of `holders` that list it."""
        if Counter(page for sequence in holders for page in sequence.pages) != self._holders:
            raise AssertionError("the pages that sequences list are not those counted as held")
        if sorted([*self._holders, *self._idle, *self._blank]) != list(range(self.total)):
            raise AssertionError(f"held, idle and blank pages are not the {self.total} made")
        hashed = {page: digest for digest, page in self._pages_by_hash.items()}
        if hashed != self._hashes_by_page or hashed.keys() - self._holders.keys() != self._idle.keys():
            raise AssertionError("the hashes of pages are out of step")

    def _hold(self, sequence: Sequence, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1
        sequence.pages.append(page)

    def _forget(self, page: int) -> None:
        del self._pages_by_hash[self._hashes_by_page.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """A page's hash. It is cryptographic, since a collision would show one user's context to another."""
        hashes, size = sequence.page_hashes, self._page_size
        for known in range(len(hashes), index + 1):
            start, end = known * size, (known + 1) * size
            tokens = array("i", sequence.tokens[start:end]).tobytes()
            # Images of one size have the same tokens.
            images = b"".join(span.image.digest for span in sequence.images_in(start, end))
            before = hashes[-1] if hashes else _root_hash(sequence)
            hashes.append(hashlib.sha256(before + tokens + images).digest())
        return hashes[index]


def _root_hash(sequence: Sequence) -> bytes:
    """What stands before the first page. It has another length than a page's hash, so it is never one."""
    return hashlib.sha256(sequence.cache_scope.encode()).digest() + bytes([sequence.is_long])
