"""Who holds which page of the KV cache."""

from collections.abc import Iterable

from worker.backends.local.sequence import Sequence


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.total = pages
        self._page_size = page_size
        # A stack: used pages are taken first, so a CPU commits memory only for the peak load.
        self._free = list(reversed(range(pages)))

    @property
    def free(self) -> int:
        return len(self._free)

    def shortfall(self, sequence: Sequence) -> int:
        """How many more pages the sequence needs for the tokens it has."""
        return -(-len(sequence.tokens) // self._page_size) - len(sequence.pages)

    def grow(self, sequence: Sequence) -> None:
        """Cover the sequence's shortfall, which the caller has checked against `free`."""
        sequence.pages.extend(self._free.pop() for _ in range(self.shortfall(sequence)))

    def release(self, sequence: Sequence) -> None:
        self._free.extend(reversed(sequence.pages))
        sequence.pages.clear()
        sequence.computed = 0

    def audit(self, holders: Iterable[Sequence]) -> None:
        """Raise unless every page is either free or held by exactly one of `holders`."""
        held = [page for sequence in holders for page in sequence.pages]
        if sorted(held + self._free) != list(range(self.total)):
            raise AssertionError(f"{len(held)} held and {self.free} free pages are not the {self.total} made")
