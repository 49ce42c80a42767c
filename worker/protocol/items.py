"""The items that a reply consists of, and the changes that events make to them."""

from dataclasses import dataclass, field

from worker.protocol.events import Final
from worker.protocol.messages import ImagePart, ToolCall


@dataclass(slots=True, kw_only=True)
class _Item:
    """What every item has."""

    index: int = 0
    """Its place in the order in which items began. A retracted item's index is not used again."""
    done: bool = False


@dataclass(slots=True, kw_only=True)
class GrowingItem(_Item):
    """An item whose text arrives in pieces."""

    # Appending to a string would copy it for each token, and a list would keep an object for each.
    utf8: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        return self.utf8.decode()


class TextItem(GrowingItem):
    """A run of the answer."""


class ReasoningItem(GrowingItem):
    """A run of the model's reasoning."""


@dataclass(slots=True, kw_only=True)
class CallItem(_Item):
    """A call of a tool."""

    call: ToolCall
    after_passes: int
    """How many passes had ended before it. Calls with the same number were made together."""
    refusal: str | None = None
    """Why it was not run."""
    for_caller: bool = False
    """The tool is the caller's own, so the reply ends with this call and has no result for it."""


@dataclass(slots=True, kw_only=True)
class ResultItem(_Item):
    """What the model read as the result of a call."""

    call_id: str
    content: str
    failed: bool
    images: tuple[ImagePart, ...] = ()


Item = TextItem | ReasoningItem | CallItem | ResultItem


@dataclass(slots=True)
class ItemStarted:
    """A new item follows the others. Text and reasoning start empty, and grow by deltas."""

    item: Item


@dataclass(slots=True)
class Delta:
    """An item grew by this text, which is never empty."""

    item: TextItem | ReasoningItem
    text: str


@dataclass(slots=True)
class ItemDone:
    """An item will grow no more."""

    item: Item


@dataclass(slots=True)
class Retracted:
    """These items, the reply's last, are no longer part of it. What replaces them may be the same or not."""

    items: list[Item]


@dataclass(slots=True)
class Ended:
    """The reply is over, and every item is done."""

    final: Final


Change = ItemStarted | Delta | ItemDone | Retracted | Ended
