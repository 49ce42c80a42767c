"""Stores a CPU model's linear weights in oneDNN's own layout, which it otherwise makes on every call."""

import functools

import torch
from loguru import logger
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from worker.engine.devices import first_line


class PackedLinear(nn.Module):
    """A linear layer whose weights are already in oneDNN's layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        # The layout is tuned for a number of rows, and serves any.
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 16)
        self._bias = None if bias is None else bias.detach()
        self._linear = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._linear(inputs, self._weight, self._bias, "none", [], "")
        return outputs


def prepack_linears(model: PreTrainedModel) -> None:
    """Replaces the text model's plain linear layers that are on the CPU, if this build of torch can.

    An image encoder keeps its own, as some of those read a layer's `weight`.
    """
    wanted = {id(module) for module in (*model.get_decoder().modules(), model.get_output_embeddings())}
    # By name, so that each original weight is freed as soon as its layer is replaced.
    for name in [name for name, module in model.named_modules() if id(module) in wanted]:
        layer = model.get_submodule(name)
        # Exact types: quantized layers are subclasses.
        if type(layer) not in (nn.Linear, Conv1D):
            continue
        weight = layer.get_parameter("weight")
        if weight.device.type == "cpu" and type(weight) is nn.Parameter and _works(weight.dtype):
            matrix = weight.T if isinstance(layer, Conv1D) else weight
            model.set_submodule(name, PackedLinear(matrix, getattr(layer, "bias", None)))


@functools.cache
def _works(dtype: torch.dtype) -> bool:
    """Whether packed weights give a known sum. The operators are private, and vary by build and CPU."""
    weight = (torch.arange(48 * 32).view(48, 32) % 5).to(dtype)
    inputs, bias = weight[None, :3] - 2, weight[:, 0].clone()
    try:
        if torch.equal(PackedLinear(weight, bias)(inputs), nn.functional.linear(inputs, weight, bias)):
            return True
        reason = "they gave a wrong result"
    except (AttributeError, RuntimeError, TypeError) as error:
        reason = first_line(error)
    logger.info("Not using oneDNN's packed weights: {}", reason)
    return False
