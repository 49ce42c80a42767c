"""The types that the scheduler, the runners and the sampler share. None of them holds a tensor."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

from worker.engine.speculation import PromptLookup
from worker.interface import GenerateStreamParameters


class Constraint(Protocol):
    """A reply's place in its grammar. Masks are computed elsewhere, so a slow one delays no other reply."""

    allowed: bytes | None
    """A bit for each token that may come next, lowest first. `None` from `advance` until it has arrived."""

    def advance(self, token_id: int) -> None:
        """Asks for the mask that follows this token. It does not wait."""

    def receive(self, patience: float) -> None:
        """Takes the mask if it comes within `patience` seconds of `advance`. Raises `InvalidRequest`."""

    def fileno(self) -> int:
        """A descriptor that is readable when there is something to receive."""

    def close(self) -> None:
        """Stops the work on it. A second call does nothing."""


class TokenCounts:
    """The distinct ids in a growing text, and how often each occurs. A step pays only for its new token."""

    def __init__(self) -> None:
        self.ids, self.counts = array("q"), array("q")
        self._places: dict[int, int] = {}
        self._counted = 0

    def update(self, tokens: list[int], start: int) -> Self:
        """Count `tokens[start:]`. Each call has the same `start`, and the earlier tokens as a prefix."""
        for token in tokens[max(start, self._counted) :]:
            place = self._places.setdefault(token, len(self.ids))
            if place == len(self.ids):
                self.ids.append(token)
                self.counts.append(0)
            self.counts[place] += 1
        self._counted = len(tokens)
        return self


class PromptImage(Protocol):
    """An image of a prompt. Its pixels are processed on another thread, so a large one delays no reply."""

    digest: bytes

    def prepare(self) -> bool:
        """Whether the pixels are ready. The first call starts the work, and no call waits."""

    def release(self) -> None:
        """Frees the pixels. They can be prepared again."""


class ImageSpan(NamedTuple):
    """The positions of a prompt from an image's first image token to its last."""

    start: int
    end: int
    image: PromptImage
    blocks: tuple[range, ...]
    """The runs of positions that attend to each other both ways, and so have to be computed together."""
    inputs: Callable[[tuple[Any, ...], list[int], Any], dict[str, Any]]
    """The model's arguments for some of the prompt's images. See `ImageReader.inputs`."""


@dataclass(slots=True, kw_only=True, eq=False)
class Sequence:
    """One request's tokens, and its place in the cache. Once submitted, it belongs to the engine's thread."""

    tokens: list[int]
    """The prompt, then the reply so far."""
    prompt_length: int
    max_length: int
    parameters: GenerateStreamParameters
    """Normalized, and with a seed if it samples."""
    end_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    """Set exactly if the parameters have a grammar."""
    prompt_logprobs: list[float | None] | None = None
    """The prompt's log-probabilities so far, if they are wanted. The first token's is `None`. The list is
    complete, and safe to read, once the reply has a token."""
    images: tuple[ImageSpan, ...] = ()
    cache_scope: str = ""
    """Only sequences of one scope share pages. It is the tenant, unless the operator has chosen otherwise."""

    computed: int = 0
    """How many leading tokens have their keys and values in the cache."""
    pages: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    """The hashes of its full pages, as far as they have been needed. See pages.py."""
    is_long: bool = False
    """Whether its pages are for a text that has outgrown `RunnerLimits.short_range`."""
    cached_tokens: int | None = None
    """How many of its tokens were found in the cache, once it has been admitted."""
    draft: list[int] = field(default_factory=list)
    """The tokens that the current step guesses will follow `tokens`. See speculation.py."""
    lookup: PromptLookup = field(default_factory=PromptLookup, init=False)
    _text_counts: TokenCounts = field(default_factory=TokenCounts, init=False)
    _reply_counts: TokenCounts = field(default_factory=TokenCounts, init=False)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def awaits_mask(self) -> bool:
        return self.constraint is not None and self.constraint.allowed is None

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def text_counts(self) -> TokenCounts:
        return self._text_counts.update(self.tokens, 0)

    @property
    def reply_counts(self) -> TokenCounts:
        return self._reply_counts.update(self.tokens, self.prompt_length)

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed."""
        if self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length:
            return len(self.prompt_logprobs) - 1
        return len(self.tokens) - 1

    @property
    def finish_reason(self) -> Literal["length", "eos_token"] | None:
        if len(self.tokens) > self.prompt_length and self.tokens[-1] in self.end_ids:
            return "eos_token"
        return "length" if len(self.tokens) >= self.max_length else None

    def images_in(self, start: int, end: int) -> list[ImageSpan]:
        """The images that have a position from `start` up to `end`."""
        return [span for span in self.images if span.start < end and start < span.end]

    def chunk_end(self, wanted: int) -> int:
        """The first position from `wanted` on at which a chunk may end, which is not inside a block."""
        blocks = (block for span in self.images_in(wanted, wanted) for block in span.blocks)
        return next((block.stop for block in blocks if block.start < wanted < block.stop), wanted)


class Chunk(NamedTuple):
    """The positions `start` to `end` of a sequence, to be computed in one step.

    The positions past the sequence's tokens are those of its draft.
    """

    sequence: Sequence
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens[self.start : self.end] + self.draft

    @property
    def draft(self) -> list[int]:
        return self.sequence.draft[: max(0, self.end - len(self.sequence.tokens))]

    @property
    def outputs(self) -> int:
        """For how many of its last positions the logits are needed."""
        return max(0, self.end - max(self.start, self.sequence.first_output))

    @property
    def yields_token(self) -> bool:
        return self.end >= len(self.sequence.tokens)

    @property
    def scored_tokens(self) -> int:
        """How many of its outputs predict a token of the prompt, and so give a log-probability."""
        return self.outputs - 1 - len(self.draft) if self.yields_token else self.outputs


@dataclass(frozen=True, kw_only=True)
class RunnerLimits:
    """What a runner can hold and do at once."""

    sequences: int
    pages: int
    page_size: int
    prefill_tokens: int | None
    """How many tokens of prompts one step computes. `None` if a prompt cannot be computed in parts."""
    short_range: int | None = None
    """The length past which all of a text's positions are encoded in another way. See rotary.py."""
    speculation_rows: int = 12
    """Drafts may fill a step up to this many rows. Set it to about twice the rows that the device computes
    in the time that it takes to read the weights. The default suits a CPU."""

    @property
    def cache_tokens(self) -> int:
        return self.pages * self.page_size
