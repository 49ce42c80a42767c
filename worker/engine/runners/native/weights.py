"""Lays a model's weights out as matmul.h reads them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from worker.engine.runners.native.library import Kernel, Matrix

_CACHE_LINE = 64
_SLAB_BYTES = 256 * 2**20
# Outputs packed at a time, which bounds the float32 copy that quantizing makes.
_OUTPUTS_AT_ONCE = 4096


class Arena:
    """Owns the memory that the kernel points into.

    The memory comes in large slabs, for which numpy asks for huge pages, and is committed as it is written.
    """

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []
        self._unused = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        if size > len(self._unused):
            slab = torch.from_numpy(np.empty(max(size, _SLAB_BYTES) + _CACHE_LINE, np.uint8))
            self._slabs.append(slab)
            self._unused = slab[-slab.data_ptr() % _CACHE_LINE :]
        block, self._unused = self._unused[:size], self._unused[size + -size % _CACHE_LINE :]
        return block

    def keep(self, values: Tensor, dtype: torch.dtype = torch.float32) -> int:
        """Copies `values` into the arena, and returns the address of the copy."""
        block = self.allocate(values.numel() * dtype.itemsize)
        return block.view(dtype).view(values.shape).copy_(values).data_ptr()


class Packer:
    """Copies linear layers into an arena, as matrices of bfloat16 or int8 panels."""

    def __init__(self, arena: Arena, kernel: Kernel, *, int8: bool) -> None:
        self._arena = arena
        self._kernel = kernel
        self._int8 = int8

    def stacked(self, *linears: Any) -> Matrix:
        """One matrix with the outputs of each layer in turn."""
        joined = [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in _parameters(linears)]
        return self._pack(*joined)

    def interleaved(self, gate: Any, up: Any) -> Matrix:
        """One matrix whose vectors of outputs alternate between the two layers."""

        def interleave(parts: list[Tensor]) -> Tensor:
            vectors = [self._pad_outputs(part).unflatten(0, (-1, self._kernel.lanes)) for part in parts]
            return torch.stack(vectors, 1).flatten(0, 2)

        return self._pack(*map(interleave, _parameters((gate, up))))

    def _pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        group = self._kernel.group_size
        outputs, inputs = (size + -size % group for size in weight.shape)
        output_bytes = inputs + inputs // group * 4 if self._int8 else inputs * 2
        panels = self._arena.allocate(outputs * output_bytes)
        targets = panels.split(_OUTPUTS_AT_ONCE * output_bytes)
        for part, target in zip(weight.split(_OUTPUTS_AT_ONCE), targets, strict=True):
            padded = pad(self._pad_outputs(part), (0, inputs - part.shape[1]))
            target.copy_((self._as_int8 if self._int8 else self._as_bf16)(padded).flatten())
        bias_address = None if bias is None else self._arena.keep(self._pad_outputs(bias))
        return Matrix(panels.data_ptr(), bias_address, inputs, outputs)

    def _pad_outputs(self, values: Tensor) -> Tensor:
        missing = -len(values) % self._kernel.group_size
        return torch.cat([values, values.new_zeros(missing, *values.shape[1:])])

    def _as_bf16(self, weight: Tensor) -> Tensor:
        pairs: Tensor = weight.bfloat16().view(torch.int32).unflatten(0, (-1, self._kernel.panel_size))
        return pairs.transpose(1, 2).contiguous().view(torch.uint8)

    def _as_int8(self, weight: Tensor) -> Tensor:
        # [panel, group, output, input]
        groups = weight.float().unflatten(1, (-1, self._kernel.group_size))
        groups = groups.unflatten(0, (-1, self._kernel.panel_size)).transpose(1, 2)
        scales = (groups.abs().amax(-1) / 127).clamp(min=1e-20).contiguous()
        pairs = (groups / scales[..., None]).round().to(torch.int8).contiguous().view(torch.int16)
        return torch.cat([pairs.mT.flatten(2).view(torch.uint8), scales.view(torch.uint8)], 2)


def _parameters(linears: tuple[Any, ...]) -> list[list[Tensor]]:
    """The weights, and the biases if there are any."""
    weights = [linear.weight for linear in linears]
    return [weights] if linears[0].bias is None else [weights, [linear.bias for linear in linears]]
