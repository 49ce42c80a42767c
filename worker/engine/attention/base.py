"""The seam between transformers' models and our attention.

The model sees one row of tokens. transformers lets us replace its attention function, and hands that
function any extra argument of the forward call, which is how a step's `Attender` gets there.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "chat_worker_packed"


class Layer(NamedTuple):
    """How one attention layer scores its keys."""

    number: int
    scale: float
    window: int | None = None
    """How many positions a token sees, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each query head, the score of one more key, whose value is zero."""
    block: int | None = None
    """A token sees only its own block of this many positions. Llama 4 calls this chunked attention."""


class Attender(Protocol):
    """Whatever computes attention in a forward pass. The model's layers each call it once."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Caches the keys and values, and attends. Takes and returns tensors of [token, head, dim]."""
        ...


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attender: Attender,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    layer = Layer(module.layer_idx, scaling, sliding_window, softcap)
    output = attender.attend(layer, *(states[0].transpose(0, 1) for states in (query, key, value)))
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
