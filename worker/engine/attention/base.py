"""The seam between transformers' models and our attention.

The model sees one row of tokens. transformers lets us replace its attention function, and hands that
function any extra argument of the forward call, which is how a step's `attender` and its rows'
`positions` get there.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from worker.engine.architectures import images_attend_both_ways

_IMPLEMENTATION = "chat_worker_packed"


class Layer(NamedTuple):
    """How one attention layer scores its keys."""

    number: int
    """Which layer of the cache holds its keys and values."""
    scale: float
    window: int | None = None
    """How many positions a token sees, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each query head, the score of one more key, whose value is zero."""
    block: int | None = None
    """A token sees only its own block of this many positions. Llama 4 calls this chunked attention."""
    shared: bool = False
    """Whether the keys and values are those of the earlier layer `number`, which has cached them already."""
    sees_whole_images: bool = False
    """Whether a token in one of an image's `blocks` sees the rest of that block too."""


class Attender(Protocol):
    """Whatever computes attention in a forward pass. The model's layers each call it once."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Caches the keys and values, and attends. Takes and returns tensors of [token, head, dim]."""
        ...


def replace_attention(model: PreTrainedModel) -> None:
    """Makes the text layers call the step's `Attender`. An image encoder keeps its own attention."""
    model.set_attn_implementation({"": _IMPLEMENTATION, "text_config": _IMPLEMENTATION})
    for module in model.modules():
        # Llama 4 would take a token's row for its position. `_attention` does the tuning instead.
        if getattr(module, "attn_temperature_tuning", False):
            module.attn_temperature_tuning = False  # type: ignore[assignment]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attender: Attender,
    positions: Tensor,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    config, number = module.config, module.layer_idx
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    both_ways = images_attend_both_ways(config, windowed=sliding_window is not None)
    layer = Layer(number, scaling, sliding_window, softcap, sinks=s_aux, sees_whole_images=both_ways)
    if getattr(module, "is_kv_shared_layer", False):
        layer = layer._replace(number=_key_source(config, number), shared=True)
    if config.model_type == "llama4_text":
        if config.layer_types[number] == "chunked_attention":
            layer = layer._replace(block=config.attention_chunk_size)
        if config.attn_temperature_tuning and not module.use_rope:
            query = _tune_temperature(config, query, positions)
    return attender.attend(layer, query, key, value)[None], None


def _key_source(config: Any, number: int) -> int:
    """The layer whose keys a later layer of Gemma 4 reads: the last of its type that has any of its own."""
    owners = range(config.num_hidden_layers - config.num_kv_shared_layers)
    return max(owner for owner in owners if config.layer_types[owner] == config.layer_types[number])


def _tune_temperature(config: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4's sharpening of attention far into a text, in its layers without rotary positions."""
    stretches = (positions.to(query.device) + 1) // config.floor_scale
    scales: Tensor = 1 + config.attn_scale * torch.log1p(stretches.float())
    return (query * scales[:, None, None]).to(query.dtype)


AttentionInterface.register(_IMPLEMENTATION, _attention)
