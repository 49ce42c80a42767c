"""The Llama family's forward pass in ten kernels a layer, where transformers' own has about forty."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from worker.engine import architectures
from worker.engine.attention.base import Layer
from worker.engine.gpu.attender import KernelAttender
from worker.engine.gpu.kernels.layers import add_and_normalize, rotate_and_cache, swiglu


class _Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class _Weights(NamedTuple):
    """One decoder layer."""

    attention_norm: Tensor
    query_key_value: _Projection
    head_norms: tuple[Tensor, Tensor] | tuple[None, None]
    attention_output: _Projection
    mlp_norm: Tensor
    gate_up: _Projection
    down: _Projection


def is_llama(model: Any) -> bool:
    """Whether `FusedLlama` computes this model: the native kernel's families, with unquantized weights."""
    if architectures.why_not_native(model.config) or getattr(model, "is_quantized", False):
        return False
    body = model.model
    return bool(body.layers[0].self_attn.head_dim == 2 * len(body.rotary_emb.inv_freq))


class FusedLlama:
    """Computes a model's logits from its weights. The model shares them, and still works by itself."""

    def __init__(self, model: Any) -> None:
        body = model.model
        self._embed, self._rotary = body.embed_tokens, body.rotary_emb
        self._final_norm, self._head = body.norm.weight, _stack(model.lm_head)
        self._epsilon = model.config.rms_norm_eps
        self._weights = [_gather_weights(layer) for layer in body.layers]

    def logits(self, layers: list[Layer], attender: KernelAttender, output_rows: Tensor) -> Tensor:
        rows, epsilon = attender.rows, self._epsilon
        update = self._embed(rows.tokens)
        residual = torch.zeros_like(update, dtype=torch.float32)
        cosines, sines = self._rotary(residual, rows.rope_positions[None])
        rotation = cosines.contiguous(), sines.contiguous()
        for layer, weights in zip(layers, self._weights, strict=True):
            hidden = add_and_normalize(residual, update, weights.attention_norm, epsilon)
            projected, cache = linear(hidden, *weights.query_key_value), attender.cache[layer.number]
            query = rotate_and_cache(
                projected, rotation, weights.head_norms, epsilon, cache, attender.page_size, rows
            )
            update = linear(attender.read(layer, query).flatten(1), *weights.attention_output)
            hidden = add_and_normalize(residual, update, weights.mlp_norm, epsilon)
            update = linear(swiglu(linear(hidden, *weights.gate_up)), *weights.down)
        hidden = add_and_normalize(residual, update, self._final_norm, epsilon)
        return linear(hidden.index_select(0, output_rows), *self._head)


def _gather_weights(layer: Any) -> _Weights:
    attention, mlp = layer.self_attn, layer.mlp
    has_head_norms = hasattr(attention, "q_norm")
    return _Weights(
        attention_norm=layer.input_layernorm.weight,
        query_key_value=_stack(attention.q_proj, attention.k_proj, attention.v_proj),
        head_norms=(attention.q_norm.weight, attention.k_norm.weight) if has_head_norms else (None, None),
        attention_output=_stack(attention.o_proj),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=_stack(mlp.gate_proj, mlp.up_proj),
        down=_stack(mlp.down_proj),
    )


def _stack(*linears: nn.Linear) -> _Projection:
    """One projection with the outputs of each layer in turn. The layers then hold views of its weight."""
    if len(linears) == 1:
        return _Projection(linears[0].weight, linears[0].bias)
    weight = torch.cat([each.weight for each in linears])
    for each, part in zip(linears, weight.split([each.out_features for each in linears]), strict=True):
        each.weight.data = part
    return _Projection(
        weight, None if linears[0].bias is None else torch.cat([each.bias for each in linears])
    )
